"""The chain with each plan of csrc/mhc/plan.cpp forced in turn, to set those of tuning.h.

    python -m benchmarks.mhc.thresholds [--tokens 8 64 256]

A cell is empty where its plan cannot serve the call.
"""

import argparse
from typing import Any

import torch

from slotmap import _C
from slotmap._chain import FORMS, V4, V41, Chain, Row, tabulate

PLANS = ("sm90_fused", "splitk", "splitk forked", "reduce forked")
TOKENS = (1, 8, 16, 32, 40, 48, 64, 128, 256, 384, 512)


def measure(chain: Chain, tokens: int) -> Row:
    taken = {}

    def forced(plan: str) -> Any:
        form = FORMS["side" if plan.endswith("forked") else "fused"]

        def boundary(*arguments: Any) -> Any:
            _C.mhc_force_plan(plan)
            results = form.boundary(*arguments)
            taken[plan] = _C.mhc_last_plan()
            return results

        return form._replace(boundary=boundary)

    row = chain.measure({plan: forced(plan) for plan in PLANS}, tokens)
    _C.mhc_force_plan()
    return {name: value for name, value in row.items() if taken.get(name, name) == name}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tokens", nargs="+", type=int, default=TOKENS)
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU, and torch sees none")

    with torch.inference_mode():
        chains = map(Chain, (V4, V4._replace(hidden=7168), V41))
        rows = [measure(chain, tokens) for chain in chains for tokens in args.tokens]
    print("Microseconds that a boundary adds, by tokens:\n", *tabulate(rows), sep="\n")


if __name__ == "__main__":
    main()
