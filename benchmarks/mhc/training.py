"""Times the forward and backward passes of one boundary beside TransformerEngine and TileKernels.

    pip install --no-deps transformer-engine==2.21.0 && pip install tile-kernels==1.0.0
    python -m benchmarks.mhc.training --graphs --out benchmarks/results/training.json
    python -m benchmarks.mhc.training --graphs --peers --tokens 4096 --hidden 4096 4100 \\
        --streams 4 1 2 3 8

Each contender is checked on the very tensors that it is then timed on. Peak memory is what the two
passes take beyond their inputs and the incoming gradients, so results and gradients count.
The backward pass's time is that of both less the forward pass's. With n streams, the least traffic
is 2(n + 1) vectors a token forward and 3(n + 1) backward, and a time for a byte is of those bytes.
"""

import argparse
import importlib.metadata
import importlib.util
import itertools
import json
from operator import itemgetter
from pathlib import Path
from typing import Any

import torch

from benchmarks.mhc.training_boundary import Step, make_inputs
from benchmarks.mhc.training_contenders import OURS, PEERS, has_transformer_engines_core
from benchmarks.timing import eager_us, graph_us, machine

HIDDEN = (4096, 5120, 7168)
TOKENS = (4096, 16384)
SHAPE = ("streams", "hidden", "tokens")

Row = dict[str, Any]


def peak_residuals(step: Step) -> float:
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    step.both_passes()
    return (torch.cuda.max_memory_allocated() - before) / step.inputs["residual"].nbytes


def measure(step: Step, in_graphs: bool) -> Row:
    error = step.check()  # also compiles and tunes the peers' kernels
    torch.cuda.empty_cache()
    clock, calls = (graph_us, 4) if in_graphs else (eager_us, 20)
    return {
        "error": round(error, 4),
        "peak_residuals": round(peak_residuals(step), 2),
        "forward_ms": round(clock(lambda _: step.forward(), calls, 5) / 1e3, 4),
        "both_ms": round(clock(lambda _: step.both_passes(), calls, 5) / 1e3, 4),
    }


def report(rows: list[Row]) -> str:
    """A Markdown table.

    A speed-up is over the fastest peer of that shape. A time for a byte is over that of the same
    contender on the first shape.
    """
    lines = [
        "| n | H | Tokens | | Forward, ms | Backward, ms | Both, ms | Speed-up "
        "| Peak memory, residuals | Forward, for a byte | Backward, for a byte |",
        "|--:|--:|--:|---|--:|--:|--:|--:|--:|--:|--:|",
    ]
    firsts: dict[str, list[float]] = {}
    for (n, hidden, tokens), group in itertools.groupby(rows, itemgetter(*SHAPE)):
        cell = list(group)
        best = min((row["both_ms"] for row in cell if row["name"] not in OURS), default=None)
        for row in cell:
            passes = row["forward_ms"], row["both_ms"] - row["forward_ms"]
            rates = [ms / ((n + 1) * hidden * tokens) for ms in passes]
            first = firsts.setdefault(row["name"], rates)
            columns = (
                *map(str, (n, hidden, tokens, row["name"])),
                *(f"{ms:.3f}" for ms in (*passes, row["both_ms"])),
                "" if best is None else f"{best / row['both_ms']:.2f}",
                f"{row['peak_residuals']:.2f}",
                *(f"{rate / unit:.2f}" for rate, unit in zip(rates, first, strict=True)),
            )
            lines.append(f"| {' | '.join(columns)} |")
    return "\n".join(lines)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, help="a JSON file for the results")
    parser.add_argument("--streams", type=int, nargs="+", default=[4])
    parser.add_argument("--hidden", type=int, nargs="+", default=HIDDEN)
    parser.add_argument("--tokens", type=int, nargs="+", default=TOKENS)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--norm", action="store_true", help="add an RMSNorm, which no peer fuses")
    parser.add_argument("--graphs", action="store_true", help="replay CUDA graphs: no CPU time")
    args = parser.parse_args(argv)
    if args.peers and args.streams != [4]:
        parser.error("the peers run on four streams alone: pass --peers with no name")
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU, and torch sees none")
    if missing := [package for package in args.peers if not importlib.util.find_spec(package)]:
        parser.error(f"install {' and '.join(missing)}, or name the others alone in --peers")

    setup: dict[str, Any] = {"norm": args.norm, "graphs": args.graphs}
    setup |= machine() | {package: importlib.metadata.version(package) for package in args.peers}
    if "transformer_engine" in args.peers:
        setup["transformer_engine_gemm"] = (
            "its own" if has_transformer_engines_core() else "torch's"
        )
    makers = OURS | {name: make for peer in args.peers for name, make in PEERS[peer].items()}
    contenders = {name: make() for name, make in makers.items()}

    torch.manual_seed(0)
    rows: list[Row] = []
    for hidden, tokens, n in itertools.product(args.hidden, args.tokens, args.streams):
        inputs = make_inputs(hidden, tokens, args.norm, "cuda", n)
        for name, contender in contenders.items():
            figures = measure(Step(contender, inputs), args.graphs)
            rows.append({"streams": n, "hidden": hidden, "tokens": tokens, "name": name} | figures)
            if args.out:  # after each, since the peers take long to tune
                args.out.write_text(json.dumps({"setup": setup, "rows": rows}, indent=1) + "\n")
    print(setup, report(rows), sep="\n\n")


if __name__ == "__main__":
    main()
