"""The main mHC benchmark: what a boundary adds between matmuls, beside vLLM and SGLang.

    python -m benchmarks.mhc.chain --out benchmarks/results/chain.json

`slotmap/_chain.py` describes the chain.

    plain       no mHC: torch's add, and then its RMSNorm
    plain_vllm  no mHC: vLLM's fused add and RMSNorm, which is the goal
    vllm        vLLM's TileLang and DeepGEMM kernels, on one stream
    vllm_side   V4.1 as vLLM runs it, with its side stream for a small batch
    sglang      SGLang's kernels, with its side stream for a small batch of V4.1
    fused       mhc.post_pre
    split       mhc.post_collapse, then mhc.coefficients on a side stream; V4.1 alone
    side        mhc.post_pre(..., side_stream=...)
    in_place    the same, with out=residual
"""

import argparse
import contextlib
import importlib.util
import itertools
import json
import multiprocessing
import os
import statistics
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from benchmarks.mhc import sglang_peer, vllm_peer
from benchmarks.mhc.forms import FORMS, suiting
from benchmarks.timing import machine
from slotmap._chain import V4, V41, Chain, Form, Model, Row, tabulate

MODELS = (V4, V4._replace(hidden=7168), V41)
TOKENS = (1, 8, 32, 64, 128, 256, 512, 4096)
PEERS = ("vllm", "sglang")
RANGES = {"1 to 32": range(1, 33), "64 to 512": range(64, 513), "4,096": range(4096, 4097)}
OURS = {
    "one stream": ("fused",),
    "best form": ("fused", "split", "side"),
    "best form, or in place": ("fused", "split", "side", "in_place"),
}


def find_peers() -> list[str]:
    """Those that can run here. It says why another cannot."""
    lacks = {
        "vllm": not importlib.util.find_spec("vllm") and "it is not installed",
        "sglang": (torch.cuda.get_device_capability() != (9, 0) and "this GPU is not a Hopper")
        or (not os.environ.get("SLOTMAP_SGLANG_SOURCE") and "SLOTMAP_SGLANG_SOURCE is not set"),
    }
    for peer, reason in lacks.items():
        if reason:
            print(f"Leaving out {peer}: {reason}.", file=sys.stderr)
    return [peer for peer, reason in lacks.items() if not reason]


@contextlib.contextmanager
def forms_of(peers: Sequence[str]) -> Iterator[dict[str, Form]]:
    with contextlib.ExitStack() as stack, torch.inference_mode():
        forms = vllm_peer.forms() if "vllm" in peers else {}
        if "sglang" in peers:
            from benchmarks.models.sglang_source import with_real_kernels

            stack.enter_context(with_real_kernels())
            forms["sglang"] = Form(sglang_peer.boundary)
        yield forms


def _compile(peer: str, model: Model, sizes: Sequence[int]) -> None:
    with forms_of([peer]) as forms:
        chain = Chain(model)
        for form, tokens in itertools.product(suiting(model, forms).values(), sizes):
            if form.is_mhc:
                chain.run(form.boundary, *chain.make_inputs(tokens))


def compile_peers(peers: Sequence[str], sizes: Sequence[int]) -> None:
    """Fills the peers' caches on disk from several cores."""
    jobs = itertools.product(peers, MODELS, (sizes[::2], sizes[1::2]))
    workers = len(os.sched_getaffinity(0))
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        for job in [pool.submit(_compile, *job) for job in jobs]:
            job.result()


def speedups(rows: Sequence[Row]) -> Iterator[str]:
    """Over each peer's form: the geometric mean of a range of cells, and its worst cell."""
    yield f"| Over | Model | slotmap | {' | '.join(RANGES)} |"
    yield "|---" * (3 + len(RANGES)) + "|"
    models = dict.fromkeys(row["model"] for row in rows)
    for peer, model, label in itertools.product(("vllm", "vllm_side", "sglang"), models, OURS):
        ratios = [
            (row["tokens"], row[peer] / min(row[form] for form in OURS[label] if form in row))
            for row in rows
            if row["model"] == model and peer in row
        ]
        cells = [_mean_and_worst([r for t, r in ratios if t in span]) for span in RANGES.values()]
        if any(cells):
            yield f"| {peer} | {model} | {label} | {' | '.join(cells)} |"


def _mean_and_worst(ratios: Sequence[float]) -> str:
    return f"{statistics.geometric_mean(ratios):.2f} ({min(ratios):.2f})" if ratios else ""


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--out", type=Path, help="a JSON file for the results")
    parser.add_argument("--tokens", nargs="+", type=int, default=TOKENS)
    parser.add_argument("--peers", nargs="*", choices=PEERS, help="by default, all that can run")
    args = parser.parse_args()
    if min(args.tokens) < 1:
        parser.error(f"--tokens must be positive, got {min(args.tokens)}")
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU, and torch sees none")

    peers = find_peers() if args.peers is None else args.peers
    compile_peers(peers, args.tokens)
    rows: list[Row] = []
    results = {"machine": machine(), "rows": rows}
    with forms_of(peers) as theirs:
        for chain in map(Chain, MODELS):
            forms = suiting(chain.model, theirs | FORMS)
            rows += [chain.measure(forms, tokens) for tokens in args.tokens]
            if args.out:
                args.out.write_text(json.dumps(results, indent=1) + "\n")
    print("Microseconds that a boundary adds, by tokens:\n", *tabulate(rows), sep="\n")
    if peers:
        print("\nSpeed-ups, by tokens: the mean, and the worst cell\n", *speedups(rows), sep="\n")


if __name__ == "__main__":
    main()
