"""Times the mHC ops beside vLLM and Liger, if they are installed, torch and the machine's floors.

    python -m benchmarks.mhc.back_to_back --out benchmarks/results/back_to_back.json

A graph holds 32 calls. Each has weights of its own, as each layer of a model has, so they come
from device memory and not from L2. Activations rotate over 32 sets, or as many as fill 512 MB.
"""

import argparse
import functools
import itertools
import multiprocessing
import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

from benchmarks.mhc import report as mhc_report
from benchmarks.mhc.contenders import BOUNDARY_OPS, Activations, Contender, Weights, contenders
from benchmarks.timing import eager_us, floors, graph_us, machine
from slotmap import mhc

CALLS = 32
HIDDEN = (4096, 5120, 7168)
TOKENS = (1, 2, 8, 17, 33, 48, 57, 64, 128, 256, 512, 1000, 2048, 8192, 16384)
SAMPLE_TOKENS = (8, 128, 4096)  # for the slow or slowly compiled contenders

Cell = tuple[str, int, int]  # op, hidden size, tokens
Row = dict[str, Any]
Sections = dict[str, tuple[list[Cell], tuple[str, ...]]]  # the cells, and the contenders


def cell_sections(tokens: Sequence[int]) -> Sections:
    return {
        "grid": (
            [(op, h, t) for h in HIDDEN for t in tokens for op in (*BOUNDARY_OPS, "post")],
            ("static", "default", "splitk", "vllm"),
        ),
        "post_collapse": ([("post_collapse", 5120, t) for t in tokens if t <= 48], ("default",)),
        "others": (
            list(itertools.product(("pre", "post_pre"), [5120], SAMPLE_TOKENS)),
            ("static", "vllm", "liger", "compiled_torch", "eager_torch"),
        ),
    }


@functools.lru_cache(maxsize=1)
def layers(hidden: int) -> list[Weights]:
    return [Weights(hidden) for _ in range(CALLS)]


@functools.lru_cache(maxsize=1)
def batches(hidden: int, tokens: int) -> list[Activations]:
    sets = max(2, min(CALLS, 2**29 // (10 * tokens * hidden)))
    made = [Activations.random(tokens, hidden) for _ in range(sets)]
    torch.cuda.empty_cache()  # the pools of earlier graphs
    return made


def time_cell(contender: Contender, cell: Cell, is_eager: bool = False) -> float:
    op, hidden, tokens = cell
    weights, inputs = layers(hidden), batches(hidden, tokens)

    def call(i: int) -> object:
        return contender.run(op, inputs[i % len(inputs)], weights[i % CALLS])

    with contender.selected():
        contender.check(op, inputs[0], weights[0])
        for i in range(CALLS if tokens <= 4096 else 0):
            call(i)  # a contender may keep its own layout of each input
        return eager_us(call) if is_eager else graph_us(call, CALLS, 9 if tokens < 1000 else 3)


def time_cells(cells: Iterable[Cell], field: dict[str, Contender], **how: bool) -> Iterator[Row]:
    for cell in cells:
        times = {name: round(time_cell(c, cell, **how), 2) for name, c in field.items()}
        yield dict(zip(("op", "hidden", "tokens"), cell, strict=True)) | times


def measure_scratch(contender: Contender, hidden: int, tokens: int) -> Row:
    """The memory that `coefficients` holds beyond its results, and the promised limit."""
    inputs, weights = Activations.random(tokens, hidden), Weights(hidden)
    with contender.selected():
        torch.cuda.reset_peak_memory_stats()
        results = mhc.coefficients(inputs.residual, weights.fn, weights.scale, weights.base)
        requested = torch.cuda.memory_stats_as_nested_dict()["requested_bytes"]["all"]
    del results
    limit = inputs.residual.nbytes // 100 + 10**6
    scratch = requested["peak"] - requested["current"]
    return {"hidden": hidden, "tokens": tokens, "scratch": scratch, "limit": limit}


def _compile(name: str, cells: list[Cell]) -> None:
    contender = contenders()[name]
    for op, hidden, tokens in cells:
        with contender.selected():
            contender.run(op, Activations.random(tokens, hidden), Weights(hidden))


def compile_peers(sections: Sections, names: Iterable[str]) -> None:
    """Fills the peers' caches on disk from all cores. On one, that takes over half an hour."""
    jobs: dict[tuple[str, str, int], list[Cell]] = {}
    for cells, wanted in sections.values():
        for name in sorted({"vllm", "liger", "compiled_torch"}.intersection(wanted, names)):
            for cell in cells:
                jobs.setdefault((name, *cell[:2]), []).append(cell)
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    workers = len(os.sched_getaffinity(0))
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(_compile, [name for name, _, _ in jobs], jobs.values()))


def main() -> None:
    every_section = [*cell_sections(TOKENS), "eager", "scratch"]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, help="a JSON file for the results")
    parser.add_argument("--sections", nargs="+", choices=every_section, default=every_section)
    parser.add_argument("--tokens", nargs="+", type=int, default=TOKENS)
    parser.add_argument(
        "--compile", choices=["first", "only", "lazily"], default="first", help="the peers' kernels"
    )
    args = parser.parse_args()
    if min(args.tokens) < 1:
        parser.error(f"--tokens must be positive, got {min(args.tokens)}")
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU, and torch sees none")

    everyone = contenders()
    sections = {k: v for k, v in cell_sections(args.tokens).items() if k in args.sections}
    if args.compile != "lazily":
        compile_peers(sections, everyone)
    if args.compile == "only":
        return

    def field(*names: str) -> dict[str, Contender]:
        return {name: everyone[name] for name in names if name in everyone}

    torch.manual_seed(0)
    results: dict[str, Any] = {"machine": machine(), "floors": floors()}
    for section in args.sections:
        if section == "eager":
            cells = [(op, h, 8) for h in HIDDEN for op in (*BOUNDARY_OPS, "post")]
            rows = time_cells(cells, field("default", "vllm"), is_eager=True)
        elif section == "scratch":
            shapes = itertools.product((1280, 8192), (8, 1000, 16384))
            rows = (measure_scratch(everyone["splitk"], *shape) for shape in shapes)
        else:
            rows = time_cells(sections[section][0], field(*sections[section][1]))
        results[section] = list(rows)
        if args.out:
            args.out.write_text(mhc_report.to_json(results))
    print(mhc_report.report(results))


if __name__ == "__main__":
    main()
