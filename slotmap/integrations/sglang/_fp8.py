"""Hands the FP8 copy to DeepSeek's attention, through SGLang's `ReadState.quantized`.

SGLang takes that pair to the first projection, beside the layer input of the same read, and keeps
neither. A linear that is given a pair may choose another GEMM, so it gets one only where it would
have made the same pair and run the same GEMM.
"""

import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.compiler import is_compiling

from slotmap._torch import has_hooks
from slotmap.integrations import _fp8
from slotmap.integrations._verify import Verifier
from slotmap.mhc._results import Fp8Out

QUANTIZER = "sglang_per_token_group_quant_fp8"
DEEPGEMM, TRITON = "deepgemm_w8a8_block_fp8_linear_with_fallback", "triton_w8a8_block_fp8_linear"

# SGLang's scales have a lower floor than ours, so a group under this has other bits.
_LEAST_AMAX = 448 * 1e-10

verifier: Verifier | None = None


class _Thread(threading.local):
    attention: Any = None  # whose input this thread is reading
    copy: Fp8Out | None = None
    layer_input: Any = None  # of which it is the copy


_thread = _Thread()
_refusals: WeakKeyDictionary[Any, str | None] = WeakKeyDictionary()  # by linear


def read_with_copy(read: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    """Runs a method of `HcReadCall`, one of which calls the other."""
    if is_compiling() or not self.attention or _thread.attention is not None:
        return read(self, *args, **kwargs)
    _thread.attention = self.layer.self_attn
    try:
        x, state = read(self, *args, **kwargs)
        if _thread.copy is not None and x is _thread.layer_input:
            if verifier is not None and verifier.is_comparing:
                _verify(verifier, x, _thread.copy)
            state.quantized = _thread.copy
        return x, state
    finally:
        _thread.attention = _thread.copy = _thread.layer_input = None


def prepare(residual: Tensor, gain: Tensor | None) -> Fp8Out | None:
    """The `fp8_out` of a call with this gain. Its layer input must then go to `offer`."""
    if is_compiling() or (attention := _thread.attention) is None:
        return None
    _thread.copy = None
    if gain is not None and len(residual):
        refusal = _judge(attention, residual)
        _fp8.tell("SGLang", "DeepSeek's attention", refusal)
        if refusal is None:
            _thread.copy = _layout(attention.wqkv_a.quant_method).allocate(residual)
    return _thread.copy


def offer(layer_input: Tensor) -> Tensor:
    if not is_compiling() and _thread.copy is not None:
        _thread.layer_input = layer_input
    return layer_input


def _judge(attention: Any, residual: Tensor) -> str | None:
    if type(attention).__name__ != "MQALayer":
        return f"{type(attention).__name__} takes no quantized input"
    if not attention.fuse_wqa_wkv:
        return "its first projections are not fused"
    if (linear := attention.wqkv_a) not in _refusals:
        _refusals[linear] = next(_differences(attention, linear, residual), None)
    has_hook = has_hooks(attention) or has_hooks(linear)
    return _refusals[linear] or ("it has a hook" if has_hook else None)


def _differences(attention: Any, linear: Any, residual: Tensor) -> Iterator[str]:
    """Each test may rely on those before it, so take only the first."""
    yield from _fp8.refusals("SGLang", attention, "wqkv_a", residual)
    method = linear.quant_method
    if type(method).__name__ != "Fp8LinearMethod" or not method.block_quant or method.use_mxfp8:
        yield "its weights are not FP8 in blocks"
    gemm = method.w8a8_block_fp8_linear
    if not isinstance(gemm, partial) or gemm.keywords != {"act_scale_ue8m0": True}:
        yield "its scales are not powers of two"
    has_bf16_weight = getattr(linear, "_block_fp8_bf16_weight", None) is not None
    if method.use_marlin or has_bf16_weight or gemm.func.__name__ not in (DEEPGEMM, TRITON):
        yield "a quantized input would take another GEMM"
    if (group := method.weight_block_size[1]) not in _fp8.GROUPS:
        yield f"its groups have {group} columns"
    if residual.dtype != torch.bfloat16:
        yield "its activations are not bf16"


def _layout(method: Any) -> _fp8.Layout:
    """SGLang makes rows of scales, which DeepGEMM must then transpose. Its GEMV takes only rows."""
    from sglang.srt.layers.quantization.fp8_utils import _fp8_block_gemv_enabled

    group, gemm = method.weight_block_size[1], method.w8a8_block_fp8_linear.func.__name__
    in_columns = group == 128 and gemm == DEEPGEMM and not _fp8_block_gemv_enabled()
    return _fp8.Layout(group, is_column_major=in_columns, is_tma_aligned=in_columns)


def _verify(verifier: Verifier, x: Tensor, copy: Fp8Out) -> None:
    from sglang.kernels.ops.quantization.fp8_kernel import sglang_per_token_group_quant_fp8

    group = x.shape[1] // copy[1].shape[1]
    theirs = sglang_per_token_group_quant_fp8(x, group, scale_ue8m0=True)
    amax = x.unflatten(1, (-1, group)).abs().amax(2)
    _fp8.verify(verifier, QUANTIZER, copy, theirs, (amax.isfinite() & (amax >= _LEAST_AMAX)).all(1))
