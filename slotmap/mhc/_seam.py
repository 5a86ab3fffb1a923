"""`pre` for a trainer that calls `pre`, the sublayer and `post`, each on its own."""

from typing import Any

import torch
from torch import Tensor

from slotmap.mhc._autograd import EagerCall, gradients
from slotmap.mhc._config import DEFAULT_CONFIG, Config
from slotmap.mhc._dispatch import dispatch
from slotmap.mhc._results import Pre


def pre_with_residual(
    residual: Tensor,
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    *,
    pre_mix: Tensor | str = "own",
    norm_weight: Tensor | None = None,
    layer_input_dtype: torch.dtype | None = None,
    config: Config = DEFAULT_CONFIG,
) -> tuple[Tensor, Pre]:
    """`mhc.pre`, and the residual to give to `mhc.post` after the sublayer.

    Both calls read the residual, and autograd would add their two gradients in a pass of its own.
    The gradient of the residual that this returns is added inside `pre`'s backward kernel instead.
    It is a view, which torch lets nobody change in place; or the argument itself, if that needs no
    gradient or the call goes through its torch op.
    """
    arguments = residual, fn, scale, base, pre_mix, norm_weight, None, layer_input_dtype
    results = dispatch("pre", arguments, config, differentiable=_HandOn)
    if len(results) > len(Pre._fields):
        residual, results = results[0], results[1:]
    return residual, Pre._make(results)


class _HandOn(EagerCall):
    @staticmethod
    def forward(ctx: Any, op: str, config: Config, *arguments: Any) -> tuple[Any, ...]:
        residual, results = arguments[0], EagerCall.forward(ctx, op, config, *arguments)
        # As a result it would need a gradient, and `post` would work one out.
        return (residual, *results) if residual.requires_grad else results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        needs, handed = ctx.needs_input_grad[2:], None
        if needs[0]:
            handed, grads = grads[0], grads[1:]
        return None, None, *gradients(ctx, grads, needs, handed)
