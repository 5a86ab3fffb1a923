"""The specification of `slotmap.mhc`, in plain torch.

Each function has the arguments and results of its namesake there, less `out` and `side_stream`. The
arithmetic is fp64 if the residual is, else fp32; activations are rounded to the residual's dtype,
and the layer input then to `layer_input_dtype`, if there is one.
A row of zeros is normalized to zeros, even with an epsilon of 0.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from slotmap.mhc._config import DEFAULT_CONFIG, Config, softmax_eps
from slotmap.mhc._results import Coefficients, Fp8Out, PostCollapse, PostPre, Pre

__all__ = ["coefficients", "collapse", "head", "post", "post_collapse", "post_pre", "pre"]


def _widen(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _without_autocast(tensor: Tensor) -> torch.autocast:
    return torch.autocast("cpu" if tensor.is_meta else tensor.device.type, enabled=False)


def _rms(values: Tensor, eps: float, is_outside: bool = False) -> Tensor:
    """What a norm divides by. Infinity stands for 0, so that results and gradients are zeros."""
    if is_outside:
        rms = torch.linalg.vector_norm(values, dim=-1, keepdim=True) / values.shape[-1] ** 0.5 + eps
        return rms.masked_fill(rms < torch.finfo(rms.dtype).tiny, math.inf)
    mean = values.square().mean(-1, keepdim=True) + eps
    return mean.masked_fill(mean == 0, math.inf).sqrt()


def _project(flat: Tensor, fn: Tensor, config: Config) -> Tensor:
    flat = _widen(flat)
    with _without_autocast(flat):
        return flat @ fn.to(flat.dtype).T / _rms(flat, config.rms_eps, config.rms_eps_outside)


def _sinkhorn(logits: Tensor, config: Config) -> Tensor:
    if config.comb_min is not None or config.comb_max is not None:
        logits = logits.clamp(config.comb_min, config.comb_max)
    lines = [-2, *[-1, -2] * (config.sinkhorn_iters - 1)]  # columns, then rows and columns in turn
    if softmax_eps(config) >= 2**-32:
        comb = logits.softmax(-1) + softmax_eps(config)
        for dim in lines:
            comb = comb / (comb.sum(dim, keepdim=True) + config.sinkhorn_eps)
    else:  # the same in logarithms, since a whole column of the softmax may underflow
        logs = logits.log_softmax(-1)
        if softmax_eps(config):
            logs = logs.logaddexp(logs.new_full((), math.log(softmax_eps(config))))
        for dim in lines:
            logs = _normalize_logs(logs, dim, config.sinkhorn_eps)
        comb = logs.exp()
    return comb.mT.contiguous() if config.transpose_comb else comb


def _normalize_logs(logs: Tensor, dim: int, eps: float) -> Tensor:
    """x / (sum + eps) is x / sum, times the sigmoid of log(sum / eps)."""
    if not eps:
        return logs.log_softmax(dim)
    return logs.log_softmax(dim) + logsigmoid(logs.logsumexp(dim, keepdim=True) - math.log(eps))


def _stream_mean(residual: Tensor) -> Tensor:
    return _widen(residual).mean(-2).to(residual.dtype)


def _quantize(layer_input: Tensor, fp8_out: Fp8Out) -> None:
    """Fills `fp8_out`, whose scales' shape says how many columns share each.

    A scale is `2 ** ceil(log2(max(amax / 448, 1e-10)))`, exactly, and 448 is e4m3's largest number.
    """
    values, scales = fp8_out
    groups = _widen(layer_input.detach()).unflatten(-1, (scales.shape[-1], -1))
    least = (groups.abs().amax(-1, keepdim=True) / 448).clamp(min=1e-10)
    mantissa = least.frexp().mantissa  # from 0.5 to under 1; log2 would round
    scale = torch.where(mantissa == 0.5, least, least / mantissa)
    values.copy_((groups / scale).flatten(-2))
    scales.copy_(scale.squeeze(-1))


def coefficients(
    residual: Tensor,
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    *,
    projection_input: Tensor | None = None,
    config: Config = DEFAULT_CONFIG,
) -> Coefficients:
    n = residual.shape[-2]
    flat = residual.flatten(-2) if projection_input is None else projection_input
    sizes = [n, n] if fn.shape[0] == 2 * n else [n, n, n * n]
    parts = zip(_project(flat, fn, config).split(sizes, -1), scale, base.split(sizes), strict=True)
    pre_logits, post_logits, *comb_logits = (m * s + b for m, s, b in parts)
    return Coefficients(
        post_logits.sigmoid() * config.post_multiplier + config.post_eps,
        _sinkhorn(comb_logits[0].unflatten(-1, (n, n)), config) if comb_logits else None,
        pre_logits.sigmoid() + config.pre_eps,
    )


def collapse(
    residual: Tensor,
    pre_mix: Tensor | str,
    *,
    norm_weight: Tensor | None = None,
    layer_input_dtype: torch.dtype | None = None,
    fp8_out: Fp8Out | None = None,
    config: Config = DEFAULT_CONFIG,
) -> Tensor:
    if isinstance(pre_mix, Tensor):
        collapsed = (pre_mix.unsqueeze(-1) * _widen(residual)).sum(-2).to(residual.dtype)
    elif pre_mix == "first":
        collapsed = residual[..., 0, :].clone()
    else:
        raise ValueError(f"pre_mix must be 'first' or a tensor, got {pre_mix!r}")
    if norm_weight is not None:
        wide = _widen(collapsed)
        collapsed = (wide / _rms(wide, config.norm_eps) * norm_weight).to(residual.dtype)
    layer_input = collapsed.to(layer_input_dtype or residual.dtype)
    if fp8_out is not None:
        _quantize(layer_input, fp8_out)
    return layer_input


def post(x: Tensor, residual: Tensor, post_mix: Tensor, comb_mix: Tensor | None) -> Tensor:
    mixed = post_mix.reshape(*residual.shape[:-1], 1) * _widen(x).unsqueeze(-2)
    if comb_mix is None:
        return (mixed + _widen(residual)).to(residual.dtype)
    for i in range(residual.shape[-2]):
        mixed = mixed + comb_mix[..., i, :, None] * _widen(residual[..., i, None, :])
    return mixed.to(residual.dtype)


def pre(
    residual: Tensor,
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    *,
    pre_mix: Tensor | str = "own",
    norm_weight: Tensor | None = None,
    projection_input: Tensor | None = None,
    layer_input_dtype: torch.dtype | None = None,
    fp8_out: Fp8Out | None = None,
    config: Config = DEFAULT_CONFIG,
) -> Pre:
    new = coefficients(residual, fn, scale, base, projection_input=projection_input, config=config)
    if isinstance(pre_mix, str) and pre_mix == "own":
        pre_mix = new.pre_mix
    layer_input = collapse(
        residual,
        pre_mix,
        norm_weight=norm_weight,
        layer_input_dtype=layer_input_dtype,
        fp8_out=fp8_out,
        config=config,
    )
    return Pre(layer_input, *new)


def post_pre(
    x: Tensor,
    residual: Tensor,
    post_mix: Tensor,
    comb_mix: Tensor | None,
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    *,
    pre_mix: Tensor | str = "own",
    norm_weight: Tensor | None = None,
    stream_mean: bool = False,
    layer_input_dtype: torch.dtype | None = None,
    fp8_out: Fp8Out | None = None,
    config: Config = DEFAULT_CONFIG,
) -> PostPre:
    residual = post(x, residual, post_mix, comb_mix)
    rest = pre(
        residual,
        fn,
        scale,
        base,
        pre_mix=pre_mix,
        norm_weight=norm_weight,
        layer_input_dtype=layer_input_dtype,
        fp8_out=fp8_out,
        config=config,
    )
    return PostPre(residual, *rest, _stream_mean(residual) if stream_mean else None)


def post_collapse(
    x: Tensor,
    residual: Tensor,
    post_mix: Tensor,
    comb_mix: Tensor | None,
    pre_mix: Tensor | str,
    *,
    norm_weight: Tensor | None = None,
    stream_mean: bool = False,
    layer_input_dtype: torch.dtype | None = None,
    fp8_out: Fp8Out | None = None,
    config: Config = DEFAULT_CONFIG,
) -> PostCollapse:
    residual = post(x, residual, post_mix, comb_mix)
    layer_input = collapse(
        residual,
        pre_mix,
        norm_weight=norm_weight,
        layer_input_dtype=layer_input_dtype,
        fp8_out=fp8_out,
        config=config,
    )
    return PostCollapse(residual, layer_input, _stream_mean(residual) if stream_mean else None)


def head(
    residual: Tensor,
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    *,
    norm_weight: Tensor | None = None,
    layer_input_dtype: torch.dtype | None = None,
    fp8_out: Fp8Out | None = None,
    config: Config = DEFAULT_CONFIG,
) -> Tensor:
    logits = _project(residual.flatten(-2), fn, config) * scale + base
    pre_mix = logits.sigmoid() + config.pre_eps
    return collapse(
        residual,
        pre_mix,
        norm_weight=norm_weight,
        layer_input_dtype=layer_input_dtype,
        fp8_out=fp8_out,
        config=config,
    )


def post_head(
    x: Tensor,
    residual: Tensor,
    post_mix: Tensor,
    comb_mix: Tensor | None,
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    *,
    norm_weight: Tensor | None = None,
    layer_input_dtype: torch.dtype | None = None,
    config: Config = DEFAULT_CONFIG,
) -> tuple[Tensor, Tensor]:
    """What `mhc.HyperHead` runs as one op."""
    residual = post(x, residual, post_mix, comb_mix)
    return residual, head(
        residual,
        fn,
        scale,
        base,
        norm_weight=norm_weight,
        layer_input_dtype=layer_input_dtype,
        config=config,
    )
