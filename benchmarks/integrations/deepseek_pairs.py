"""Times an engine on random DeepSeek models, with and without the plugin.

Random models do not give the same tokens both ways, so a third engine first serves each model under
SLOTMAP_VERIFY=1. The engines start side by side, and are timed in turn. Each compiles what it
needs, so a first run is slow.
"""

import argparse
import contextlib
import json
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks.integrations.measured_engine import MeasuredEngine
from benchmarks.models.deepseek import BATCHES, MODELS
from benchmarks.models.engine_process import EngineFailed, EngineProcess, read_tally
from benchmarks.timing import machine

SIDES = ("stock", "slotmap")
ROUNDS, MOST_ROUNDS, PREFILLS = 9, 90, 7
MOST_DRIFT = 1.06  # of a tiny kernel's time within a round
CACHES = (
    "TILELANG_CACHE_DIR",
    "DG_JIT_CACHE_DIR",
    "TRITON_CACHE_DIR",
    "CUTE_DSL_CACHE_DIR",
    "TORCHINDUCTOR_CACHE_DIR",
    "CUDA_CACHE_PATH",
    "VLLM_CACHE_ROOT",
    "SGLANG_CACHE_DIR",
    "SGLANG_JIT_CACHE_DIR",
)

Pair = dict[str, EngineProcess]  # by side
Result = dict[str, Any]


class Peer(NamedTuple):
    name: str
    start: Callable[[str], MeasuredEngine]  # given a model
    settings: Mapping[str, str]
    claims: Callable[[Result, str], dict[str, bool]]  # given the names that were verified too


def observe(pair: Pair, verifying: EngineProcess, log: Path, patience_s: float) -> Result:
    verifying.answer(patience_s)
    verifying.close()
    verified = read_tally(log.read_text(errors="replace"))
    return {"verified": verified} | {side: pair[side].answer(patience_s) for side in SIDES}


