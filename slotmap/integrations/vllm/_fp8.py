"""Answers vLLM's quantizer with the FP8 copy that one of V4's boundaries has already made.

vLLM's linears and experts run as they are, down to their call of `per_token_group_quant_fp8`. Its
arguments say whether our copy has the same bits, and in which layout. So a boundary makes its copy
as that call last asked for it, and none in the first step, which is a warm-up.

A copy cannot be stale when it is handed over:
- It is on offer only until the next boundary or the layer's end, and only once.
- The offer holds the layer input, so no other tensor can have its address.
- The layer input counts in-place changes, and must have had none.
- The sublayer has no hook, which might change it in a way that is not counted.
- The call must be on the boundary's stream, and in a graph if and only if the boundary was.
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.compiler import is_compiling

from slotmap._torch import has_hooks, version_of
from slotmap.integrations._fp8 import GROUPS, Layout, refusals, tell, verify
from slotmap.integrations._verify import Verifier
from slotmap.mhc._results import Fp8Out

QUANTIZER = "per_token_group_quant_fp8"
_NEVER_ASKED = (
    f"{QUANTIZER} was not called on the layer input itself, as with bf16 or FP4 weights, sequence "
    "parallelism, or a GEMM that quantizes a small batch for itself"
)

verifier: Verifier | None = None


@dataclass
class _Sublayer:
    """What is known of one layer's attention, or of its experts."""

    name: str
    refusal: str | None  # why it never gets a copy
    modules: tuple[Any, ...] = ()
    layout: Layout | None = None
    unused_up_to: int = 0  # tokens: a batch of that size has had no use for a copy


@dataclass
class _Offer:
    """From one boundary. It has no copy at first, and then only learns what is asked for."""

    sublayer: _Sublayer
    layout: Layout | None
    copy: Fp8Out | None
    place: object
    layer_input: Tensor | None = None
    version: int = 0
    unused_since: str | None = _NEVER_ASKED


class _Thread(threading.local):
    layer: Any = None  # the decoder layer that this thread is in
    offer: _Offer | None = None


_thread = _Thread()
_sublayers: WeakKeyDictionary[Any, dict[str, _Sublayer]] = WeakKeyDictionary()


