"""The gradients of the mHC ops: from the backward kernels, or by differentiating the reference.

A call saves its inputs and its statistics, and none of its results, which stay free to be changed.
"""

from collections.abc import Sequence
from functools import cache, partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from slotmap import reference
from slotmap._C import are_plain
from slotmap._library import define_op
from slotmap._torch import is_watching, untransformed_apply
from slotmap.mhc import _eager
from slotmap.mhc._config import Config, pack
from slotmap.mhc._ops import OPS, Call, made_results, sources
from slotmap.mhc._schema import PARAMETERS, parse, spell

Grads = Sequence[Tensor | None]  # one for each of an op's results, or for each of its arguments
Flags = Sequence[bool]  # likewise

RESIDUAL_INDEX = {name: op.arguments.index("residual") for name, op in OPS.items()}
_PROJECTING = {name for name, op in OPS.items() if "fn" in op.arguments}


class EagerCall(torch.autograd.Function):
    """A call that nothing traces. Every training step pays for each line here and in what it calls.

    Its saved tensors are in the order of the op's arguments.
    """

    apply = untransformed_apply

    @staticmethod
    def forward(ctx: Any, op: str, config: Config, *arguments: Any) -> tuple[Any, ...]:
        saves_stats = op in _PROJECTING and _eager.runs_kernels(arguments[RESIDUAL_INDEX[op]])
        results = _eager.run_eager(op, arguments, config, None, None, saves_stats)
        _keep(ctx, op, arguments, config, results[-1] if saves_stats else None)
        return results[:-1] if saves_stats else results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, *gradients(ctx, grads, ctx.needs_input_grad[2:])


def save(op: str, ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    call = parse(op, inputs)
    ctx.results = made_results(op, call)
    stats = output[-1] if ctx.results[-1] == "stats" else None
    if stats is not None:
        ctx.mark_non_differentiable(stats)
    _keep(ctx, op, _arguments(op, call), call["config"], stats)


def backward(ctx: Any, grads: list[Tensor | None]) -> tuple[Tensor | None, ...]:
    name = ctx.call[0]
    op, given = OPS[name], dict(zip(ctx.results, grads, strict=True))
    # It lacks the trailing arguments that the dispatcher dropped.
    needs = dict(zip(PARAMETERS[name], ctx.needs_input_grad, strict=False))
    in_order = tuple(needs.get(argument, False) for argument in op.arguments)
    found = gradients(ctx, tuple(map(given.get, op.results)), in_order)
    return tuple(map(dict(zip(op.arguments, found, strict=True)).get, needs))


def _keep(
    ctx: Any, op: str, arguments: tuple[Any, ...], config: Config, stats: Tensor | None
) -> None:
    # An unused result has no gradient. Zeros would reach inputs that it alone depends on, and
    # would turn to NaN where it is not finite.
    ctx.set_materialize_grads(False)
    outline = tuple([Tensor if isinstance(value, Tensor) else value for value in arguments])
    ctx.call = op, outline, config
    ctx.save_for_backward(*[v if isinstance(v, Tensor) else None for v in arguments], stats)


def gradients(ctx: Any, grads: Grads, needs: Flags, handed: Tensor | None = None) -> Grads:
    """From those of the op's results, to those of its arguments.

    `handed` is a further gradient of the residual that a `pre` handed on, and is added to its own.
    """
    op, outline, config = ctx.call
    *tensors, stats = ctx.saved_tensors
    arguments = tuple([outline[i] if t is None else t for i, t in enumerate(tensors)])
    is_watched = is_watching()
    is_given = tuple([grad is not None for grad in grads])
    flags = (_find_wanted if is_watched else _cached_wanted)(op, outline, is_given, needs)

    if True not in flags:
        found = []
    elif torch.is_grad_enabled():
        found = _differentiate_reference(op, arguments, config, grads, flags, create_graph=True)
    elif is_watched or not are_plain((*grads, *tensors, handed)) or tensors[0].is_meta:
        values = spell(op, _call(op, arguments, config))
        found = BACKWARD_OPS[op](list(grads), list(flags), stats, *values)
    elif handed is not None and stats is not None:
        native, grads, handed = _eager.NATIVE["pre_with_residual"], (handed, *grads), None
        found = native.backward(arguments, pack(config), stats, grads, flags)
    else:
        found = _run_eager(op, arguments, config, stats, grads, flags)

    each = iter(found)
    made = [next(each) if flag else None for flag in flags]
    if handed is not None:
        made[0] = handed if made[0] is None else made[0] + handed
    return made


def _find_wanted(op: str, outline: tuple[Any, ...], is_given: Flags, needs: Flags) -> Flags:
    """For each argument, whether it needs a gradient and a given one reaches it.

    `outline` is the arguments, with the class `Tensor` in place of each tensor.
    """
    names = OPS[op].arguments
    given = list(compress(OPS[op].results, is_given))
    reached = sources(dict(zip(names, outline, strict=True)), given)
    return tuple(need and name in reached for name, need in zip(names, needs, strict=True))


_cached_wanted = cache(_find_wanted)  # of which Dynamo would warn


def _call(op: str, arguments: tuple[Any, ...], config: Config) -> Call:
    return dict(zip(OPS[op].arguments, arguments, strict=True), config=config)


def _arguments(op: str, call: Call) -> tuple[Any, ...]:
    return tuple(call[name] for name in OPS[op].arguments)


def _differentiate_reference(
    op: str,
    arguments: tuple[Any, ...],
    config: Config,
    grads: Grads,
    flags: Flags,
    create_graph: bool = False,
) -> list[Tensor]:
    """Right to any order, on any device."""
    call = _call(op, arguments, config)
    _eager.check(op, call)  # a saved tensor's storage may be gone, which torch would not notice
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        reference._without_autocast(call["residual"]),
    ):
        # A fresh view of each, or an input that derives from another would count twice.
        inputs = {
            name: call[name].view_as(call[name]) if create_graph else _leaf(call[name])
            for name in compress(OPS[op].arguments, flags)
        }
        # As in the kernels, the terms of a gradient are added in fp32 and rounded once.
        wide = {name: reference._widen(tensor) for name, tensor in inputs.items()}
        results = _eager.run_reference(op, call | wide).values()
        live = [
            (result, grad)
            for result, grad in zip(results, grads, strict=True)
            if grad is not None and result.requires_grad
        ]
        outputs, given = zip(*live, strict=True)
        return list(
            torch.autograd.grad(outputs, [*inputs.values()], given, create_graph=create_graph)
        )


