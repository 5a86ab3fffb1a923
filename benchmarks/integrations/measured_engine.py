"""What is measured on a random DeepSeek model, in whichever engine serves it."""

import itertools
import statistics
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.cuda import CUDAGraph

from benchmarks.integrations import step_trace
from benchmarks.timing import tiny_kernel_us

CONTEXT = 2048  # enough to fill the indexer's top 512
REPLAYS = 20

# Calls a function on a graph, in the process that holds it.
OnGraph = Callable[[Callable[[CUDAGraph], Any]], Any]


class MeasuredEngine(ABC):
    def __init__(self, start_s: float) -> None:
        self._start_s = start_s  # to the first token
        self._graphs = self.decode_graphs()
        self._on_graph_of_batch: Any = None

    @abstractmethod
    def decode_graphs(self) -> Iterator[tuple[str, OnGraph]]:
        """Each batch size with its graph, whose inputs are those of a real step."""

    @abstractmethod
    def prefill_us(self) -> float:
        """The model's forward pass on one full prompt."""

    @abstractmethod
    def serve(self) -> None:
        """A full prefill and two decode steps at each batch size, for an engine that verifies."""

    def observe(self) -> dict[str, Any]:
        """Also runs every shape once, so that nothing compiles while another engine is timed."""
        for _, on_graph in self.decode_graphs():
            on_graph(_step_us)
        return {"start_s": round(self._start_s, 1)}

    def next_batch(self) -> str | None:
        """Goes on to the next size of decode batch, and returns it, or None after the last."""
        batch, self._on_graph_of_batch = next(self._graphs, (None, None))
        return batch

    def step_us(self) -> tuple[float, float, float]:
        """A step of that batch, between two readings of how fast the GPU is launching kernels."""
        return self._on_graph_of_batch(_step_us)

    def profile(self, stem: Path) -> dict[str, Any]:
        steps = {
            batch: on_graph(partial(step_trace.trace, path=Path(f"{stem}-{batch}.json")))
            for batch, on_graph in self.decode_graphs()
        }
        return {
            "parts_us": {batch: step_trace.split_time(step) for batch, step in steps.items()},
            "kernels": {batch: step_trace.by_name(step) for batch, step in steps.items()},
        }


class PassTimer:
    """The GPU's time for what the host queues between `start` and `stop`."""

    def __init__(self) -> None:
        self._start, self._end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

    def start(self, *_: object) -> None:
        torch.cuda._sleep(10**8)  # the host queues the whole pass meanwhile
        self._start.record()

    def stop(self, *_: object) -> None:
        self._end.record()

    def us(self) -> float:
        self._end.synchronize()
        return self._start.elapsed_time(self._end) * 1e3


def _step_us(graph: CUDAGraph) -> tuple[float, float, float]:
    return tiny_kernel_us(), _replay_us(graph), tiny_kernel_us()


def _replay_us(graph: CUDAGraph) -> float:
    events = [torch.cuda.Event(enable_timing=True) for _ in range(REPLAYS + 1)]
    for _ in range(REPLAYS // 2):  # raises the clocks, and puts the host ahead of the GPU
        graph.replay()
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return statistics.median(a.elapsed_time(b) * 1e3 for a, b in itertools.pairwise(events))
