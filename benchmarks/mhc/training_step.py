"""Times a whole training step with mHC beside a plain residual's, with its memory and its kernels.

    python -m benchmarks.mhc.training_step --out benchmarks/results/training_step.json
    python -m benchmarks.mhc.training_step --shapes 4096x16384 --forms slotmap recomputed

A step is the forward and the backward pass of training_model.py, with no optimizer. A "vector" is
tokens x H x 2 bytes. A step's time moves by a few percent, so judge a small change by the kernels.
With few layers, the two ends of the streams weigh more than in a real model. The CPU only shows
that the script runs.
"""

import argparse
import gc
import json
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from benchmarks.kernel_list import Row, compare_kernels, list_kernels, record_kernels
from benchmarks.mhc.training_model import BF16, FORMS, HEAD_SIZE, Attention, Mlp, Model
from benchmarks.timing import in_turn, machine, wait_for_gpu

SHAPES = ("2048x16384", "4096x16384", "7168x8192")
PERIOD = 4  # sublayers, of which `recompute_residuals` keeps one residual
TIMED_STEPS = 3  # in a round
TOLERANCE = 0.1  # a fresh mHC model is near the plain one, and one that lost a gradient is not


@dataclass
class Step:
    model: Model
    embedding: Tensor
    upstream: Tensor

    def run(self, after_sublayer: Callable[[], None] = lambda: None) -> Tensor:
        """Returns the embedding's gradient, and keeps none."""
        embedding = self.embedding.detach().requires_grad_()
        self.model(embedding, after_sublayer).backward(self.upstream)
        self.model.zero_grad()
        assert embedding.grad is not None
        return embedding.grad

    def time_ms(self) -> float:
        """Of steps back to back. The first is left out, since its clock is the last form's."""
        self.run()
        wait_for_gpu()
        start = time.perf_counter()
        for _ in range(TIMED_STEPS):
            self.run()
        wait_for_gpu()
        return (time.perf_counter() - start) * 1e3 / TIMED_STEPS

    def memory(self) -> Row:
        """The peak, with weights and gradients; and what a sublayer keeps for the backward pass."""
        marks: list[int] = []
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        self.run(lambda: marks.append(torch.cuda.memory_allocated()))
        kept = (marks[-1] - marks[-1 - PERIOD]) / PERIOD
        return {
            "peak_gib": round(torch.cuda.max_memory_allocated() / 2**30, 2),
            "kept_vectors": round(kept / self.embedding.nbytes, 2),
        }


def build(hidden: int, tokens: int, names: list[str], layers: int, context: int) -> dict[str, Step]:
    torch.manual_seed(0)
    sublayers: list[nn.Module] = []
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        for _ in range(layers):
            sublayers += Attention(hidden, context), Mlp(hidden)
        embedding, upstream = torch.randn(2, tokens // context, context, hidden, dtype=BF16)
        return {n: Step(Model(hidden, FORMS[n], sublayers), embedding, upstream) for n in names}


def check(steps: dict[str, Step]) -> dict[str, float]:
    """Raises unless the embedding's gradient is near the first form's. Returns how near."""
    distances, first = {}, None
    for name, step in steps.items():
        gradient = step.run().float()
        first = gradient if first is None else first
        distances[name] = round(((gradient - first).norm() / first.norm()).item(), 4)
    if far := {name: each for name, each in distances.items() if not each <= TOLERANCE}:
        raise AssertionError(f"the embedding's gradient is off by {far}")
    return distances


def measure(steps: dict[str, Step], rounds: int, profiled: list[str]) -> dict[str, Row]:
    distances = check(steps)  # also compiles
    times = in_turn({name: step.time_ms for name, step in steps.items()}, rounds)
    rows: dict[str, Row] = {
        name: {"ms": [round(ms, 2) for ms in times[name]], "distance": distances[name]}
        for name in steps
    }
    if torch.cuda.is_available():
        for name, step in steps.items():
            rows[name] |= step.memory()
        kernels = {name: record_kernels(steps[name].run) for name in with_baselines(profiled)}
        for name in profiled:
            rows[name]["kernels"] = compare_kernels(kernels[name], kernels[FORMS[name].baseline])
    return rows


def with_baselines(names: list[str]) -> list[str]:
    return list(dict.fromkeys(each for name in names for each in (FORMS[name].baseline, name)))


def report(rows: dict[str, Row]) -> str:
    """A Markdown table, and then the kernels of the forms that were profiled."""
    lines = [
        "| Form | Step, ms | Spread | Over plain | Peak, GiB | Vectors that a sublayer keeps |",
        "|---|--:|--:|--:|--:|--:|",
    ]
    for name, row in rows.items():
        ms, plain_ms = (statistics.median(rows[n]["ms"]) for n in (name, FORMS[name].baseline))
        lines.append(
            f"| {name} | {ms:.2f} | {(max(row['ms']) - min(row['ms'])) / ms:.1%} "
            f"| {ms / plain_ms - 1:+.1%} | {row.get('peak_gib', '')} "
            f"| {row.get('kept_vectors', '')} |"
        )
    for name, row in rows.items():
        if kernels := row.get("kernels"):
            lines.append(list_kernels(name, FORMS[name].baseline, kernels))
    return "\n".join(lines)


def shape(text: str) -> tuple[int, int]:
    hidden, tokens = map(int, text.split("x"))
    return hidden, tokens


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--out", type=Path, help="a JSON file for the results")
    add("--shapes", type=shape, nargs="+", default=list(map(shape, SHAPES)), metavar="HxTOKENS")
    add("--forms", nargs="+", choices=FORMS, default=list(FORMS), help="each brings its baseline")
    add("--profile", nargs="*", choices=FORMS, default=["slotmap"], help="whose kernels to list")
    add("--layers", type=int, default=4)
    add("--context", type=int, default=4096, help="the tokens of a sequence")
    add("--rounds", type=int, default=5)
    args = parser.parse_args(argv)
    if 2 * args.layers <= PERIOD:
        parser.error(f"--layers must be over {PERIOD // 2}, to count what a sublayer keeps")
    if any(hidden % HEAD_SIZE or tokens % args.context for hidden, tokens in args.shapes):
        parser.error(f"{HEAD_SIZE} must divide each H, and --context each count of tokens")

    names = with_baselines(args.forms)
    profiled = [name for name in args.profile if name in names]
    setup = machine() | {"layers": args.layers, "context": args.context}
    print(setup)
    results = {}
    for hidden, tokens in args.shapes:
        torch.compiler.reset()  # or the shapes would add up to Dynamo's limit of recompilations
        steps = build(hidden, tokens, names, args.layers, args.context)
        rows = results[f"{hidden}x{tokens}"] = measure(steps, args.rounds, profiled)
        del steps
        print(f"\nH = {hidden}, {tokens} tokens\n\n{report(rows)}", flush=True)
        if args.out:
            args.out.write_text(json.dumps({"setup": setup, "shapes": results}, indent=1) + "\n")


if __name__ == "__main__":
    main()