def time_step(pair: Pair) -> dict[str, float]:
    """Times both sides in turn, and returns the round with the median speed-up.

    A change in how fast the GPU launches kernels moves a step by more than the plugin does. So a
    round counts only if that held steady.
    """
    steady = []
    for _ in range(MOST_ROUNDS):
        before, steps, after = zip(*(pair[side].call("step_us") for side in SIDES), strict=True)
        tiny = before + after
        if max(tiny) <= MOST_DRIFT * min(tiny):
            steady.append(dict(zip(SIDES, steps, strict=True), tiny_kernel=statistics.fmean(tiny)))
        if len(steady) == ROUNDS:
            return sorted(steady, key=lambda us: us["stock"] / us["slotmap"])[ROUNDS // 2]
    raise EngineFailed(
        f"the GPU held steady in only {len(steady)} of {MOST_ROUNDS} rounds: in the last, a tiny "
        f"kernel took {', '.join(f'{us:.2f}' for us in tiny)} µs"
    )


def measure(pair: Pair, result: Result, stem: Path) -> None:
    times = {}
    while batch := {side: pair[side].call("next_batch") for side in SIDES}["stock"]:
        times[batch] = time_step(pair)
    result["tiny_kernel_us"] = {batch: round(us["tiny_kernel"], 2) for batch, us in times.items()}
    prefills = [{side: pair[side].call("prefill_us") for side in SIDES} for _ in range(PREFILLS)]
    times["prefill"] = {side: statistics.median(us[side] for us in prefills) for side in SIDES}
    for side in SIDES:
        result[side]["us"] = {step: round(us[side], 1) for step, us in times.items()}
        result[side] |= pair[side].call("profile", Path(f"{stem}-{side}"))


def find_faults(peer: Peer, result: Result) -> list[str]:
    def ran_ours(side: str) -> list[bool]:
        steps = result[side]["kernels"].values()
        return [any("slotmap::mhc" in kernel["name"] for kernel in step) for step in steps]

    compared = " ".join((result["verified"] or {}).get("calls", ()))
    claims = peer.claims(result, compared) | {
        "slotmap's mHC kernels run in every step with the plugin": all(ran_ours("slotmap")),
        "they run in none without it": not any(ran_ours("stock")),
    }
    return [f"it is false that {claim}" for claim, holds in claims.items() if not holds]


def tabulate(peer: Peer, results: dict[str, Result]) -> Iterator[str]:
    batches = [str(batch) for batch in BATCHES]
    yield f"| Model | {peer.name} → slotmap, µs | Batch {' | '.join(batches)} | Prefill |"
    yield "|---" * (len(batches) + 3) + "|"
    for model, result in results.items():
        stock, ours = (result[side] for side in SIDES)
        times = [(stock["us"][step], ours["us"][step]) for step in (*batches, "prefill")]
        cells = [f"{before:.0f} → {after:.0f} ({before / after:.3f})" for before, after in times]
        yield f"| {model} | step | {' | '.join(cells)} |"
        for part in stock["parts_us"][batches[0]]:
            cells = [
                " → ".join(f"{side['parts_us'][batch][part]:.0f}" for side in (stock, ours))
                for batch in batches
            ]
            yield f"| | {part} | {' | '.join(cells)} | |"
        tiny = [str(result["tiny_kernel_us"][batch]) for batch in batches]
        yield f"| | a tiny kernel | {' | '.join(tiny)} | |"
    yield ""
    for model, result in results.items():
        calls, mix, activation = result["verified"].values()
        errors = f"{mix:.1e} in a mix and {activation:.1e} in an activation"
        yield f"{model}: {sum(calls.values())} calls agree with {peer.name}'s, to {errors}."
        before, after = (result[side]["start_s"] for side in SIDES)
        yield f"{model}: the first token came after {before:.0f} → {after:.0f} s."


def empty_caches(stack: contextlib.ExitStack) -> dict[str, str]:
    return {name: stack.enter_context(tempfile.TemporaryDirectory()) for name in CACHES}


def run(
    peer: Peer, models: Sequence[str], traces: Path, patience_s: float, is_cold: bool = False
) -> tuple[Result, list[str]]:
    """Returns the results of the models that are right, and what is wrong with the rest."""
    results, faults = {}, {}
    with contextlib.ExitStack() as stack:

        def start(model: str, side: str, method: str, **more: str) -> EngineProcess:
            settings = {**peer.settings, **more} | (empty_caches(stack) if is_cold else {})
            log = traces / f"{model}-{side}.log"
            engine = EngineProcess(partial(peer.start, model), side != "stock", settings, log)
            stack.callback(engine.close)
            engine.ask(method)
            return engine

        pairs = {model: {side: start(model, side, "observe") for side in SIDES} for model in models}
        verifying = {model: start(model, "verify", "serve", SLOTMAP_VERIFY="1") for model in models}
        for model, pair in pairs.items():
            try:
                log = traces / f"{model}-verify.log"
                results[model] = observe(pair, verifying[model], log, patience_s)
            except EngineFailed as error:
                faults[model] = [str(error)]
                for engine in (*pair.values(), verifying[model]):
                    engine.close()  # or it might share the GPU with one that is being timed
        for model, result in results.items():
            try:
                measure(pairs[model], result, traces / model)
                faults[model] = find_faults(peer, result)
            except EngineFailed as error:
                faults[model] = [str(error)]
    right = {model: result for model, result in results.items() if not faults[model]}
    return right, [f"{model}: {fault}" for model in models for fault in faults[model]]


def main(peer: Peer, description: str) -> None:
    parser = argparse.ArgumentParser(description=description.splitlines()[0])
    parser.add_argument("--out", type=Path, help="save the results as JSON")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["v4", "v41"])
    parser.add_argument(
        "--traces", type=Path, default=Path("build/traces"), help="for logs and Chrome traces"
    )
    parser.add_argument("--patience", type=float, default=900, help="seconds allowed for a start")
    parser.add_argument("--cold", action="store_true", help="empty compile caches for each engine")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU, and torch sees none")

    args.traces.mkdir(parents=True, exist_ok=True)
    models = list(dict.fromkeys(args.models))
    results, faults = run(peer, models, args.traces, args.patience, args.cold)
    if args.out:
        args.out.write_text(json.dumps({"machine": machine(), "models": results}, indent=1) + "\n")
    print(*tabulate(peer, results), sep="\n")
    if faults:
        sys.exit("\n".join(faults))
