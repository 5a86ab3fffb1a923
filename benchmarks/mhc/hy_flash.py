"""HY-V4-Flash's boundary: SGLang's single pass for Hopper, beside slotmap's calls.

    python -m benchmarks.mhc.hy_flash --out hy_flash.json

SGLang's kernel also norms the sublayer's output, which costs slotmap a second call. The plugin
leaves SGLang the batches where that loses. The kernel runs from $SLOTMAP_SGLANG_SOURCE, or the
installed SGLang, and needs only Triton.
"""

import argparse
import importlib
import json
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.mhc.report import table
from benchmarks.models.sglang_source import KERNELS, with_triton
from benchmarks.timing import graph_us, in_turn, machine
from slotmap.integrations.sglang._mhc_hy import flash_boundary

HIDDEN = 3072  # the only width of the single pass
TOKENS = (1, 8, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192)
CALLS = 8  # each on activations and weights of its own
TOLERANCE = 1e-2

Arguments = dict[str, Any]
Boundary = Callable[..., tuple[torch.Tensor, ...]]


def draw(tokens: int, norms_output: bool, device: str) -> Arguments:
    normal = partial(torch.randn, device=device)
    gain, out_gain = (1 + 0.3 * normal(2, HIDDEN)).bfloat16()
    return {
        "output": 3 * normal(tokens, HIDDEN).bfloat16(),
        "residual": normal(tokens, 4, HIDDEN).bfloat16(),
        "post": normal(tokens, 4).sigmoid(),
        "hc_fn": normal(8, 4 * HIDDEN) / (4 * HIDDEN) ** 0.5,
        "hc_scale": 1 + 0.3 * normal(2), "hc_base": normal(8), "magnitude": 2.0,
        "norm_eps": 1e-6, "hc_eps": 1e-6, "rms_weight": gain, "rms_eps": 1e-6,
        "out_norm_weight": out_gain if norms_output else None, "out_norm_eps": 1e-6,
        "single_pass": True,
    }  # fmt: skip


def contenders() -> dict[str, Boundary]:
    """Inside `with_triton`."""
    theirs = importlib.import_module(f"{KERNELS}.hy4_ihc")._hy4_ihc_post_pre_norm_triton
    return {"SGLang": theirs, "slotmap": flash_boundary}


def check(boundaries: dict[str, Boundary], arguments: Arguments) -> None:
    results = (boundary(**arguments) for boundary in boundaries.values())
    for index, pair in enumerate(zip(*results, strict=True)):
        theirs, ours = (tensor.flatten(1).float() for tensor in pair)
        error = ((ours - theirs).norm(dim=1) / theirs.norm(dim=1)).max().item()
        if not error <= TOLERANCE:
            raise RuntimeError(f"result {index} of {len(ours)} tokens differs by {error:.1e}")


def measure(tokens: int, norms_output: bool) -> dict[str, Any]:
    boundaries, calls = contenders(), [draw(tokens, norms_output, "cuda") for _ in range(CALLS)]
    check(boundaries, calls[0])

    def time_us(boundary: Boundary) -> float:
        us = graph_us(lambda i: boundary(**calls[i]), CALLS)
        torch.cuda.empty_cache()  # the graph's pool
        return us

    rounds = in_turn({name: partial(time_us, run) for name, run in boundaries.items()}, rounds=3)
    times = {f"{name}, µs": round(statistics.median(us), 1) for name, us in rounds.items()}
    return {"tokens": tokens, "output norm": "yes" if norms_output else "no", **times}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, help="a JSON file for the results")
    parser.add_argument("--tokens", nargs="+", type=int, default=TOKENS)
    args = parser.parse_args()
    if not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0):
        parser.error("SGLang's single pass needs a Hopper GPU, and torch sees none")
    with with_triton(), torch.inference_mode():
        rows = [measure(tokens, norms) for norms in (True, False) for tokens in args.tokens]
    print(table(rows[0], (row.values() for row in rows)))
    if args.out:
        args.out.write_text(json.dumps({"machine": machine(), "rows": rows}, indent=1) + "\n")


if __name__ == "__main__":
    main()
