"""Turns the back-to-back benchmark's saved results into tables and a plot.

python -m benchmarks.mhc.report benchmarks/results/back_to_back.json --plot speedup.svg
"""

import argparse
import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from statistics import geometric_mean
from typing import Any

Results = dict[str, Any]
Row = dict[str, Any]

# The least traffic a token, in bf16 vectors of the hidden size.
VECTORS = {"pre": 5, "pre_carried": 5, "post_pre": 10, "post_pre_carried": 10, "post": 9}
TITLES = {
    "hidden": "H",
    "static": "slotmap, static weights",
    "default": "slotmap",
    "splitk": "without the Hopper kernel",
    "vllm": "vLLM",
    "liger": "Liger",
    "compiled_torch": "torch.compile",
    "eager_torch": "eager torch",
}
SECTIONS = {
    "post_collapse": "`post_collapse`, in µs",
    "eager": "Eager calls, in µs of wall time",
    "others": "Beside Liger and torch, in µs",
    "scratch": "Scratch memory of split-K's `coefficients`, in bytes",
}


def to_json(results: Results) -> str:
    """With one row a line, so that a new run reads well as a diff."""
    return json.dumps(results).replace("}, ", "},\n").replace("], ", "],\n") + "\n"


def table(header: Iterable[object], rows: Iterable[Iterable[object]]) -> str:
    names = list(header)
    lines: list[Iterable[object]] = [names, ["---"] * len(names), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def speedups(rows: Iterable[Row], name: str) -> list[float]:
    return [row["vllm"] / row[name] for row in rows]


def boundaries(results: Results, tokens: int) -> list[Row]:
    return [row for row in results["grid"] if row["op"] != "post" and row["tokens"] == tokens]


def token_counts(results: Results) -> list[int]:
    return sorted({row["tokens"] for row in results.get("grid", [])})


def grid_tables(results: Results) -> Iterator[tuple[str, str]]:
    counts, grid = token_counts(results), results["grid"]

    def across(title: str, value: Callable[[list[Row]], float]) -> list[str]:
        return [title, *(f"{value(boundaries(results, t)):.2f}" for t in counts)]

    def floor_share(row: Row) -> float:
        traffic = 2 * VECTORS[row["op"]] * row["hidden"] * row["tokens"]
        return traffic / results["floors"]["bytes_per_us"] / row["static"]

    def over_vllm(name: str, label: str, summary: Callable[[list[float]], float]) -> list[str]:
        return across(f"{TITLES[name]}: {label}", lambda rows: summary(speedups(rows, name)))

    lines = [
        over_vllm(name, *how)
        for name in ("static", "default", "splitk")
        for how in (("mean", geometric_mean), ("worst", min))
        if "vllm" in grid[0]
    ]
    lines.append(across("share of the bandwidth", lambda r: geometric_mean(map(floor_share, r))))
    yield "Speed-up over vLLM, by token count", table(["", *counts], lines)

    for name in ("static", "default", "splitk", "vllm"):
        by_case: dict[tuple[str, int], list[str]] = {}
        for row in sorted(grid, key=lambda row: list(VECTORS).index(row["op"])):
            if name in row and (row["op"] != "post" or name in ("default", "vllm")):
                by_case.setdefault((row["op"], row["hidden"]), []).append(f"{row[name]:.1f}")
        if by_case:
            lines = [[op, str(hidden), *times] for (op, hidden), times in by_case.items()]
            yield f"{TITLES[name]}, in µs", table(["op", "H", *counts], lines)


def report(results: Results) -> str:
    """As Markdown."""
    floors = results["floors"]
    parts = [
        ", ".join(f"{name}: {value}" for name, value in results["machine"].items())
        + f". Floors: {floors['bytes_per_us'] / 1e6:.2f} TB/s streamed,"
        + f" {floors['tiny_kernel_us']} µs for a tiny kernel in a graph."
    ]
    tables = list(grid_tables(results)) if "grid" in results else []
    for section, title in SECTIONS.items():
        if rows := results.get(section):
            header = [TITLES.get(column, column) for column in rows[0]]
            tables.append((title, table(header, (row.values() for row in rows))))
    return "\n\n".join(parts + [f"### {title}\n\n{body}" for title, body in tables])


def save_figure(figure: Any, path: Path) -> None:
    """An SVG keeps its text as text, and has the same bytes on every run."""
    import matplotlib

    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "slotmap"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def plot(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 3.6), layout="constrained")
    axes, counts = figure.subplots(), token_counts(results)
    for name, title in (("static", "static_weights=True"), ("default", "default config")):
        cells = [speedups(boundaries(results, t), name) for t in counts]
        axes.plot(counts, [geometric_mean(cell) for cell in cells], "o-", markersize=4, label=title)
        axes.fill_between(counts, list(map(min, cells)), list(map(max, cells)), alpha=0.15)
    axes.axhline(1, color="gray", linestyle="--", label=f"vLLM {results['machine']['vllm']}")
    axes.set_xscale("log", base=2)
    ticks = [4**power for power in range(8)]
    axes.set_xticks(ticks, [f"{tick:,}" for tick in ticks])
    axes.set(xlabel="tokens", ylabel="speed-up", ylim=0)
    axes.set_title(f"mHC pre and post_pre on an {results['machine']['gpu']}: mean and range")
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right", ncols=3)
    save_figure(figure, path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("results", type=Path)
    parser.add_argument("--plot", type=Path, help="an image to draw the speed-up over vLLM into")
    args = parser.parse_args()
    results = json.loads(args.results.read_text())
    print(report(results))
    if args.plot:
        plot(results, args.plot)


if __name__ == "__main__":
    main()
