"""Runs each family of kernels on a device, and compares it with values worked out elsewhere."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import slotmap
from slotmap import _C, mhc, reference

_MIX_TOLERANCE = 2e-5
# In relative L2 norm: of an activation's rows, and of a gradient.
_TOLERANCES = {
    torch.bfloat16: (8e-3, 1.5e-2),
    torch.float16: (1e-3, 2e-3),
    torch.float32: (5e-5, 1e-4),
}


class Outcome(NamedTuple):
    name: str
    is_right: bool


class _Case(NamedTuple):
    tokens: int
    hidden: int
    streams: int = 4
    dtype: torch.dtype = torch.bfloat16

    def __str__(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        return f"{self.tokens} x {self.streams} x {self.hidden} {dtype}"

    def arguments(self, device: torch.device) -> list[Tensor]:
        """Of `post_pre`, and then a gain."""
        tokens, hidden, n, dtype = self
        normal = partial(torch.randn, generator=torch.Generator().manual_seed(0))
        streams = normal(tokens, hidden).to(dtype), normal(tokens, n, hidden).to(dtype)
        mixes = normal(tokens, n).sigmoid(), normal(tokens, n, n).softmax(-1)
        rows = n * (n + 2)
        weights = normal(rows, n * hidden) / (n * hidden) ** 0.5, torch.ones(3), normal(rows)
        return [t.to(device) for t in (*streams, *mixes, *weights, 1 + normal(hidden) / 10)]


# A decode step and a prefill, at a width whose slices are full and at one whose are not; then the
# other dtypes, and a shape that only the general kernels take.
_CASES = (
    _Case(8, 5120),
    _Case(260, 1024),
    _Case(50, 2816),
    _Case(260, 1280),
    _Case(33, 1280, dtype=torch.float16),
    _Case(33, 333, 6, torch.float32),
)


def check_kernels(device: torch.device) -> Iterator[Outcome]:
    """Each mHC check is named for the plan of csrc/mhc/plan.cpp that it took."""
    yield Outcome("slot mapping", _slots_are_right(device))
    for case in _CASES:
        arguments = case.arguments(device)
        got = _boundary(mhc, *arguments)
        plan = _C.mhc_last_plan() if device.type == "cuda" else "reference"
        yield Outcome(f"mHC, {case}, {plan}", _boundary_is_right(got, *arguments))
        yield Outcome(f"mHC, {case}, backward", _gradients_are_right(arguments))
    if device.type == "cuda":
        case = _CASES[0]
        for pre_mix, static_inputs in (("own", False), ("first", False), ("first", True)):
            options = {"pre_mix": pre_mix, "config": mhc.Config(static_inputs=static_inputs)}
            is_right = _side_stream_changes_nothing(case.arguments(device), **options)
            yield Outcome(f"mHC, {case}, {_C.mhc_last_plan()}", is_right)


def _slots_are_right(device: torch.device) -> bool:
    rows, positions = ([7, 2, 9], [5]), ([14, 15, 16, 47], [3])
    table = slotmap.BlockTable(16, 2, 4, 8, device=device)
    for index, row in enumerate(rows):
        table.add_row(row, index)
    table.commit_block_table()
    starts = torch.tensor([0, 4, 5], device=device)
    table.compute_slot_mapping(2, starts, torch.tensor(positions[0] + positions[1], device=device))
    slots = [
        row[p // 16] * 16 + p % 16 for row, ps in zip(rows, positions, strict=True) for p in ps
    ]
    return table.get_slot_mapping(8).tolist() == slots + [slotmap.PAD_SLOT_ID] * 3


def _boundary(module: Any, *arguments: Tensor, **options: Any) -> Any:
    return module.post_pre(*arguments[:-1], norm_weight=arguments[-1], **options)


def _is_near(got: Tensor, exact: Tensor, tolerance: float) -> bool:
    return bool(((got.cpu() - exact).norm(dim=-1) <= tolerance * exact.norm(dim=-1)).all())


def _boundary_is_right(got: mhc.PostPre, *arguments: Tensor) -> bool:
    *post, fn, scale, base, gain = (tensor.cpu().double() for tensor in arguments)
    exact = reference.pre(got.residual.cpu().double(), fn, scale, base, norm_weight=gain)
    x, residual, post_mix, comb_mix, *_, weight = arguments
    unfused = mhc.post_collapse(x, residual, post_mix, comb_mix, got.pre_mix, norm_weight=weight)
    tolerance, _ = _TOLERANCES[got.residual.dtype]
    return (
        torch.equal(got.residual, unfused.residual)
        and torch.equal(got.layer_input, unfused.layer_input)
        and _is_near(got.residual, reference.post(*post), tolerance)
        and _is_near(got.layer_input, exact.layer_input, tolerance)
        and all(
            getattr(got, name).cpu().sub(getattr(exact, name)).abs().max() <= _MIX_TOLERANCE
            for name in mhc.Coefficients._fields
        )
    )


def _gradients_are_right(arguments: list[Tensor]) -> bool:
    def gradients(module: Any, convert: Callable[[Tensor], Tensor]) -> tuple[Tensor, ...]:
        inputs = [convert(tensor).detach().requires_grad_() for tensor in arguments]
        results = _boundary(module, *inputs)[:5]
        normal = partial(torch.randn, generator=torch.Generator().manual_seed(1))
        grads = [normal(result.shape).bfloat16().to(result) for result in results]
        return torch.autograd.grad(results, inputs, grads)

    _, tolerance = _TOLERANCES[arguments[0].dtype]
    got, exact = gradients(mhc, lambda t: t), gradients(reference, lambda t: t.cpu().double())
    *sizes, scale, base, gain = (grad.norm() for grad in exact)
    least = 3 * exact[4].norm(dim=0).mean()  # the sums of scale and base may cancel, but not fn's
    sizes += scale.clamp(min=least), base.clamp(min=least), gain
    errors = ((a.cpu() - b).norm() for a, b in zip(got, exact, strict=True))
    return all(error <= tolerance * size for error, size in zip(errors, sizes, strict=True))


def _side_stream_changes_nothing(arguments: list[Tensor], **options: Any) -> bool:
    device = arguments[0].device
    expected, side = _boundary(mhc, *arguments, **options), torch.cuda.Stream(device)
    got = _boundary(mhc, *arguments, **options, side_stream=side)
    torch.cuda.current_stream(device).wait_stream(side)
    return all(map(torch.equal, got[:5], expected[:5]))
