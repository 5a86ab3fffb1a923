"""Which kernels an engine runs, from torch's profiler."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

Kernel = dict[str, Any]  # an event of a Chrome trace: `name`, and `ts` and `dur` in microseconds


def record(run: Callable[[], object], path: Path) -> list[Kernel]:
    """Saves a Chrome trace of `run`, and returns its kernels."""
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        run()
        torch.cuda.synchronize()
    profiler.export_chrome_trace(str(path))
    return [e for e in json.loads(path.read_text())["traceEvents"] if e.get("cat") == "kernel"]