def _leaf(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_()


def _run_eager(
    op: str,
    arguments: tuple[Any, ...],
    config: Config,
    stats: Tensor | None,
    grads: Grads,
    flags: Flags,
) -> list[Tensor]:
    if not _eager.runs_kernels(arguments[RESIDUAL_INDEX[op]]):
        # Copies, as a kernel makes: autograd may return a view of a given gradient.
        found = _differentiate_reference(op, arguments, config, grads, flags)
        return [grad.clone(memory_format=torch.contiguous_format) for grad in found]
    if stats is None and op in _PROJECTING:  # the caller used the op, as exported programs do
        stats = _eager.run_eager(op, arguments, config, saves_stats=True)[-1]
    return _eager.NATIVE[op].backward(arguments, pack(config), stats, grads, flags)


def _run(op: str, grads: Grads, flags: Flags, stats: Any, *values: Any) -> list[Tensor]:
    call = parse(op, values)
    return _run_eager(op, _arguments(op, call), call["config"], stats, grads, flags)


def _fake(op: str, grads: Any, flags: list[bool], stats: Any, *values: Any) -> list[Tensor]:
    call = parse(op, values)
    wanted = [call[name] for name, flag in zip(OPS[op].arguments, flags, strict=True) if flag]
    return [tensor.new_empty(tensor.shape) for tensor in wanted]


def _define(op: str) -> Any:
    """Takes a gradient or None for each result, and a flag for each argument that wants one."""
    parameters = ", ".join(PARAMETERS[op].values())
    schema = f"(Tensor?[] grads, bool[] flags, Tensor? stats, {parameters}) -> Tensor[]"
    return define_op(f"_mhc_{op}_backward", schema, partial(_run, op), partial(_fake, op))


BACKWARD_OPS = {op: _define(op) for op in OPS}
