"""The seven functions of `slotmap.mhc`, and `post_head`, which only `HyperHead` calls."""

import torch
from torch import Tensor
from torch.cuda import Stream

from slotmap.mhc._config import DEFAULT_CONFIG, Config
from slotmap.mhc._dispatch import dispatch
from slotmap.mhc._results import Coefficients, Fp8Out, PostCollapse, PostPre, Pre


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
    side_stream: Stream | None = None,
    config: Config = DEFAULT_CONFIG,
) -> Pre:
    """Computes a sublayer's mixes, and collapses the streams into its input.

    Args:
        pre_mix: The collapse's weights: "own" for those computed here, a `[..., n]` tensor carried
            from the previous sublayer, or "first" to take stream 0.
        norm_weight: `[H]`. If given, the layer input goes through an RMSNorm with this gain.
        projection_input: `[..., K]`, projected by an `fn` of K columns in place of the streams.
        layer_input_dtype: bf16 or fp16 rounds the layer input of an fp32 residual once more.
        fp8_out: Takes a quantized copy of the layer input: values `[..., H]` of `float8_e4m3fn`,
            and scales `[..., H / 128]` or `[..., H / 32]` of fp32 or `float8_e8m0fnu`.
        side_stream: Where the three mixes may be computed. Before you read them, or write to the
            residual or a weight, run `current.wait_stream(side_stream)`.

    Returns:
        `layer_input [..., H]`, `post_mix [..., n]`, `comb_mix [..., n, n]` and the newly computed
        `pre_mix [..., n]`.
    """
    arguments = residual, fn, scale, base, pre_mix, norm_weight, projection_input, layer_input_dtype
    return Pre._make(dispatch("pre", arguments, config, None, side_stream, fp8_out))


def post(
    x: Tensor,
    residual: Tensor,
    post_mix: Tensor,
    comb_mix: Tensor | None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """Mixes a sublayer's output `x [..., H]` into the streams, and returns the new residual.

    `post_mix` is `[..., n]` or `[..., n, 1]`. Without a `comb_mix` each stream keeps itself.
    Beside an fp32 residual, `x` may be bf16 or fp16. `out` takes the result, and may be `residual`.
    """
    return dispatch("post", (x, residual, post_mix, comb_mix), DEFAULT_CONFIG, out)[0]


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
    out: Tensor | None = None,
    fp8_out: Fp8Out | None = None,
    side_stream: Stream | None = None,
    config: Config = DEFAULT_CONFIG,
) -> PostPre:
    """`post` followed by `pre`, with the same bits, in one pass over memory.

    Returns:
        The new `residual`, the four results of `pre`, and `stream_mean [..., H]`, the mean of the
        new residual's streams, or None unless it was asked for.
    """
    options = pre_mix, norm_weight, stream_mean, layer_input_dtype
    arguments = x, residual, post_mix, comb_mix, fn, scale, base, *options
    return PostPre._make(dispatch("post_pre", arguments, config, out, side_stream, fp8_out))


def coefficients(
    residual: Tensor,
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    *,
    projection_input: Tensor | None = None,
    config: Config = DEFAULT_CONFIG,
) -> Coefficients:
    """The mixes of `pre` alone: `post_mix`, `comb_mix` and `pre_mix`."""
    arguments = residual, fn, scale, base, projection_input
    return Coefficients._make(dispatch("coefficients", arguments, config))


def collapse(
    residual: Tensor,
    pre_mix: Tensor | str,
    *,
    norm_weight: Tensor | None = None,
    layer_input_dtype: torch.dtype | None = None,
    fp8_out: Fp8Out | None = None,
    config: Config = DEFAULT_CONFIG,
) -> Tensor:
    """The layer input of `pre` alone, for a `pre_mix` that is a `[..., n]` tensor or "first"."""
    arguments = residual, pre_mix, norm_weight, layer_input_dtype
    return dispatch("collapse", arguments, config, None, None, fp8_out)[0]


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
    out: Tensor | None = None,
    fp8_out: Fp8Out | None = None,
    config: Config = DEFAULT_CONFIG,
) -> PostCollapse:
    """`post` followed by `collapse`: all that the next sublayer waits for when its mix is carried.

    With `coefficients` of the new residual, on a side stream, it gives the bits of `post_pre`.

    Returns:
        The new `residual`, `layer_input`, and `stream_mean` or None.
    """
    arguments = (
        x,
        residual,
        post_mix,
        comb_mix,
        pre_mix,
        norm_weight,
        stream_mean,
        layer_input_dtype,
    )
    return PostCollapse._make(dispatch("post_collapse", arguments, config, out, None, fp8_out))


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
    """The model's last collapse, `[..., H]`. `fn` is `[n, n * H]`, `scale` `[1]`, `base` `[n]`."""
    arguments = residual, fn, scale, base, norm_weight, layer_input_dtype
    return dispatch("head", arguments, config, None, None, fp8_out)[0]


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
) -> tuple[Tensor, ...]:
    """`post` followed by `head`, with the same bits. Returns the results of both."""
    arguments = x, residual, post_mix, comb_mix, fn, scale, base, norm_weight, layer_input_dtype
    return dispatch("post_head", arguments, config)
