"""The gradients of the mHC ops: from the backward kernels, or by differentiating the reference.

A call saves its inputs and its statistics, and none of its results, which stay free to be changed.
"""

from collections.abc import Iterable, Sequence
from functools import partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from slotmap import reference
from slotmap._C import are_plain
from slotmap._library import define_op
from slotmap._torch import is_watching
from slotmap.mhc import _eager
from slotmap.mhc._config import Config, pack
from slotmap.mhc._ops import OPS, Call, made_results, sources
from slotmap.mhc._schema import PARAMETERS, parse, spell

Grads = list[Tensor | None]  # one for each of an op's results


class EagerCall(torch.autograd.Function):
    """A call that nothing traces, in a fraction of the host time that its torch op takes."""

    @staticmethod
    def forward(ctx: Any, op: str, config: Config, *arguments: Any) -> tuple[Any, ...]:
        call: Call = dict(zip(OPS[op].arguments, arguments, strict=True), config=config)
        saves_stats = "fn" in call and _eager.runs_kernels(call["residual"])
        results = _eager.run_eager(op, arguments, config, saves_stats=saves_stats)
        _keep(ctx, op, call, results[-1] if saves_stats else None)
        ctx.results = OPS[op].results
        return results[: len(OPS[op].results)]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return _gradients(ctx, ctx.results, grads, ("op", "config", *OPS[ctx.op].arguments))


def save(op: str, ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    call = parse(op, inputs)
    ctx.results = made_results(op, call)
    stats = output[-1] if ctx.results[-1] == "stats" else None
    if stats is not None:
        ctx.mark_non_differentiable(stats)
    _keep(ctx, op, call, stats)


def backward(ctx: Any, grads: list[Tensor | None]) -> tuple[Tensor | None, ...]:
    return _gradients(ctx, ctx.results, grads, PARAMETERS[ctx.op])


def _keep(ctx: Any, op: str, call: Call, stats: Tensor | None) -> None:
    # An unused result has no gradient. Zeros would reach inputs that it alone depends on, and
    # would turn to NaN where it is not finite.
    ctx.set_materialize_grads(False)
    ctx.op, ctx.call = op, call
    ctx.tensor_names = [name for name, value in call.items() if isinstance(value, Tensor)]
    ctx.save_for_backward(stats, *map(call.pop, ctx.tensor_names))


def _gradients(
    ctx: Any, results: Iterable[str], grads: Sequence[Tensor | None], inputs: Iterable[str]
) -> tuple[Tensor | None, ...]:
    """From those of the named results, to one or None for each of the named inputs."""
    op, (stats, *tensors) = ctx.op, ctx.saved_tensors
    call = ctx.call | dict(zip(ctx.tensor_names, tensors, strict=True))
    given = {name: grad for name, grad in zip(results, grads, strict=True) if grad is not None}
    handed = None if "x" in call else given.pop("new_residual", None)  # see _seam.py
    needs = dict(zip(inputs, ctx.needs_input_grad, strict=False))
    reached = sources(call, given)
    # `needs` lacks the trailing arguments that the dispatcher dropped.
    flags = [needs.get(name, False) and name in reached for name in OPS[op].arguments]
    wanted = list(compress(OPS[op].arguments, flags))
    in_order = list(map(given.get, OPS[op].results))

    if not wanted:
        found = []
    elif torch.is_grad_enabled():
        found = _differentiate_reference(op, call, in_order, flags, create_graph=True)
    elif is_watching() or not are_plain((*grads, *tensors)) or call["residual"].is_meta:
        found = BACKWARD_OPS[op](in_order, flags, stats, *spell(op, call))
    elif handed is not None and stats is not None:
        arguments = tuple(call[name] for name in OPS[op].arguments)
        native, in_order, handed = _eager.NATIVE["pre_with_residual"], [handed, *in_order], None
        found = native.backward(arguments, pack(call["config"]), stats, in_order, flags)
    else:
        found = _run_eager(op, call, stats, in_order, flags)
    made = dict(zip(wanted, found, strict=True))
    if handed is not None:
        made["residual"] = made["residual"] + handed if made else handed
    return tuple(map(made.get, needs))


def _differentiate_reference(
    op: str, call: Call, grads: Grads, flags: list[bool], create_graph: bool = False
) -> list[Tensor]:
    """Right to any order, on any device."""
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
    op: str, call: Call, stats: Tensor | None, grads: Grads, flags: list[bool]
) -> list[Tensor]:
    if not _eager.runs_kernels(call["residual"]):
        # Copies, as a kernel makes: autograd may return a view of a given gradient.
        found = _differentiate_reference(op, call, grads, flags)
        return [grad.clone(memory_format=torch.contiguous_format) for grad in found]
    arguments, config = tuple(call[name] for name in OPS[op].arguments), call["config"]
    if stats is None and "fn" in call:  # the caller used the op itself, as exported programs do
        stats = _eager.run_eager(op, arguments, config, saves_stats=True)[-1]
    return _eager.NATIVE[op].backward(arguments, pack(config), stats, grads, flags)


def _run(op: str, grads: Grads, flags: list[bool], stats: Any, *values: Any) -> list[Tensor]:
    return _run_eager(op, parse(op, values), stats, grads, flags)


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