def offer_within(forward: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    """Runs a decoder layer of V4."""
    if is_compiling():
        return forward(self, *args, **kwargs)
    _thread.layer = self
    try:
        results = forward(self, *args, **kwargs)
        _withdraw()
        return results
    finally:
        _thread.layer = _thread.offer = None


def prepare(fn: Tensor, residual: Tensor) -> Fp8Out | None:
    """The `fp8_out` of the boundary with these weights. Its layer input must then go to `offer`."""
    if is_compiling() or (layer := _thread.layer) is None:
        return None
    _withdraw()
    if layer not in _sublayers:
        _sublayers[layer] = {
            name: _judge(name, sublayer, consumer, residual)
            for name, sublayer, consumer in (
                ("attention", layer.attn, "fused_wqa_wkv"),
                ("experts", layer.ffn, "experts"),
            )
        }
    sublayer = _sublayers[layer]["attention" if fn is layer.hc_attn_fn else "experts"]
    if sublayer.refusal is not None or any(map(has_hooks, sublayer.modules)):
        _tell(sublayer.name, sublayer.refusal or "it has a hook")
        return None
    layout = sublayer.layout if len(residual) > sublayer.unused_up_to else None
    copy = None if layout is None else layout.allocate(residual)
    _thread.offer = _Offer(sublayer, layout, copy, _place(residual))
    return copy


def offer(layer_input: Tensor) -> Tensor:
    """Returns the tensor for the sublayer."""
    if is_compiling() or (made := _thread.offer) is None:
        return layer_input
    if made.copy is not None:
        with torch.inference_mode(False):  # an inference tensor would count no changes
            layer_input = layer_input.new_empty(0).set_(layer_input)  # type: ignore[call-overload]
        made.version = version_of(layer_input)
    made.layer_input = layer_input
    return layer_input


def hand_over(
    quantize: Callable[..., Fp8Out],
    x: Tensor,
    group_size: int,
    eps: float = 1e-10,
    dtype: torch.dtype | None = None,
    column_major_scales: bool = False,
    tma_aligned_scales: bool = False,
    out_q: Tensor | None = None,
    use_ue8m0: bool | None = None,
) -> Fp8Out:
    """Runs in place of vLLM's quantizer, for any tensor of any model."""
    options = group_size, eps, dtype, column_major_scales, tma_aligned_scales, out_q, use_ue8m0
    if is_compiling() or (made := _thread.offer) is None or not _is_offered(made, x):
        return quantize(x, *options)

    from vllm.utils.deep_gemm import is_deep_gemm_e8m0_used

    copy, difference = None, None
    if not (is_deep_gemm_e8m0_used() if use_ue8m0 is None else use_ue8m0):
        difference = "its scales are not powers of two"
    elif group_size not in GROUPS:
        difference = f"its groups have {group_size} columns"
    elif eps != 1e-10 or dtype not in (None, torch.float8_e4m3fn) or out_q is not None:
        difference = "it is given an eps, a dtype or an output of its own"
    else:
        copy = _take(made, Layout(group_size, column_major_scales, tma_aligned_scales))
    made.unused_since = made.unused_since and difference
    if copy is None:
        return quantize(x, *options)
    if verifier is not None and verifier.is_comparing:
        _verify(verifier, x, copy, quantize(x, *options))
    return copy


def _is_offered(made: _Offer, x: Tensor) -> bool:
    """vLLM's linear passes a view of the whole."""
    ours = made.layer_input
    return (
        ours is not None
        and x.data_ptr() == ours.data_ptr()
        and (x.shape, x.dtype) == (ours.shape, ours.dtype)
        and x.is_contiguous()
        and _place(x) == made.place
    )


def _take(made: _Offer, layout: Layout) -> Fp8Out | None:
    """If several ask, the last sets the layout: the routed experts, after the shared ones."""
    sublayer, layer_input = made.sublayer, made.layer_input
    assert layer_input is not None
    sublayer.layout = layout
    sublayer.unused_up_to = min(sublayer.unused_up_to, len(layer_input) - 1)
    if made.copy is None or layout != made.layout:
        return None
    copy, made.copy = made.copy, None
    if version_of(layer_input) != made.version:
        sublayer.refusal = "the layer input is changed in place on its way there"
    _tell(sublayer.name, sublayer.refusal)
    return None if sublayer.refusal else copy


def _withdraw() -> None:
    made, _thread.offer = _thread.offer, None
    if made is not None and made.layer_input is not None and made.unused_since is not None:
        made.sublayer.unused_up_to = max(made.sublayer.unused_up_to, len(made.layer_input))
        _tell(made.sublayer.name, made.unused_since)


def _place(tensor: Tensor) -> object:
    if not tensor.is_cuda:
        return None
    return torch.cuda.current_stream(), torch.cuda.is_current_stream_capturing()


def _judge(name: str, sublayer: Any, consumer: str, residual: Tensor) -> _Sublayer:
    if refusal := next(refusals("vLLM", sublayer, consumer, residual), None):
        return _Sublayer(name, refusal)
    return _Sublayer(name, None, tuple(sublayer.modules()))


def _verify(verifier: Verifier, x: Tensor, ours: Fp8Out, theirs: Fp8Out) -> None:
    verify(verifier, QUANTIZER, ours, theirs, x.isfinite().all(1))
    strides = torch.tensor(ours[1].stride()), torch.tensor(theirs[1].stride())
    verifier.compare_exactly(f"{QUANTIZER}'s strides", *strides, torch.tensor(True))


def _tell(sublayer: str, reason: str | None) -> None:
    tell("vLLM", f"V4's {sublayer}", reason)
