"""The clocks that every benchmark uses, and the floors and a description of the machine."""

import functools
import importlib.metadata
import itertools
import random
import statistics
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

import torch
from torch.utils.benchmark import Timer

from slotmap._chain import replay_us

# Takes the call's number, by which it can rotate over its inputs.
Call = Callable[[int], object]
_Figure = TypeVar("_Figure")


def graph_us(call: Call, calls: int = 32, repeats: int = 9) -> float:
    """Median GPU microseconds per `call(i)`, when `calls` of them replay as one CUDA graph."""
    graph = _capture(call, calls)
    return statistics.median(replay_us(graph) for _ in range(repeats)) / calls


def _capture(call: Call, calls: int) -> torch.cuda.CUDAGraph:
    call(0)
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    # Not torch.cuda.graph, which empties the allocator's cache and takes longer than the timing.
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        for i in range(calls):
            call(i)
        graph.capture_end()
    return graph


@functools.cache
def _tiny_kernels(calls: int) -> tuple[torch.cuda.CUDAGraph, torch.Tensor]:
    one = torch.zeros(1, device="cuda")
    return _capture(lambda _: one.add_(1), calls), one


def tiny_kernel_us(calls: int = 100) -> float:
    """In a graph. An H100 moves between about 1.0 and 1.2, and stays at each for seconds."""
    graph, _ = _tiny_kernels(calls)
    return statistics.median(replay_us(graph) for _ in range(3)) / calls


def eager_us(call: Call, calls: int = 200, repeats: int = 7) -> float:
    """Median wall microseconds per `call(i)`, in runs of `calls` that end when the GPU has."""

    def clock() -> float:
        torch.cuda.synchronize()
        return time.perf_counter()

    timer = Timer(
        "call(next(numbers))", timer=clock, globals={"call": call, "numbers": itertools.count()}
    )
    return statistics.median(timer.timeit(calls).mean for _ in range(repeats)) * 1e6


def wait_for_gpu() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def in_turn(measures: Mapping[str, Callable[[], _Figure]], rounds: int) -> dict[str, list[_Figure]]:
    """Takes each measure once a round, in a new order each time: a GPU's clock follows its load."""
    figures: dict[str, list[_Figure]] = {name: [] for name in measures}
    shuffler = random.Random(0)
    for _ in range(rounds):
        for name in shuffler.sample(list(measures), len(measures)):
            figures[name].append(measures[name]())
    return figures


def floors() -> dict[str, float]:
    """What no kernel beats here: the bandwidth of a plain stream, and the time of a tiny kernel."""
    large = torch.zeros(2, 2**28, device="cuda")
    # A kernel, since a graph gives copy_ to the slower copy engine.
    stream_us = graph_us(lambda _: torch.neg(large[0], out=large[1]), calls=4)
    return {
        "bytes_per_us": round(large.nbytes / stream_us),
        "tiny_kernel_us": round(tiny_kernel_us(), 2),
    }


def machine() -> dict[str, str]:
    """The GPU, and the versions of those packages that are installed."""
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "none"
    described = {"gpu": gpu, "torch": str(torch.__version__)}
    for package in ("vllm", "liger-kernel", "transformers"):
        if found := next(iter(importlib.metadata.distributions(name=package)), None):
            described[package] = found.version
    return described
