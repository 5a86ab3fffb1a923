"""Where the time of one replayed CUDA graph goes."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch

from benchmarks.models.kernels_run import Kernel, record

_MHC = re.compile("mhc|hc_(prenorm|head|collapse|expand|mix|split_sinkhorn|combine)")


def trace(graph: torch.cuda.CUDAGraph, path: Path) -> list[Kernel]:
    """Saves a Chrome trace of a few replays, and returns the kernels of the last."""

    def replay() -> None:
        torch.cuda._sleep(10**8)  # the host queues every replay meanwhile
        for _ in range(5):
            graph.replay()

    kernels = record(replay, path)
    last = max(kernel["args"]["correlation"] for kernel in kernels)
    return [kernel for kernel in kernels if kernel["args"]["correlation"] == last]


def _busy_us(kernels: Iterable[Kernel]) -> float:
    """For how long at least one of them runs."""
    total, clock = 0.0, float("-inf")
    for start, end in sorted((kernel["ts"], kernel["ts"] + kernel["dur"]) for kernel in kernels):
        total += max(0.0, end - max(start, clock))
        clock = max(clock, end)
    return total


def split_time(step: Sequence[Kernel]) -> dict[str, float]:
    """The step in three parts: while only mHC kernels run, while any other does, and the gaps.

    Mixes on a side stream count for nothing, unless they make the other kernels take longer.
    """
    span = max(k["ts"] + k["dur"] for k in step) - min(k["ts"] for k in step)
    busy, others = _busy_us(step), _busy_us(k for k in step if not _MHC.search(k["name"]))
    parts = {"mhc_alone": busy - others, "others": others, "idle": span - busy}
    return {name: round(us, 2) for name, us in parts.items()}


def by_name(step: Sequence[Kernel]) -> list[dict[str, Any]]:
    """The longest first. A kernel that starts early counts its wait for the one before."""
    times = defaultdict(list)
    for kernel in step:
        times[kernel["name"][:200]].append(kernel["dur"])
    rows = [{"name": name, "calls": len(t), "us": round(sum(t), 2)} for name, t in times.items()]
    return sorted(rows, key=lambda row: -row["us"])
