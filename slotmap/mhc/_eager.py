"""Runs an mHC call on real tensors, below autograd and torch's dispatcher."""

from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from slotmap import _C, reference
from slotmap.mhc._config import DEFAULT_CONFIG, Config, pack
from slotmap.mhc._ops import OPS, Call
from slotmap.mhc._results import Fp8Out


def bind(extension: Any) -> dict[str, _C.MhcOp]:
    """The extension's ops; and for its backward pass alone, a `pre` that hands the residual on."""
    native = {name: extension.MhcOp(name, op.arguments, op.results) for name, op in OPS.items()}
    arguments, results = OPS["pre"].arguments, ("new_residual", *OPS["pre"].results)
    return native | {"pre_with_residual": extension.MhcOp("pre", arguments, results)}


NATIVE = bind(_C)


def runs_kernels(residual: Tensor) -> bool:
    return residual.is_cuda


def run_eager(
    op: str,
    arguments: tuple[Any, ...],
    config: Config,
    out: Tensor | None = None,
    side_stream: Any = None,
    saves_stats: bool = False,
    fp8_out: Fp8Out | None = None,
) -> tuple[Any, ...]:
    """Checks a call, and runs it on the kernels, or on the reference if it is on the CPU.

    Takes the op's arguments and returns its results, in the table's order; then any statistics.
    """
    results = NATIVE[op].forward(arguments, pack(config), out, side_stream, saves_stats, fp8_out)
    return results or _run_on_cpu(op, arguments, config, out, saves_stats, fp8_out)


def quantize(op: str, layer_input: Tensor, fp8_out: Fp8Out) -> None:
    """Checks and fills the `fp8_out` of a call that ran without it."""
    if not NATIVE[op].quantize(layer_input, fp8_out):
        reference._quantize(layer_input, fp8_out)


def run_posts(calls: list[tuple[tuple[Any, ...], Tensor]]) -> None:
    """Calls of `post` in a row, which may share a launch, each with a fresh tensor to write."""
    if runs_kernels(calls[0][1]):
        return NATIVE["post"].replay(calls, pack(DEFAULT_CONFIG))
    for arguments, out in calls:
        run_eager("post", arguments, DEFAULT_CONFIG, out)


def check(op: str, call: Call) -> None:
    """Refuses what a call would, and runs nothing. Subclasses, fake ones too, are left alone."""
    arguments = tuple(call[name] for name in OPS[op].arguments)
    if _C.are_plain(arguments):
        NATIVE[op].check(tuple(map(_with_memory, arguments)), pack(call["config"]))


def _with_memory(value: Any) -> Any:
    """One element on the CPU stands in for a meta tensor."""
    if isinstance(value, Tensor) and value.is_meta:
        return torch.empty((), dtype=value.dtype, device="cpu").expand(value.shape)
    return value


def run_reference(op: str, call: Call) -> dict[str, Any]:
    """The op's results by name, from `slotmap.reference`."""
    names = OPS[op].arguments + ("config",) * OPS[op].takes_config
    results = getattr(reference, op)(**{name: call[name] for name in names})
    results = [results] if isinstance(results, Tensor) else results
    return dict(zip_longest(OPS[op].results, results))  # optional ones may be left off the end


@torch.no_grad()
def _run_on_cpu(
    op: str,
    arguments: tuple[Any, ...],
    config: Config,
    out: Tensor | None,
    saves_stats: bool,
    fp8_out: Fp8Out | None,
) -> tuple[Any, ...]:
    # Copies, since torch orders its sums by strides and alignment, and the bits must not vary.
    call: Call = {
        name: v.clone(memory_format=torch.contiguous_format) if isinstance(v, Tensor) else v
        for name, v in zip(OPS[op].arguments, arguments, strict=True)
    }
    results = run_reference(op, call | {"config": config})
    results = {name: r if r is None else r.contiguous() for name, r in results.items()}
    if saves_stats:  # as a program that was exported on a GPU does
        flat = (call | results)["new_residual" if "x" in call else "residual"].flatten(-2)
        if call.get("projection_input") is not None:
            flat = call["projection_input"]
        with torch.autocast("cpu", enabled=False):
            stats = flat.float().square().sum(-1, keepdim=True), flat.float() @ call["fn"].float().T
        results["stats"] = torch.cat(stats, -1)
    if fp8_out is not None:
        reference._quantize(results["layer_input"], fp8_out)
    if out is not None:
        results["new_residual"] = out.copy_(results["new_residual"])
    return tuple(results.values())
