"""Serves a small random Llama on vLLM's real engine, with and without the plugin.

    python -m benchmarks.integrations.vllm_engine [--out FILE]

Every scenario runs under full CUDA graphs, and must give the same tokens both ways before a step
is timed. Each engine has a process: they start side by side, and are timed one at a time.
"""

import argparse
import json
import random
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.models.engine_process import EngineFailed, EngineProcess
from benchmarks.models.llama import VOCABULARY, save_llama
from benchmarks.timing import machine

NEW_TOKENS = 96
ROUNDS = 7


@dataclass(frozen=True)
class Scenario:
    evidence: tuple[str, ...]  # counts that must be positive, or the feature was never used
    engine: dict[str, Any] = field(default_factory=dict)
    model: dict[str, Any] = field(default_factory=dict)


SCENARIOS = {
    "decode": Scenario(()),
    "chunked prefill, prefix caching": Scenario(
        ("chunked_prompts", "cached_tokens"),
        engine={"max_num_batched_tokens": 64, "enable_prefix_caching": True},
    ),
    "sliding window": Scenario(
        ("windowed_groups",),
        model={"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 32},
    ),
    "n-gram speculation": Scenario(
        ("accepted_drafts",),
        engine={
            "speculative_config": {
                "method": "ngram",
                "num_speculative_tokens": 3,
                "prompt_lookup_min": 1,
                "prompt_lookup_max": 3,
            },
            "disable_log_stats": False,
        },
    ),
}


class Engine:
    """vLLM in this process, with the plugin if SLOTMAP_VLLM says so."""

    def __init__(self, scenario: Scenario) -> None:
        import vllm
        from vllm.model_executor.models.transformers import TransformersForCausalLM

        # The class that vLLM would choose. Named here, it is not inspected in a further process.
        vllm.ModelRegistry.register_model("LlamaForCausalLM", TransformersForCausalLM)
        with tempfile.TemporaryDirectory() as folder:
            save_llama(Path(folder), **scenario.model)
            self.llm = vllm.LLM(
                folder,
                skip_tokenizer_init=True,
                max_num_seqs=16,
                max_model_len=2048,
                gpu_memory_utilization=0.05,
                kv_cache_memory_bytes=2**26,
                attention_backend="TRITON_ATTN",
                compilation_config={"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"},
                **{"enable_prefix_caching": False} | scenario.engine,
            )
        self.sampling = vllm.SamplingParams(
            temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True, detokenize=False
        )
        [self.runner] = self.llm.collective_rpc(lambda worker: worker.model_runner)
        self.calls: Counter[str] = Counter()
        self._count_calls(self.llm.llm_engine, "step")
        self._count_calls(self.runner.cudagraph_manager, "run_fullgraph")

    def _count_calls(self, owner: Any, name: str) -> None:
        method: Callable[..., Any] = getattr(owner, name)

        def counted(*args: Any, **kwargs: Any) -> Any:
            self.calls[name] += 1
            return method(*args, **kwargs)

        setattr(owner, name, counted)

    def _generate(self, num_prompts: int) -> list[Any]:
        """Prompts of unequal length, with a prefix in common."""
        draw = random.Random(0).choices
        prefix = draw(range(VOCABULARY), k=136)  # only whole blocks, of 64 tokens, are cached
        prompts = [prefix + draw(range(VOCABULARY), k=1 + 9 * i) for i in range(num_prompts)]
        requests = [{"prompt_token_ids": prompt} for prompt in prompts]
        return self.llm.generate(requests, self.sampling, use_tqdm=False)

    def observe(self) -> dict[str, Any]:
        from vllm.v1.worker.gpu import block_table

        outputs = self._generate(27)  # more than the engine has rows, so that rows are reused
        budget, groups = self.runner.max_num_tokens, self.runner.kv_cache_config.kv_cache_groups
        metrics = self.llm.get_metrics() if self.llm.llm_engine.log_stats else []
        kernels = block_table._gather_block_tables_kernel, block_table._compute_slot_mappings_kernel
        return {
            "tokens": [list(output.outputs[0].token_ids) for output in outputs],
            "tables_from": type(self.runner.block_tables).__module__.partition(".")[0],
            # A Triton function's cache has an entry for each variant that it compiled or loaded.
            "triton_variants": [sum(len(c[0]) for c in k.device_caches.values()) for k in kernels],
            "graph_replays": self.calls["run_fullgraph"],
            "chunked_prompts": sum(
                len(output.prompt_token_ids) - (output.num_cached_tokens or 0) > budget
                for output in outputs
            ),
            "cached_tokens": sum(output.num_cached_tokens or 0 for output in outputs),
            "windowed_groups": sum(group.sliding_window_reach > 0 for group in groups),
            "accepted_drafts": sum(
                m.value for m in metrics if m.name == "vllm:spec_decode_num_accepted_tokens"
            ),
        }

    def step_us(self) -> float:
        steps, start = self.calls["step"], time.perf_counter()
        self._generate(11)
        return (time.perf_counter() - start) * 1e6 / (self.calls["step"] - steps)


def find_faults(scenario: Scenario, stock: dict[str, Any], ours: dict[str, Any]) -> list[str]:
    claims = {
        "the tokens are the same": stock["tokens"] == ours["tokens"],
        "the continuations differ by prompt": len(set(map(tuple, ours["tokens"]))) > 20,
        "each class is live": (stock["tables_from"], ours["tables_from"]) == ("vllm", "slotmap"),
        "vLLM alone compiles both its kernels": all(stock["triton_variants"]),
        "with the plugin it compiles neither": not any(ours["triton_variants"]),
    } | {f"{name} > 0": ours[name] > 0 for name in ("graph_replays", *scenario.evidence)}
    return [claim for claim, holds in claims.items() if not holds]


def time_steps(engines: list[EngineProcess]) -> list[float]:
    """Medians over rounds in which the engines take turns."""
    rounds = [[engine.call("step_us") for engine in engines] for _ in range(ROUNDS)]
    return [statistics.median(samples) for samples in zip(*rounds, strict=True)]


def start(scenario: Scenario, plugin: bool) -> EngineProcess:
    engine = EngineProcess(partial(Engine, scenario), plugin)
    engine.ask("observe")
    return engine


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, help="save the results as JSON")
    out = parser.parse_args().out

    engines = {name: [start(s, False), start(s, True)] for name, s in SCENARIOS.items()}
    rows, faults = [], []
    for name, pair in engines.items():
        try:
            stock, ours = (engine.answer() for engine in pair)
        except EngineFailed as error:
            faults.append(f"{name}: {error}")
            continue
        if failed := find_faults(SCENARIOS[name], stock, ours):
            faults.append(f"{name}: it is false that {', or that '.join(failed)}")
            continue
        same = sum(map(len, ours.pop("tokens")))
        print(f"{name}: {same} tokens are the same; {ours}", file=sys.stderr)
        rows.append({"scenario": name, "same_tokens": same, "observed": ours})

    print("| Scenario | Same tokens | vLLM, µs a step | With slotmap |\n|---|---|---|---|")
    for row in rows:
        times = time_steps(engines[row["scenario"]])
        row["vllm_step_us"], row["slotmap_step_us"] = times
        print(f"| {row['scenario']} | {row['same_tokens']} | {times[0]:.0f} | {times[1]:.0f} |")
    if out:
        out.write_text(json.dumps({"machine": machine(), "rows": rows}, indent=1) + "\n")
    if faults:
        sys.exit("\n".join(faults))


if __name__ == "__main__":
    main()
