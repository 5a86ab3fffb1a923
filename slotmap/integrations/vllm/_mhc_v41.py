"""`slotmap.mhc` in the shapes of vLLM's functions for DeepSeek-V4.1.

A sublayer there collapses with the mix of the one before, or takes stream 0 if `pre_mix` is None.
A `stream` is vLLM's offer of one for the mixes, which vLLM joins before it reads them.
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from torch.cuda import Stream

from slotmap import mhc
from slotmap.integrations.vllm import _side_stream
from slotmap.integrations.vllm._mhc_v4 import Tensors, make_config, post

# vLLM's own kernel reads a boundary's inputs on its side stream too, so nothing overwrites them.
_make_config = partial(make_config, static_inputs=True)


def _carried(pre_mix: Tensor | None) -> Tensor | str:
    return "first" if pre_mix is None else pre_mix


def _aux(stream_mean: Tensor | None, x: Tensor) -> Tensor:
    return x.new_empty(0, x.shape[-1]) if stream_mean is None else stream_mean


def _coefficients_on(
    stream: Stream | None,
    residual: Tensor,
    weights: Tensors,
    config: mhc.Config,
    projection_input: Tensor | None = None,
) -> Tensors:
    """For a boundary whose other half a fused all-reduce has done. The caller joins `stream`."""
    if stream is None:
        return mhc.coefficients(
            residual, *weights, projection_input=projection_input, config=config
        )
    main = torch.cuda.current_stream()
    stream.wait_stream(main)
    with torch.cuda.stream(stream):
        mixes = _coefficients_on(None, residual, weights, config, projection_input)
    # Each stream uses memory that the allocator takes to be the other's.
    _side_stream.keep(residual if projection_input is None else projection_input, stream)
    for mix in mixes:
        mix.record_stream(main)
    return mixes


def pre_delayed(
    residual: Tensor,
    fn: Tensor,
    hc_scale: Tensor,
    hc_base: Tensor,
    rms_eps: float,
    hc_pre_eps: float,
    hc_sinkhorn_eps: float,
    hc_post_mult_value: float,
    sinkhorn_repeat: int,
    pre_mix: Tensor | None = None,
    x: Tensor | None = None,
    norm_weight: Tensor | None = None,
    norm_eps: float = 1e-6,
    *,
    stream: Stream | None = None,
    layer_input: Tensor | None = None,
) -> Tensors:
    """`x` is the projection's input. A `layer_input` comes ready from a fused all-reduce."""
    config = _make_config(
        rms_eps, hc_pre_eps, hc_sinkhorn_eps, hc_post_mult_value, sinkhorn_repeat, norm_eps
    )
    weights = fn, hc_scale, hc_base
    side = _side_stream.choose(residual, stream)
    mixes: Sequence[Tensor]
    if layer_input is None:
        layer_input, *mixes = mhc.pre(
            residual,
            *weights,
            pre_mix=_carried(pre_mix),
            norm_weight=norm_weight,
            projection_input=x,
            side_stream=side,
            config=config,
        )
    else:
        mixes = _coefficients_on(side, residual, weights, config, x)
    post_mix, comb_mix, next_pre_mix = mixes
    return post_mix.unsqueeze(-1), comb_mix, layer_input, next_pre_mix


def post_pre_delayed(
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
    pre_mix: Tensor | None = None,
    norm_weight: Tensor | None = None,
    norm_eps: float = 1e-6,
    capture_aux: bool = False,
    *,
    stream: Stream | None = None,
) -> Tensors:
    config = _make_config(
        rms_eps, hc_pre_eps, hc_sinkhorn_eps, hc_post_mult_value, sinkhorn_repeat, norm_eps
    )
    inputs = x, residual, post_layer_mix, comb_res_mix, fn, hc_scale, hc_base
    new = mhc.post_pre(
        *inputs,
        pre_mix=_carried(pre_mix),
        norm_weight=norm_weight,
        stream_mean=capture_aux,
        side_stream=_side_stream.choose(residual, stream),
        config=config,
    )
    post_mix, aux = new.post_mix.unsqueeze(-1), _aux(new.stream_mean, x)
    return new.residual, post_mix, new.comb_mix, new.layer_input, new.pre_mix, aux


def coefficients(
    x: Tensor | None,
    residual: Tensor,
    post_mix: Tensor,
    comb_mix: Tensor,
    fn: Tensor,
    hc_scale: Tensor,
    hc_base: Tensor,
    rms_eps: float,
    hc_pre_eps: float,
    hc_sinkhorn_eps: float,
    hc_post_mult_value: float,
    sinkhorn_repeat: int,
    *,
    stream: Stream | None = None,
) -> Tensors:
    """What a fused all-reduce leaves to do. Here alone `post_mix` comes back as `[tokens, n]`."""
    if x is not None:
        residual = post(x, residual, post_mix, comb_mix)
    return _coefficients_on(
        _side_stream.choose(residual, stream),
        residual,
        (fn, hc_scale, hc_base),
        _make_config(rms_eps, hc_pre_eps, hc_sinkhorn_eps, hc_post_mult_value, sinkhorn_repeat),
    )


def post_pre_small_batch(
    x: Tensor,
    residual: Tensor,
    post_mix: Tensor,
    comb_mix: Tensor,
    fn: Tensor,
    hc_scale: Tensor,
    hc_base: Tensor,
    rms_eps: float,
    hc_pre_eps: float,
    hc_sinkhorn_eps: float,
    hc_post_mult_value: float,
    sinkhorn_repeat: int,
    pre_mix: Tensor | None,
    norm_weight: Tensor,
    norm_eps: float,
    capture_aux: bool = False,
    *,
    stream: Stream | None = None,
) -> Tensors:
    """`post_pre_delayed`, under the names that the CuTe DSL kernels' wrapper gives its mixes."""
    constants = rms_eps, hc_pre_eps, hc_sinkhorn_eps, hc_post_mult_value, sinkhorn_repeat
    inputs = x, residual, post_mix, comb_mix, fn, hc_scale, hc_base
    return post_pre_delayed(
        *inputs, *constants, pre_mix, norm_weight, norm_eps, capture_aux, stream=stream
    )
