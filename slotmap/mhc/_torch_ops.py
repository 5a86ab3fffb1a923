"""The mHC functions as `torch.ops.slotmap.mhc_*`, for torch.compile, export and other tracers.

An op returns a list of the results that are not None.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from slotmap import _torch
from slotmap._library import LIBRARY, define_op
from slotmap.mhc import _autograd
from slotmap.mhc._eager import check, run_eager
from slotmap.mhc._ops import OPS, RESULTS, made_results
from slotmap.mhc._recompute import IN_OPS, SCOPE, step_back
from slotmap.mhc._schema import PARAMETERS, parse


def _refuse_forward_mode(op: str) -> None:
    # torch would run the op on the primals, and drop the tangents without a word.
    if _torch.is_in_forward_mode():
        raise NotImplementedError(
            f"mhc.{op} has no forward-mode derivative; slotmap.reference.{op} has"
        )


def _run(op: str, *values: Any) -> list[Tensor]:
    _refuse_forward_mode(op)
    if SCOPE.every:
        step_back(IN_OPS)
    call = parse(op, values)
    arguments = tuple(call[name] for name in OPS[op].arguments)
    results = run_eager(op, arguments, call["config"], saves_stats=call.get("saves_stats", False))
    return [result for result in results if result is not None]


def _fake(op: str, *values: Any) -> list[Tensor]:
    """Of a trace, checks only what the results' shapes and device rest on: `_run` does the rest."""
    _refuse_forward_mode(op)
    call = parse(op, values)
    residual = call["residual"]
    if residual.dim() < 2:
        got = list(residual.shape)
        raise ValueError(f"mhc.{op}: residual must have shape [..., streams, hidden], got {got}")
    for name, value in call.items():
        # One meta argument sends a real call here, which would return uninitialized memory.
        if isinstance(value, Tensor) and value.device != residual.device:
            raise ValueError(f"mhc.{op}: {name} must be on {residual.device}, got {value.device}")
    check(op, call)  # a call on the meta device, which never reaches `_run`

    *tokens, n, hidden = residual.shape
    sizes = {"n": n, "H": hidden, "S": 1 + call["base"].numel() if "base" in call else 0}
    dtypes = {"layer_input": call.get("layer_input_dtype")}
    return [
        residual.new_empty(
            [*tokens, *(sizes[dim] for dim in RESULTS[name].dims[1:])],
            dtype=torch.float32 if RESULTS[name].is_fp32 else dtypes.get(name),
        )
        for name in made_results(op, call)
    ]


def _define(op: str) -> Any:
    schema = f"({', '.join(PARAMETERS[op].values())}) -> Tensor[]"
    overload = define_op(f"mhc_{op}", schema, partial(_run, op), partial(_fake, op))
    save = partial(_autograd.save, op)
    torch.library.register_autograd(overload, _autograd.backward, setup_context=save, lib=LIBRARY)
    return overload


TORCH_OPS = {op: _define(op) for op in OPS}
