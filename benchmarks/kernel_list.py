"""The kernels that one form of a step launches beyond another's."""

import re
import statistics
from collections.abc import Callable, Iterable
from typing import Any

import torch

LISTED_KERNELS = 16

Row = dict[str, Any]
Kernels = dict[str, list[float]]  # by name, each launch's microseconds

_NOISE = re.compile(r"void |\(anonymous namespace\)::|at::native::|slotmap::|mhc::|__nv_")


def record_kernels(run: Callable[[], object]) -> Kernels:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        run()
        torch.cuda.synchronize()
    return charge_kernels(
        (event.time_range.start, event.time_range.end, event.name)
        for event in profile.events() or ()
        if event.device_type == torch.autograd.DeviceType.CUDA
    )


def charge_kernels(launches: Iterable[tuple[float, float, str]]) -> Kernels:
    """A kernel that starts early and waits, under PDL, is charged from the end of the last."""
    kernels: Kernels = {}
    last_end = 0.0
    for start, end, name in sorted(launches):
        short = _NOISE.sub("", name).split("(")[0][:110]
        kernels.setdefault(short, []).append(max(end - max(start, last_end), 0))
        last_end = max(last_end, end)
    return kernels


def compare_kernels(kernels: Kernels, baseline: Kernels) -> list[Row]:
    """The launches that a form has more of than its baseline, or fewer; the dearest first."""
    rows: list[Row] = []
    for name in kernels | baseline:
        if more := len(kernels.get(name, ())) - len(baseline.get(name, ())):
            each = statistics.mean((kernels if more > 0 else baseline)[name])
            rows.append({"name": name, "launches": more, "us": round(each, 1)})
    return sorted(rows, key=lambda row: -abs(row["launches"] * row["us"]))


def list_kernels(name: str, baseline: str, rows: list[Row]) -> str:
    total = sum(row["launches"] * row["us"] for row in rows) / 1e3
    lines = [f"\nKernels of {name}, less {baseline}'s: {total:+.2f} ms"]
    for row in rows[:LISTED_KERNELS]:
        launches, us = row["launches"], row["us"]
        lines.append(f"{launches * us / 1e3:+9.2f} ms {launches:+4} x {us:6.0f} us  {row['name']}")
    return "\n".join(lines)
