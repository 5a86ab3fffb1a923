"""Sends an mHC call straight to the extension, or through its torch op if torch must see it."""

from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from slotmap._C import any_requires_grad, are_plain
from slotmap._library import require_dense
from slotmap._torch import (
    is_any_autocast_enabled,
    is_in_forward_mode,
    is_transformed,
    is_watching,
)
from slotmap.mhc import _dtensor, _eager
from slotmap.mhc._autograd import EagerCall
from slotmap.mhc._config import DEFAULT_CONFIG, Config
from slotmap.mhc._eager import run_eager
from slotmap.mhc._limits import DTYPES
from slotmap.mhc._ops import OPS, OPTIONAL_TENSORS, RESULTS, Call, made_results
from slotmap.mhc._out import Outs, fill_outs, fp8_out_of, is_frozen, name_outs
from slotmap.mhc._recompute import SCOPE, step_back, take_over
from slotmap.mhc._results import Fp8Out
from slotmap.mhc._schema import spell
from slotmap.mhc._torch_ops import TORCH_OPS


def dispatch(
    op: str,
    arguments: tuple[Any, ...],
    config: Config = DEFAULT_CONFIG,
    out: Tensor | None = None,
    side_stream: Any = None,
    fp8_out: Fp8Out | None = None,
    differentiable: type[EagerCall] = EagerCall,
) -> tuple[Any, ...]:
    """Runs a call of `mhc.<op>`. Every eager call pays for each line here: measure a new one."""
    if not isinstance(config, Config):
        raise TypeError(f"mhc.{op}: config must be an mhc.Config, got {type(config).__name__}")
    if side_stream is not None and not isinstance(side_stream, (torch.Stream, torch.cpu.Stream)):
        got = type(side_stream).__name__
        raise TypeError(f"mhc.{op}: side_stream must be a torch.cuda.Stream, got {got}")
    if is_any_autocast_enabled():
        arguments = _autocast(op, arguments)
    if not (
        is_watching()
        or not are_plain(arguments)
        or (out is not None and not _is_plain_output(out))
        or (fp8_out is not None and not _is_plain_pair(fp8_out))
        or is_in_forward_mode()
        or getattr(arguments[0], "is_meta", False)
    ):
        if not (is_grad_enabled() and any_requires_grad(arguments)):
            if SCOPE.every and not is_grad_enabled():
                step_back("where gradients are off, as in a reentrant checkpoint")
            return run_eager(op, arguments, config, out, side_stream, False, fp8_out)
        if out is None and side_stream is None and fp8_out is None:
            results = differentiable.apply(op, config, *arguments)
            if SCOPE.every:
                take_over(op, arguments, results[0])
            return results
    call = dict(zip(OPS[op].arguments, arguments, strict=True))
    return _run_op(op, call, config, name_outs(op, out, fp8_out), side_stream)


def _autocast(op: str, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """Casts to the residual's dtype the activations that the kernels would otherwise refuse."""
    names = OPS[op].arguments
    residual = arguments[names.index("residual")]
    if not isinstance(residual, Tensor):
        return arguments
    if not torch.is_autocast_enabled("cuda" if residual.is_cuda else "cpu"):
        return arguments
    cast = list(arguments)
    for index, (name, value) in enumerate(zip(names, arguments, strict=True)):
        if name in ("x", "projection_input") and isinstance(value, Tensor):
            is_taken = name == "x" and residual.dtype == torch.float32 and value.dtype in DTYPES
            if value.is_floating_point() and not is_taken:
                cast[index] = value.to(residual.dtype)
    return tuple(cast)


def _is_plain_output(out: Tensor) -> bool:
    return type(out) is Tensor and not out.requires_grad and not is_frozen(out)


def _is_plain_pair(pair: Fp8Out) -> bool:
    return type(pair) is tuple and len(pair) == 2 and all(map(_is_plain_output, pair))


def _run_op(op: str, call: Call, config: Config, outs: Outs, side_stream: Any) -> tuple[Any, ...]:
    """The ops change no input and use one stream, so here `outs` are filled afterwards."""
    _check_types(op, call | outs)
    if _dtensor.is_among(*call.values(), *outs.values()):

        def run(shards: tuple[Any, ...], outs: Outs) -> tuple[Any, ...]:
            return dispatch(op, shards, config, outs.get("out"), side_stream, fp8_out_of(outs))

        return _dtensor.run_on_shards(op, call, outs, run)
    if is_transformed(*call.values()):
        raise NotImplementedError(
            f"mhc.{op} does not run under torch.func's transforms; slotmap.reference.{op} does"
        )
    residual = call["residual"]
    needs_gradient = is_grad_enabled() and any(
        isinstance(value, Tensor) and value.requires_grad for value in call.values()
    )
    saves_stats = needs_gradient and "fn" in call and _eager.runs_kernels(residual)
    call = call | {"config": config, "saves_stats": saves_stats}
    tensors = TORCH_OPS[op](*spell(op, call))
    results = dict(zip(made_results(op, call), tensors, strict=True))
    fill_outs(op, outs, results)
    if "out" in outs:
        results["new_residual"] = outs["out"]
    if side_stream is not None and residual.is_cuda and not torch.compiler.is_exporting():
        # A graph that is being captured may only join a stream that it has forked.
        side_stream.wait_stream(torch.cuda.current_stream(residual.device))
    return tuple(results.get(name) for name in OPS[op].results)


def _check_types(op: str, call: Call) -> None:
    is_meta = getattr(call["residual"], "is_meta", False)  # then the op makes only shapes
    for name, value in call.items():
        if name in RESULTS:
            if not isinstance(value, bool):
                raise TypeError(f"mhc.{op}: {name} must be a bool, got {type(value).__name__}")
        elif name == "layer_input_dtype":
            if value is not None and not isinstance(value, torch.dtype):
                raise TypeError(f"mhc.{op}: {name} must be a torch.dtype, got {value!r}")
        elif not (
            (value is None and name in OPTIONAL_TENSORS)
            or (isinstance(value, str) and name == "pre_mix")
            or (is_meta and isinstance(value, Tensor) and value.is_meta)
        ):
            require_dense(f"mhc.{op}", name, value)
