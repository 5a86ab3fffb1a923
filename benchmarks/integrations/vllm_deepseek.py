"""Serves random DeepSeek-V4 and V4.1 models on vLLM's real engine, with and without the plugin.

python -m benchmarks.integrations.vllm_deepseek [--out FILE] [--traces FOLDER] [--cold]
"""

import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from benchmarks.integrations import deepseek_pairs
from benchmarks.integrations.measured_engine import CONTEXT, MeasuredEngine, OnGraph, PassTimer
from benchmarks.models.deepseek import BATCHES, MODELS, PREFILL, prompt
from benchmarks.models.deepseek_vllm import SETTINGS, greedy, start_vllm


class Engine(MeasuredEngine):
    def __init__(self, model: str) -> None:
        started = time.perf_counter()
        self.llm = start_vllm(MODELS[model])
        [self.runner] = self.llm.collective_rpc(lambda worker: worker.model_runner)
        self._prefill()
        super().__init__(start_s=time.perf_counter() - started)

    def _prefill(self) -> None:
        self.llm.generate([prompt(0, PREFILL)], greedy(max_tokens=1), use_tqdm=False)

    def decode_graphs(self) -> Iterator[tuple[str, OnGraph]]:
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
            yield str(batch), partial(_call_on, manager.graphs[replayed[-1]])
        del manager.run_fullgraph
        engine.abort_request(running)

    def prefill_us(self) -> float:
        timer, model = PassTimer(), self.runner.model
        with model.register_forward_pre_hook(timer.start), model.register_forward_hook(timer.stop):
            self._prefill()
        return timer.us()

    def serve(self) -> None:
        for batch in BATCHES:
            prompts = [prompt(i, PREFILL // batch) for i in range(batch)]
            self.llm.generate(prompts, greedy(max_tokens=3), use_tqdm=False)
        self.llm.llm_engine.step()  # it finds the requests ended, and logs its tally

    def observe(self) -> dict[str, Any]:
        package = type(self.runner.block_tables).__module__.partition(".")[0]
        return super().observe() | {"tables_from": package}


def _call_on(graph: Any, function: Callable[[Any], Any]) -> Any:
    return function(graph)


def _claims(result: deepseek_pairs.Result, compared: str) -> dict[str, bool]:
    tables = [result[side]["tables_from"] for side in deepseek_pairs.SIDES]
    return {
        "slots and mHC were verified": "slot_mappings" in compared and "post_pre" in compared,
        "each class of block tables is live": tables == ["vllm", "slotmap"],
    }


VLLM = deepseek_pairs.Peer("vLLM", Engine, SETTINGS, _claims)

if __name__ == "__main__":
    deepseek_pairs.main(VLLM, __doc__)
