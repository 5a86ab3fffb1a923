"""Four threads, each on a stream of its own, must get the bits of a single-threaded run.

python -m benchmarks.mhc.soak [--calls 100000]
"""

import argparse
import json
import random
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
from torch import Tensor

from benchmarks.mhc.contenders import BOUNDARY_OPS, Activations, Contender, Weights
from benchmarks.timing import machine

THREADS = 4
# Hidden size and tokens: for split-K, the Hopper kernel, and the general ones.
SHAPES = ((4096, 1), (5120, 33), (7168, 130), (4096, 300), (2816, 260), (1000, 70))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--calls", type=int, default=100_000)
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU, and torch sees none")

    def run(op: str, activations: Activations, weights: Weights) -> Tensor:
        """Every result of the call, as one vector of bits."""
        results = slotmap.name_results(op, slotmap.run(op, activations, weights)).values()
        return torch.cat([result.view(-1).view(torch.int32) for result in results])

    torch.manual_seed(0)
    slotmap = Contender()
    calls: list[Callable[[], Tensor]] = [
        partial(run, op, Activations.random(tokens, hidden), Weights(hidden))
        for hidden, tokens in SHAPES
        for op in (*BOUNDARY_OPS, "post", "post_collapse")
    ]
    expected = [call() for call in calls]
    torch.cuda.synchronize()

    def work(seed: int) -> int:
        with torch.cuda.stream(torch.cuda.Stream()):
            wrong = torch.zeros((), dtype=torch.int64, device="cuda")
            for index in random.Random(seed).choices(range(len(calls)), k=args.calls // THREADS):
                wrong += (calls[index]() != expected[index]).any()
            return int(wrong)

    start = time.perf_counter()
    with ThreadPoolExecutor(THREADS) as pool:
        wrong = sum(pool.map(work, range(THREADS)))
    seconds = round(time.perf_counter() - start, 1)
    done = args.calls // THREADS * THREADS
    print(json.dumps({"machine": machine(), "calls": done, "wrong": wrong, "seconds": seconds}))
    sys.exit(wrong != 0)


if __name__ == "__main__":
    main()
