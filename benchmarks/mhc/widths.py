"""`post_pre` of a large batch at every width, as a share of the bandwidth floor.

    python -m benchmarks.mhc.widths --out benchmarks/results/widths.json
    python -m benchmarks.mhc.widths --plot benchmarks/results/widths.json docs/widths.svg

The floor is 10 vectors a token at the speed of a plain stream on the same GPU.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import torch

from benchmarks.mhc.contenders import Activations, Contender, Weights
from benchmarks.mhc.report import save_figure, table
from benchmarks.timing import floors, graph_us, machine
from slotmap import _C

TOKENS = 8192
CALLS = 4  # each on activations of its own, which together outgrow L2


def time_us(hidden: int, dtype: torch.dtype) -> float:
    slotmap, weights = Contender(), Weights(hidden)
    batches = [Activations.random(TOKENS, hidden, dtype) for _ in range(CALLS)]
    slotmap.check("post_pre", batches[0], weights)
    us = graph_us(lambda i: slotmap.run("post_pre", batches[i], weights), CALLS, repeats=5)
    torch.cuda.empty_cache()  # the graph's pool
    return us


def measure(hidden: int, bytes_per_us: float) -> dict[str, Any]:
    us = time_us(hidden, torch.bfloat16)
    return {
        "H": hidden,
        "kernel": _C.mhc_last_plan(),
        "bf16, µs": round(us, 1),
        "share of the floor": round(10 * 2 * TOKENS * hidden / bytes_per_us / us, 2),
        "fp32 over bf16": round(time_us(hidden, torch.float32) / us, 2),
    }


def plot(saved: Path, image: Path) -> None:
    from matplotlib.figure import Figure

    results = json.loads(saved.read_text())
    hidden, shares = ([row[key] for row in results["rows"]] for key in ("H", "share of the floor"))
    figure = Figure(figsize=(7, 2.8), layout="constrained")
    axes = figure.subplots()
    axes.plot(hidden, shares, "o-", markersize=3)
    axes.set(xlabel="H", ylabel="Share of the bandwidth", ylim=(0, 1), xticks=hidden[::8])
    axes.set_title(f"post_pre of {TOKENS:,} bf16 tokens, {results['machine']['gpu']}")
    axes.grid(alpha=0.3)
    save_figure(figure, image)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, help="a JSON file for the results")
    parser.add_argument("--hidden", nargs="+", type=int, default=range(1024, 8193, 128))
    parser.add_argument(
        "--plot", nargs=2, type=Path, metavar=("JSON", "IMAGE"), help="draw saved results"
    )
    args = parser.parse_args()
    if args.plot:
        return plot(*args.plot)
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU, and torch sees none")

    torch.manual_seed(0)
    floor = floors()
    rows = [measure(hidden, floor["bytes_per_us"]) for hidden in args.hidden]
    if args.out:
        results = {"machine": machine(), "floors": floor, "rows": rows}
        args.out.write_text(json.dumps(results, indent=1) + "\n")
    print(table(rows[0], (row.values() for row in rows)))


if __name__ == "__main__":
    main()
