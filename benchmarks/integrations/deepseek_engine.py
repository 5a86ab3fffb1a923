"""What is measured on a random DeepSeek model in vLLM's engine, in this process."""

import itertools
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from benchmarks.integrations import step_trace
from benchmarks.models.deepseek import MODELS
from benchmarks.models.deepseek_vllm import BATCHES, PREFILL, greedy, prompt, start_vllm
from benchmarks.timing import tiny_kernel_us

CONTEXT = 2048  # enough to fill the indexer's top 512
REPLAYS = 20


class Engine:
    def __init__(self, model: str) -> None:
        started = time.perf_counter()
        self.llm = start_vllm(MODELS[model])
        [self.runner] = self.llm.collective_rpc(lambda worker: worker.model_runner)
        self._prefill()
        self.start_s = time.perf_counter() - started
        self._graphs = self._decode_graphs()
        self._graph: Any = None

    def _prefill(self) -> None:
        self.llm.generate([prompt(0, PREFILL)], greedy(max_tokens=1), use_tqdm=False)

    def _decode_graphs(self) -> Iterator[tuple[str, torch.cuda.CUDAGraph]]:
        """Each batch size with its graph, whose inputs are those of a real step."""
        engine, manager = self.llm.llm_engine, self.runner.cudagraph_manager
        running = [str(i) for i in range(max(BATCHES))]
        for i, request in enumerate(running):
            # Two prompts and the decodes before them make a full step: one shape to compile for.
            sampling = greedy(max_tokens=512, allowed_token_ids=[i])
            engine.add_request(request, prompt(i, CONTEXT - i // 2), sampling)
        replayed, replay = [], manager.run_fullgraph

        def record(shape: Any) -> Any:
            replayed.append(shape)
            return replay(shape)

        manager.run_fullgraph = record
        for batch in reversed(BATCHES):
            engine.abort_request(running[batch:])
            replayed.clear()
            while len(replayed) < 3:
                assert engine.get_num_unfinished_requests() == batch
                engine.step()
            assert replayed[-1].num_tokens == batch, f"{replayed[-1]} ran for batch {batch}"
            yield str(batch), manager.graphs[replayed[-1]]
        del manager.run_fullgraph
        engine.abort_request(running)

    def prefill_us(self) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

        def before(*_: Any) -> None:
            torch.cuda._sleep(10**8)  # the host queues the whole pass meanwhile
            start.record()

        with (
            self.runner.model.register_forward_pre_hook(before),
            self.runner.model.register_forward_hook(lambda *_: end.record()),
        ):
            self._prefill()
        end.synchronize()
        return start.elapsed_time(end) * 1e3

    def serve(self) -> None:
        """A full prefill and two decode steps at each batch size, for an engine that verifies."""
        for batch in BATCHES:
            prompts = [prompt(i, PREFILL // batch) for i in range(batch)]
            self.llm.generate(prompts, greedy(max_tokens=3), use_tqdm=False)
        self.llm.llm_engine.step()  # it finds the requests ended, and logs its tally

    def observe(self) -> dict[str, Any]:
        """Also runs every shape once, so that nothing compiles while another engine is timed."""
        observed = {
            "start_s": round(self.start_s, 1),
            "tables_from": type(self.runner.block_tables).__module__.partition(".")[0],
        }
        list(self._decode_graphs())
        tiny_kernel_us()
        torch.cuda.synchronize()
        return observed

    def next_batch(self) -> str | None:
        """Goes on to the next size of decode batch, and returns it, or None after the last."""
        batch, self._graph = next(self._graphs, (None, None))
        return batch

    def step_us(self) -> tuple[float, float, float]:
        """A step of that batch, between two readings of how fast the GPU is launching kernels."""
        return tiny_kernel_us(), _replay_us(self._graph), tiny_kernel_us()

    def profile(self, stem: Path) -> dict[str, Any]:
        steps = {
            batch: step_trace.trace(graph, Path(f"{stem}-{batch}.json"))
            for batch, graph in self._decode_graphs()
        }
        return {
            "parts_us": {batch: step_trace.split_time(step) for batch, step in steps.items()},
            "kernels": {batch: step_trace.by_name(step) for batch, step in steps.items()},
        }


def _replay_us(graph: torch.cuda.CUDAGraph) -> float:
    events = [torch.cuda.Event(enable_timing=True) for _ in range(REPLAYS + 1)]
    for _ in range(REPLAYS // 2):  # raises the clocks, and puts the host ahead of the GPU
        graph.replay()
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return statistics.median(a.elapsed_time(b) * 1e3 for a, b in itertools.pairwise(events))
