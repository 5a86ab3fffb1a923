"""What `fp8_out` adds to a boundary in the chain that `slotmap/_chain.py` describes.

python -m benchmarks.mhc.fp8

fused  mhc.post_pre
side   mhc.post_pre(..., side_stream=...)
+fp8   what the copy adds to that form, with the scales that the model's GEMM takes on Hopper
"""

import argparse
import json
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from torch.cuda import Stream

from benchmarks.timing import machine
from slotmap import mhc
from slotmap._chain import FORMS, V4, V41, Chain, Form, Row, State, Weights, run_post_pre, tabulate
from slotmap.integrations._fp8 import Layout

MODELS = (V4, V4._replace(hidden=7168), V41)
TOKENS = (1, 8, 32, 128, 512, 4096)
V4_LAYOUT = Layout(128, is_column_major=True, is_tma_aligned=True)
V41_LAYOUT = Layout(32, is_column_major=False, is_tma_aligned=False)


def _with_fp8(
    forks: bool, x: Tensor, state: State, weights: Weights, side: Stream
) -> tuple[Tensor, State]:
    stream = side if forks else None
    fp8_out = (V4_LAYOUT if state.pre_mix is None else V41_LAYOUT).allocate(state.residual)
    post_pre = partial(mhc.post_pre, fp8_out=fp8_out, side_stream=stream)
    layer_input, state = run_post_pre(post_pre, x, state, weights)
    return layer_input, state._replace(unjoined=stream)


def measure(chain: Chain, tokens: int) -> Row:
    forms: dict[str, Form] = {}
    for name in ("fused", "side") if tokens <= 128 else ("fused",):  # no larger batch forks
        forms |= {name: FORMS[name], f"{name} +fp8": Form(partial(_with_fp8, name == "side"))}
    row = chain.measure(forms, tokens)
    for name in forms.keys() & FORMS.keys():
        row[f"{name} +fp8"] = round(row[f"{name} +fp8"] - row[name], 2)
    return row


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--out", type=Path, help="a JSON file for the results")
    parser.add_argument("--tokens", nargs="+", type=int, default=TOKENS)
    args = parser.parse_args()
    if min(args.tokens) < 1:
        parser.error(f"--tokens must be positive, got {min(args.tokens)}")
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU, and torch sees none")

    with torch.inference_mode():
        rows = [measure(chain, tokens) for chain in map(Chain, MODELS) for tokens in args.tokens]
    if args.out:
        args.out.write_text(json.dumps({"machine": machine(), "rows": rows}, indent=1) + "\n")
    print("Microseconds that a boundary adds, by tokens:\n", *tabulate(rows, digits=2), sep="\n")


if __name__ == "__main__":
    main()
