"""Our forms of the functions with which Megatron starts and ends the streams, `[s, b, n * H]`.

Its stacks call them by global names, from inside longer methods. Rebinding a name would change
every model in the process, so a patched module runs their method's code over a copy of its globals.
"""

from collections.abc import Callable
from types import FunctionType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from slotmap import mhc
from slotmap.integrations._config import config
from slotmap.integrations._trainers import with_globals

Functions = dict[str, Callable[..., Tensor]]
EXPAND, MEAN, LEARNED = "input_expand", "output_contract", "learned_output_contract"
_OWNER = "HyperConnectionModule"  # the first two are its static methods


class _Expand(torch.autograd.Function):
    """Only `cat` copies in whole vectors, but its own backward pass would add stream by stream."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, n: int) -> Tensor:
        ctx.n = n
        return torch.cat([x] * n, dim=-1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad.unflatten(-1, (ctx.n, -1)).sum(-2), None


def _expand(x: Tensor, n: int) -> Tensor:
    return _Expand.apply(x, n)


def _mean(x: Tensor, n: int) -> Tensor:
    weights = x.new_full((*x.shape[:-1], n), 1 / n, dtype=torch.float32)
    return mhc.collapse(x.unflatten(-1, (n, -1)), weights)


def _learned(
    hidden_states: Tensor, head_fn: Tensor, base: Tensor, scale: Tensor, n: int, eps: float
) -> Tensor:
    residual = hidden_states.unflatten(-1, (n, -1))
    return mhc.head(residual, head_fn, scale, base, config=config(rms_eps=eps, pre_eps=eps))


OURS: Functions = {EXPAND: _expand, MEAN: _mean, LEARNED: _learned}


def called_by(method: Any) -> Functions:
    """Those of their functions that `method` itself calls."""
    if not isinstance(method, FunctionType):
        return {}
    names = method.__globals__
    found = {name: getattr(names.get(_OWNER), name, None) for name in (EXPAND, MEAN)}
    found[LEARNED] = names.get(LEARNED)
    return {name: f for name, f in found.items() if f and name in method.__code__.co_names}


def calling(functions: Functions, method: FunctionType) -> FunctionType:
    """A copy of `method` that calls these in place of theirs."""
    owner = SimpleNamespace(**called_by(method) | functions)
    return with_globals(method, {**functions, _OWNER: owner})
