"""`slotmap.mhc` in the shapes of vLLM's functions for DeepSeek-V4 and GLM.

The parameters' names and order are vLLM's, and the plugin checks them against its source. vLLM's
`post_mix` is `[tokens, n, 1]`. `n_splits` and `tile_n` tune its kernels, and mean nothing to ours.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from slotmap import mhc
from slotmap.integrations import _config
from slotmap.integrations.vllm import _fp8, _neighbours, _side_stream

Tensors = tuple[Tensor, ...]

# Of `_ones_and_zeros`, by streams and device. Graphs hold their addresses, so they never grow.
_KEPT_TOKENS = 8192
_kept_mixes: dict[tuple[int, torch.device], Tensors] = {}


def make_config(*constants: Any, **named: Any) -> mhc.Config:
    """vLLM's constants come in `Config`'s order. It writes weights only between steps."""
    return _config.config(
        *constants, **named, static_weights=True, shares_gpu=_neighbours.shares_gpu()
    )


def _make_pre(default_norm_eps: float) -> Callable[..., Tensors]:
    def pre(
        residual: Tensor,
        fn: Tensor,
        hc_scale: Tensor,
        hc_base: Tensor,
        rms_eps: float,
        hc_pre_eps: float,
        hc_sinkhorn_eps: float,
        hc_post_mult_value: float,
        sinkhorn_repeat: int,
        n_splits: int = 1,
        norm_weight: Tensor | None = None,
        norm_eps: float = default_norm_eps,
    ) -> Tensors:
        config = make_config(
            rms_eps, hc_pre_eps, hc_sinkhorn_eps, hc_post_mult_value, sinkhorn_repeat, norm_eps
        )
        weights, side = (fn, hc_scale, hc_base), _side_stream.choose(residual)
        new = mhc.pre(
            residual,
            *weights,
            norm_weight=norm_weight,
            fp8_out=_fp8.prepare(fn, residual),
            side_stream=side,
            config=config,
        )
        return new.post_mix.unsqueeze(-1), new.comb_mix, _fp8.offer(new.layer_input)

    return pre


pre = _make_pre(default_norm_eps=1e-6)
pre_op = _make_pre(default_norm_eps=0.0)


def pre_broadcast(
    residual: Tensor,
    fn: Tensor,
    hc_scale: Tensor,
    hc_base: Tensor,
    rms_eps: float,
    hc_pre_eps: float,
    hc_sinkhorn_eps: float,
    hc_post_mult_value: float,
    sinkhorn_repeat: int,
    n_splits: int = 1,
    norm_weight: Tensor | None = None,
    norm_eps: float = 1e-6,
    fn_broadcast: Tensor | None = None,
) -> Tensors:
    """`residual` is the embedding, `[tokens, H]`, and `fn_broadcast` is `fn` summed over streams.

    We project the streams by `fn` itself, and a post step of `1 * x + 0 * x` makes them on the way.
    """
    streams = residual.unsqueeze(1).expand(-1, fn.shape[1] // residual.shape[1], -1)
    constants = rms_eps, hc_pre_eps, hc_sinkhorn_eps, hc_post_mult_value, sinkhorn_repeat
    inputs = residual, streams, *_ones_and_zeros(streams)
    return post_pre(*inputs, fn, hc_scale, hc_base, *constants, 1, 1, norm_weight, norm_eps)


def _ones_and_zeros(streams: Tensor) -> Tensors:
    """A `post_mix` of ones and a `comb_mix` of zeros. A decode step launches nothing for them."""
    tokens, n, _ = streams.shape

    def make(rows: int) -> Tensors:
        ones = streams.new_ones(rows, n, dtype=torch.float32)
        return ones, ones.new_zeros(rows, n, n)

    if is_compiling() or tokens > _KEPT_TOKENS:
        return make(tokens)
    if (n, streams.device) not in _kept_mixes:
        if streams.is_cuda and torch.cuda.is_current_stream_capturing():
            return make(tokens)  # only a replay would fill them
        _kept_mixes[n, streams.device] = make(_KEPT_TOKENS)
    return tuple(mix[:tokens] for mix in _kept_mixes[n, streams.device])


def post(x: Tensor, residual: Tensor, post_layer_mix: Tensor, comb_res_mix: Tensor) -> Tensor:
    _side_stream.join()
    return mhc.post(x, residual, post_layer_mix, comb_res_mix)


def _make_post_pre(in_place: bool, default_norm_eps: float) -> Callable[..., Tensors]:
    def post_pre(
        x: Tensor,
        residual: Tensor,
        post_layer_mix: Tensor,
        comb_res_mix: Tensor,
        fn: Tensor,
        hc_scale: Tensor,
        hc_base: Tensor,
        rms_eps: float,
        hc_pre_eps: float,
        hc_sinkhorn_eps: float,
        hc_post_mult_value: float,
        sinkhorn_repeat: int,
        n_splits: int = 1,
        tile_n: int = 1,
        norm_weight: Tensor | None = None,
        norm_eps: float = default_norm_eps,
    ) -> Tensors:
        config = make_config(
            rms_eps, hc_pre_eps, hc_sinkhorn_eps, hc_post_mult_value, sinkhorn_repeat, norm_eps
        )
        new = mhc.post_pre(
            x,
            residual,
            post_layer_mix,
            comb_res_mix,
            fn,
            hc_scale,
            hc_base,
            norm_weight=norm_weight,
            out=residual if in_place else None,
            fp8_out=_fp8.prepare(fn, residual),
            side_stream=_side_stream.choose(residual),
            config=config,
        )
        return new.residual, new.post_mix.unsqueeze(-1), new.comb_mix, _fp8.offer(new.layer_input)

    return post_pre


post_pre = _make_post_pre(in_place=False, default_norm_eps=1e-6)
post_pre_in_place = _make_post_pre(in_place=True, default_norm_eps=1e-6)
post_pre_op = _make_post_pre(in_place=False, default_norm_eps=0.0)


def head(
    hs_flat: Tensor, fn: Tensor, hc_scale: Tensor, hc_base: Tensor, rms_eps: float, hc_eps: float
) -> Tensor:
    return mhc.head(hs_flat, fn, hc_scale, hc_base, config=make_config(rms_eps, hc_eps))
