"""What `FlopCounterMode` counts for an op: its matrix products, as it does for the reference."""

import math
from functools import partial
from itertools import compress
from types import ModuleType
from typing import Any

from slotmap._after_import import after_import
from slotmap.mhc._autograd import BACKWARD_OPS
from slotmap.mhc._ops import OPS, Call, projected, sources
from slotmap.mhc._schema import parse
from slotmap.mhc._torch_ops import TORCH_OPS


def _projection(call: Call) -> int:
    return 2 * math.prod(call["residual"].shape[:-2]) * call["fn"].numel()


def _forward(op: str, *values: Any, out_val: Any = None) -> int:
    return _projection(parse(op, values))


def _backward(
    op: str, grads: Any, flags: list[bool], stats: Any, *values: Any, out_val: Any = None
) -> int:
    """One product for the gradient of `fn`, and one for that of what it projects."""
    call = parse(op, values)
    given = [name for name, grad in zip(OPS[op].results, grads, strict=True) if grad is not None]
    if "fn" not in sources(call, given):
        return 0
    wanted = set(compress(OPS[op].arguments, flags))
    return _projection(call) * (("fn" in wanted) + (not wanted.isdisjoint(projected(call))))


def _register(flop_counter: ModuleType) -> None:
    for op in (name for name, row in OPS.items() if "fn" in row.arguments):
        for overload, formula in ((TORCH_OPS[op], _forward), (BACKWARD_OPS[op], _backward)):
            register = flop_counter.register_flop_formula(overload.overloadpacket, get_raw=True)
            register(partial(formula, op))


after_import("torch.utils.flop_counter", _register)  # which imports Triton
