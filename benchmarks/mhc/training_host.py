"""Times the host's work in a boundary's two passes, beside torch's eager add and RMSNorm.

    python -m benchmarks.mhc.training_host

Boundaries with a norm follow each other with no sublayer between. The clock stops when the last
kernel has been launched, and so few never fill the GPU's queue: the figures are the host's alone.
The CPU only shows that the script runs.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from itertools import chain

import torch
from torch import Tensor

from benchmarks.timing import in_turn, machine, wait_for_gpu
from slotmap import mhc

BOUNDARIES = 16


class Boundaries:
    """Each form of the forward pass is a method."""

    def __init__(self, hidden: int, tokens: int) -> None:
        self.layers = [
            (mhc.HyperConnection(hidden), torch.ones(hidden).bfloat16().requires_grad_())
            for _ in range(BOUNDARIES)
        ]
        self.weights = [(hc.fn, hc.scale, hc.base, gain) for hc, gain in self.layers]
        self.x, self.upstream = torch.randn(2, tokens, hidden).bfloat16()
        self.streams = (
            torch.randn(tokens, 4, hidden).bfloat16(),
            torch.rand(tokens, 4),
            torch.randn(tokens, 4, 4).softmax(-1),
        )
        self.compiled = torch.compile(self.module, fullgraph=True)

    def plain(self) -> Tensor:
        x = residual = self.x
        for _, gain in self.layers:
            residual = residual + x
            x = torch.rms_norm(residual, gain.shape, gain, 1e-6)
        return x

    def post_pre(self) -> Tensor:
        x, (residual, post_mix, comb_mix) = self.x, self.streams
        for fn, scale, base, gain in self.weights:
            residual, x, post_mix, comb_mix, _, _ = mhc.post_pre(
                x, residual, post_mix, comb_mix, fn, scale, base, norm_weight=gain
            )
        return x

    def module(self) -> Tensor:
        x, streams = self.x, list(self.streams)
        for connect, gain in self.layers:
            x, *streams = connect(x, *streams, norm_weight=gain)
        return x

    def recomputed(self) -> Tensor:
        with mhc.recompute_residuals():
            return self.module()

    def time_us(self, forward: Callable[[], Tensor]) -> tuple[float, float]:
        """Of each pass, for one boundary."""
        for weight in chain.from_iterable(self.weights):
            weight.grad = None
        wait_for_gpu()
        start = time.perf_counter()
        result = forward()
        middle = time.perf_counter()
        result.backward(self.upstream)
        end = time.perf_counter()
        return (middle - start) * 1e6 / BOUNDARIES, (end - middle) * 1e6 / BOUNDARIES


FORMS = ("post_pre", "module", "recomputed", "compiled")


def report(times: dict[str, list[tuple[float, float]]]) -> str:
    """A Markdown table of medians."""
    lines = [
        "| Form | Forward, µs | Backward, µs | Both, µs | Over plain |",
        "|---|--:|--:|--:|--:|",
    ]
    both = {name: statistics.median(map(sum, rounds)) for name, rounds in times.items()}
    for name, rounds in times.items():
        forward, backward = map(statistics.median, zip(*rounds, strict=True))
        lines.append(
            f"| {name} | {forward:.0f} | {backward:.0f} | {both[name]:.0f} "
            f"| {both[name] / both['plain']:.2f} |"
        )
    return "\n".join(lines)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--forms", nargs="+", choices=FORMS, default=FORMS)
    parser.add_argument("--hidden", type=int, default=4096)
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--rounds", type=int, default=60)
    args = parser.parse_args(argv)

    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        boundaries = Boundaries(args.hidden, args.tokens)
    measures = {
        name: partial(boundaries.time_us, getattr(boundaries, name))
        for name in ("plain", *args.forms)
    }
    in_turn(measures, 2)  # loads the kernels, and fills the allocator's cache
    print(machine(), report(in_turn(measures, args.rounds)), sep="\n\n")


if __name__ == "__main__":
    main()
