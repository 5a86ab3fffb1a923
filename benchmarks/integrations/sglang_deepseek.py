"""Serves random DeepSeek-V4 and V4.1 models on SGLang's real server, with and without the plugin.

    python -m benchmarks.integrations.sglang_deepseek [--out FILE] [--traces FOLDER] [--cold]

Requests go over HTTP. A step is timed inside the scheduler, since with six layers the host would
set the pace.
"""

import contextlib
import multiprocessing
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from multiprocessing.connection import Connection
from typing import Any
from unittest import mock

import torch

from benchmarks.integrations import deepseek_pairs
from benchmarks.integrations.measured_engine import CONTEXT, MeasuredEngine, OnGraph, PassTimer
from benchmarks.models.deepseek import BATCHES, MODELS, PREFILL
from benchmarks.models.deepseek_sglang import SETTINGS, Server

# Or V4.1's last layers would skip most of a prefill.
_OPTIONS = ("--no-enable-decoder-swa-bounded-replay",)
_NEW_TOKENS = 32
_STEPS_BEFORE_PAUSE = 3


class _Probe:
    """In the scheduler. It is sent a batch size to pause at, or None to time the next pass."""

    def __init__(self, client: Connection) -> None:
        from sglang.srt.managers.scheduler import Scheduler
        from sglang.srt.model_executor.runner_backend import full_cuda_graph_backend

        self._client, self._batch, self._steps = client, None, 0
        self._graph: Any = None
        backend = full_cuda_graph_backend.FullCudaGraphBackend
        replay, run_batch = backend.replay, Scheduler.run_batch

        def record(backend: Any, shape: Any, *args: Any, **kwargs: Any) -> Any:
            self._graph = backend._graphs[shape]
            return replay(backend, shape, *args, **kwargs)

        def run(scheduler: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
            return self._run(scheduler, batch, lambda: run_batch(scheduler, batch, *args, **kwargs))

        backend.replay, Scheduler.run_batch = record, run

    def _run(self, scheduler: Any, batch: Any, run: Callable[[], Any]) -> Any:
        if self._client.poll():
            self._batch, self._steps = self._client.recv(), 0
            if self._batch is None:
                return self._time_pass(scheduler.tp_worker.model_runner.model, run)
        self._graph = None
        result = run()
        if self._graph is not None and batch.batch_size() == self._batch:
            self._steps += 1
            if self._steps == _STEPS_BEFORE_PAUSE:
                self._pause()
        return result

    def _time_pass(self, model: torch.nn.Module, run: Callable[[], Any]) -> Any:
        timer, forward = PassTimer(), model.forward

        def timed(*args: Any, **kwargs: Any) -> Any:
            timer.start()
            result = forward(*args, **kwargs)
            timer.stop()
            return result

        with mock.patch.object(model, "forward", timed):
            result = run()
        self._client.send(timer.us())
        return result

    def _pause(self) -> None:
        torch.cuda.synchronize()
        self._client.send("paused")
        while (function := self._client.recv()) is not None:
            self._client.send(function(self._graph))


class Engine(MeasuredEngine):
    def __init__(self, model: str) -> None:
        started = time.perf_counter()
        self._probe, theirs = multiprocessing.Pipe()
        self._server = Server(MODELS[model], _OPTIONS, partial(_Probe, theirs))
        self._server.generate(1, PREFILL, 1)
        super().__init__(start_s=time.perf_counter() - started)

    def decode_graphs(self) -> Iterator[tuple[str, OnGraph]]:
        for batch in reversed(BATCHES):
            with self._paused_at(batch):
                yield str(batch), self._on_graph

    @contextlib.contextmanager
    def _paused_at(self, batch: int) -> Iterator[None]:
        self._probe.send(batch)
        with ThreadPoolExecutor() as pool:
            request = pool.submit(self._server.generate, batch, CONTEXT, _NEW_TOKENS)
            while not self._probe.poll(0.05):
                if request.done():
                    request.result()
                    raise RuntimeError(f"SGLang replayed no graph for a batch of {batch}")
            self._probe.recv()
            try:
                yield
            finally:
                self._probe.send(None)
            request.result()

    def _on_graph(self, function: Callable[[Any], Any]) -> Any:
        self._probe.send(function)
        return self._probe.recv()

    def prefill_us(self) -> float:
        self._probe.send(None)
        self._server.generate(1, PREFILL, 1)
        return self._probe.recv()

    def serve(self) -> None:
        for batch in BATCHES:
            self._server.generate(batch, PREFILL // batch, 3)
        time.sleep(1)  # the scheduler logs its tally once it is idle


def _claims(result: deepseek_pairs.Result, compared: str) -> dict[str, bool]:
    return {"mHC was verified": "post_pre" in compared or "_post_fusion" in compared}


SGLANG = deepseek_pairs.Peer("SGLang", Engine, SETTINGS, _claims)

if __name__ == "__main__":
    deepseek_pairs.main(SGLANG, __doc__)
