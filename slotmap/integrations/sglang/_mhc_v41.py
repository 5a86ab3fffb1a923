"""`slotmap.mhc` in the shapes of SGLang's functions for DeepSeek-V4.1.

SGLang forks and joins the stream of the mixes, and runs each all-reduce, before it calls these.
Where it might fuse a quantizer, or the user has asked for its Mega-mHC kernel, these hand the call
back to it, and say so once.
"""

import logging
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from slotmap import mhc
from slotmap.integrations.sglang import _fp8
from slotmap.integrations.sglang._mhc_v4 import Tensors, is_deterministic, layer_config, make_config


def _config(hc: Any) -> mhc.Config:
    return layer_config(hc.cfg.rms_eps, hc.cfg.eps, hc.cfg.sinkhorn_iters, hc.norm.variance_epsilon)


def _leaves_to_sglang(step: str, norm: Any, is_quantized: bool, is_mega: bool = False) -> bool:
    if is_mega:
        reason = "SGLANG_OPT_DSV41_MEGA_MHC_PREFILL is set"
    elif norm.cast_x_before_out_mul or norm.variance_size_override is not None:
        reason = "its norm is not a plain RMSNorm"
    # If deterministic, SGLang would norm some sizes of batch itself, and pass the others on to us.
    # So we norm them all, and the projection quantizes its own input.
    elif is_quantized and not is_deterministic():
        reason = "its result is quantized"
    else:
        return False
    if not torch.compiler.is_compiling():
        _say(step, reason)
    return True


@cache
def _say(step: str, reason: str) -> None:
    logging.getLogger("sglang.slotmap").warning("slotmap leaves %s to SGLang: %s.", step, reason)


def _takes_quantized_input(boundary: Any) -> bool:
    return (
        boundary.accepts_mxfp8
        or boundary.accepts_mxfp8_deepgemm
        or boundary.mega_moe_input is not None
    )


def _norm_and_copy(residual: Tensor, norm: Any) -> dict[str, Any]:
    return {"norm_weight": norm.weight, "fp8_out": _fp8.prepare(residual, norm.weight)}


def coefficients(hc: Any, x: Tensor) -> Tensors:
    new = mhc.coefficients(x, hc.fn, hc.scale, hc.base, config=_config(hc))
    return new.pre_mix, new.post_mix, new.comb_mix


def collapse(x_flat: Tensor, pre: Tensor, hc: int, out_dtype: torch.dtype) -> Tensor:
    return mhc.collapse(x_flat.unflatten(1, (hc, x_flat.shape[1] // hc)), pre).to(out_dtype)


def collapse_and_norm(
    original: Callable[..., Tensor], hc: Any, state: Any, quantized: list[Any] | None
) -> Tensor:
    """A list in `quantized` asks for the quantized input too."""
    if _leaves_to_sglang("a collapse", hc.norm, quantized is not None):
        return original(hc, state, quantized)
    pre_mix = "first" if state.pre is None else state.pre
    options = _norm_and_copy(state.residual, hc.norm)
    return _fp8.offer(mhc.collapse(state.residual, pre_mix, **options, config=_config(hc)))


def leave_mixes_to_the_stream(
    run_post: Callable[..., Any],
    hc: Any,
    out: Any,
    residual: Tensor,
    *,
    stats_stream: torch.cuda.Stream | None,
    next: Any,
    world_size: int,
    precomputed: Tensors | None = None,
) -> Any:
    """Withholds the next sublayer's weights from `post_and_more` in a batch that has a stream.

    SGLang forks for each sublayer of such a batch, and joins only if it has mixes left to compute.
    """
    if stats_stream is not None and next is not None:
        next = next._replace(hc=None)
    return run_post(
        hc,
        out,
        residual,
        stats_stream=stats_stream,
        next=next,
        world_size=world_size,
        precomputed=precomputed,
    )


def post_and_more(
    original: Callable[..., Any],
    hc: Any,
    y: Tensor,
    residual: Tensor,
    coefficients: Tensors,
    next: Any,
) -> Any:
    """The post step, with the next sublayer's input, and its mixes if `next` has their weights."""
    from sglang.srt.models.deepseek_v4_mhc import HcNormed, HcState, _can_use_mega_mhc

    if next is None or _leaves_to_sglang(
        "a fused step",
        next.norm,
        _takes_quantized_input(next),
        is_mega=next.extend and next.norm_fusable and _can_use_mega_mhc(hc.cfg),
    ):
        return original(hc, y, residual, coefficients, next)
    pre_mix, post_mix, comb_mix = coefficients
    inputs, options = (y, residual, post_mix, comb_mix), _norm_and_copy(residual, next.norm)
    if next.hc is None:
        config = make_config(norm_eps=next.norm.variance_epsilon)
        step = mhc.post_collapse(*inputs, pre_mix, **options, config=config)
        return HcState(step.residual, pre_mix, HcNormed(_fp8.offer(step.layer_input)))
    weights = next.hc.fn, next.hc.scale, next.hc.base
    new = mhc.post_pre(*inputs, *weights, pre_mix=pre_mix, **options, config=_config(next.hc))
    mixes = new.pre_mix, new.post_mix, new.comb_mix
    return HcState(new.residual, pre_mix, HcNormed(_fp8.offer(new.layer_input)), mixes)
