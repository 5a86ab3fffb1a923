"""`out` and `fp8_out` for a call that went through its torch op, which changes no input.

`out` takes a copy, and an op of its own quantizes the layer input into `fp8_out`. The extension
checks both, as it does in a direct call, wherever it can see their memory.
"""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from slotmap import _C
from slotmap._library import define_op
from slotmap.mhc._eager import quantize
from slotmap.mhc._results import Fp8Out

FP8_OUT = ("fp8_out[0]", "fp8_out[1]")
Outs = dict[str, Tensor]  # those that a call was given, by the names that errors have


def is_frozen(out: Tensor) -> bool:
    return out.is_inference() and not torch.is_inference_mode_enabled()


def name_outs(op: str, out: Tensor | None, fp8_out: Fp8Out | None) -> Outs:
    outs = {} if out is None else {"out": out}
    if fp8_out is None:
        return outs
    if not isinstance(fp8_out, tuple) or len(fp8_out) != 2:
        got = f"one of {len(fp8_out)}" if isinstance(fp8_out, tuple) else type(fp8_out).__name__
        raise TypeError(f"mhc.{op}: fp8_out must be a tuple (values, scales), got {got}")
    return outs | dict(zip(FP8_OUT, fp8_out, strict=True))


def fp8_out_of(outs: Outs) -> Fp8Out | None:
    return (outs[FP8_OUT[0]], outs[FP8_OUT[1]]) if FP8_OUT[0] in outs else None


def fill_outs(op: str, outs: Outs, results: dict[str, Tensor]) -> None:
    """Writes to none of them until all have passed their checks."""
    for name, tensor in outs.items():
        result = results["new_residual" if name == "out" else "layer_input"]
        _check(f"mhc.{op}", name, tensor, result)
    if (fp8_out := fp8_out_of(outs)) is not None:
        values, scales = fp8_out
        if is_e8m0 := scales.dtype == torch.float8_e8m0fnu:  # Inductor lets no op write to that
            scales = scales.view(torch.uint8)
        _QUANTIZE(op, results["layer_input"], values, scales, is_e8m0)  # it checks the rest first
    if "out" in outs:
        out, result = outs["out"], results["new_residual"]
        if out.is_contiguous() or _has_memory(out, result):
            out.copy_(result)  # which a compiler may elide
        else:
            _CHECKED_COPY(op, out, result)  # it may overlap itself: check when the graph runs


def _has_memory(out: Tensor, result: Tensor) -> bool:
    is_traced = is_dynamo_compiling() or out.is_meta or result.is_meta
    return not is_traced and _C.are_plain((out, result))


def _check(op: str, name: str, out: Tensor, result: Tensor) -> None:
    prefix = f"{op}: {name} must"
    if torch.is_grad_enabled() and (out.requires_grad or result.requires_grad):
        argument = "out" if name == "out" else "fp8_out"
        raise ValueError(f"{op}: {argument} must be None when a gradient is needed, got a tensor")
    if _has_memory(out, result):
        if is_frozen(out):
            raise ValueError(
                f"{prefix} be writable outside inference mode, got an inference tensor"
            )
        if name == "out":
            _C.mhc_check_out(op, out, result)
        return

    # A trace has no memory to check, and `copy_` would convert or broadcast.
    if name == "out" and out.dtype != result.dtype:
        raise TypeError(f"{prefix} have dtype {result.dtype}, got {out.dtype}")
    if out.device != result.device:
        raise ValueError(f"{prefix} be on {result.device}, got {out.device}")
    if name == "out" and out.shape != result.shape:
        raise ValueError(f"{prefix} have shape {list(result.shape)}, got {list(out.shape)}")


def _checked_copy(op: str, out: Tensor, result: Tensor) -> None:
    _C.mhc_check_out(f"mhc.{op}", out, result)
    out.copy_(result)


def _quantize(op: str, layer_input: Tensor, values: Tensor, scales: Tensor, is_e8m0: bool) -> None:
    quantize(op, layer_input, (values, scales.view(torch.float8_e8m0fnu) if is_e8m0 else scales))


def _no_results(*arguments: Any) -> None:
    pass


_CHECKED_COPY = define_op(
    "mhc_copy_out", "(str op, Tensor(a!) out, Tensor result) -> ()", _checked_copy, _no_results
)
_QUANTIZE = define_op(
    "mhc_quantize_out",
    "(str op, Tensor layer_input, Tensor(a!) values, Tensor(b!) scales, bool is_e8m0) -> ()",
    _quantize,
    _no_results,
)
