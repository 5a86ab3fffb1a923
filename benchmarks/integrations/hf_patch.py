"""Times transformers' mHC models at H = 4096 in bf16, with and without `patch`.

    python -m benchmarks.integrations.hf_patch [--out FILE]

The models' attention and experts are tiny, so the time saved for each layer carries over to a real
model, and the ratio does not.
"""

import argparse
import copy
import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from benchmarks.models.hf import MODELS, VOCABULARY, make_model, relative_error
from benchmarks.timing import machine
from slotmap.integrations.transformers import patch

HIDDEN = 4096
DECODE_STEPS = 8
ROUNDS = 5


def prefill(model: Any, ids: torch.Tensor) -> int:
    model(ids, use_cache=False, logits_to_keep=1)
    return 1


def decode(model: Any, ids: torch.Tensor) -> int:
    cache = None
    for _ in range(DECODE_STEPS):
        cache = model(ids, past_key_values=cache, use_cache=True).past_key_values
    return DECODE_STEPS


CASES = {"decode, 8 requests": (decode, (8, 1)), "prefill, 32 x 256 tokens": (prefill, (32, 256))}


def forward_ms(run: Callable[..., int], models: list[Any], ids: torch.Tensor) -> list[float]:
    """Medians over rounds in which the models take turns. The first round warms up."""
    times: list[list[float]] = [[] for _ in models]
    for _ in range(1 + ROUNDS):
        for model, samples in zip(models, times, strict=True):
            torch.cuda.synchronize()
            start = time.perf_counter()
            forwards = run(model, ids)
            torch.cuda.synchronize()
            samples.append((time.perf_counter() - start) * 1e3 / forwards)
    return [statistics.median(samples[1:]) for samples in times]


def measure(name: str) -> list[dict[str, Any]]:
    exact = make_model(name, HIDDEN, "cuda")
    stock = copy.deepcopy(exact).bfloat16()
    models = [stock, patch(copy.deepcopy(stock))]
    ids = torch.randint(VOCABULARY, (4, 64), device="cuda")
    errors = [relative_error(model(ids).logits, exact(ids).logits) for model in models]
    if not errors[1] <= 1.1 * errors[0]:
        raise SystemExit(f"{name}: the patched logits are {errors[1]} from fp32's, not {errors[0]}")

    rows = []
    for case, (run, shape) in CASES.items():
        times = forward_ms(run, models, torch.randint(VOCABULARY, shape, device="cuda"))
        saved_us = (times[0] - times[1]) * 1e3 / stock.config.get_text_config().num_hidden_layers
        print(f"| {name} | {case} | {times[0]:.2f} | {times[1]:.2f} | {saved_us:.0f} |")
        rows.append(
            {"model": name, "case": case, "stock_ms": times[0], "patched_ms": times[1]}
            | {"stock_error": errors[0], "patched_error": errors[1]}
        )
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, help="save the results as JSON")
    out = parser.parse_args().out
    print(
        "| Model | Forward | Stock, ms | Patched, ms | Saved a layer, µs |\n|---|---|---|---|---|"
    )
    with torch.no_grad():
        rows = [row for name in MODELS for row in measure(name)]
    if out:
        out.write_text(json.dumps({"machine": machine(), "rows": rows}, indent=1) + "\n")


if __name__ == "__main__":
    main()
