"""`out` for a call that went through its torch op. The ops change no input, so it takes a copy."""

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from slotmap import _C
from slotmap._library import define_op


def is_frozen(out: Tensor) -> bool:
    return out.is_inference() and not torch.is_inference_mode_enabled()


def copy_to_out(op: str, out: Tensor, result: Tensor) -> None:
    """The extension checks `out`, as it does in a direct call, wherever it can see its memory."""
    prefix = f"mhc.{op}: out must"
    if torch.is_grad_enabled() and (out.requires_grad or result.requires_grad):
        raise ValueError(f"{prefix} be None when a gradient is needed, got a tensor")
    if not (is_dynamo_compiling() or out.is_meta or result.is_meta) and _C.are_plain((out, result)):
        if is_frozen(out):
            raise ValueError(
                f"{prefix} be writable outside inference mode, got an inference tensor"
            )
        return _checked_copy(op, out, result)

    # A trace has no memory to check, and `copy_` would convert or broadcast.
    if out.dtype != result.dtype:
        raise TypeError(f"{prefix} have dtype {result.dtype}, got {out.dtype}")
    if out.device != result.device:
        raise ValueError(f"{prefix} be on {result.device}, got {out.device}")
    if out.shape != result.shape:
        raise ValueError(f"{prefix} have shape {list(result.shape)}, got {list(out.shape)}")
    if out.is_contiguous():
        out.copy_(result)  # which a compiler may elide
    else:
        _CHECKED_COPY(op, out, result)  # it may overlap itself: check when the graph runs


def _checked_copy(op: str, out: Tensor, result: Tensor) -> None:
    _C.mhc_check_out(f"mhc.{op}", out, result)
    out.copy_(result)


_CHECKED_COPY = define_op(
    "mhc_copy_out", "(str op, Tensor(a!) out, Tensor result) -> ()", _checked_copy, lambda *_: None
)
