"""Times the plugin's lesser replacements beside vLLM's own functions, between matmuls in a graph.

    python -m benchmarks.integrations.vllm_replacements

These are the functions that a step calls once, and HY-V4's. The chain times the other boundaries.
"""

import argparse
import importlib
import operator
from collections.abc import Callable, Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.timing import graph_us
from slotmap.integrations.vllm._targets import PARTS

SUBLAYERS = 16
ROUNDS = 3
CONSTANTS = 1e-6, 1e-6, 1e-6, 2.0, 20

Call = Callable[
    [Callable[..., Any], Tensor], Any
]  # of either side's function, on a matmul's result


def calls(tokens: int, hidden: int) -> dict[str, Call]:
    """By the name of vLLM's function, with weights of their own."""
    normal = partial(torch.randn, device="cuda")
    residual, gain = normal(tokens, 4, hidden).bfloat16(), (1 + normal(hidden) / 10).bfloat16()
    fn, scale, base = normal(24, 4 * hidden) / hidden**0.5 / 2, 1 + normal(3) / 10, normal(24)
    summed, mix = fn.view(24, 4, hidden).sum(1), normal(tokens, 4).sigmoid()
    norm = SimpleNamespace(weight=gain, variance_epsilon=1e-5)
    packed = fn[:8], scale[:2], base[:8]
    pre = SimpleNamespace(
        hc_fn=SimpleNamespace(weight=fn[:8]), hc_scale=scale[:2], hc_base=base[:8],
        magnitude=2.0, hc_eps=1e-6, layernorm_epsilon=1e-5,
    )  # fmt: skip
    hy = SimpleNamespace(
        _pre=pre, _norm=norm, hc_pre=pre, enable_ihc=True, fused_post=True, packed_gate=packed,
        hc_head_fn=SimpleNamespace(weight=fn[:4]), hc_head_scale=scale[:1], hc_head_base=base[:4],
        hc_eps=1e-6, config=SimpleNamespace(rms_norm_eps=1e-5),
    )  # fmt: skip
    return {
        "mhc_pre_broadcast_tilelang": lambda f, x: f(
            x, fn, scale, base, *CONSTANTS, norm_weight=gain, fn_broadcast=summed
        ),
        "hc_head_fused_kernel_tilelang": lambda f, x: f(
            residual, fn[:4], scale[:1], base[:4], 1e-6, 1e-6
        ),
        "IHCBoundary.forward": lambda f, x: f(hy, residual, x, mix),
        "HYV4HCLayer.post": lambda f, x: f(hy, x, residual, mix),
        "HYV4HCHeadLayer.fused_post": lambda f, x: f(hy, x, residual, mix, norm),
    }


def functions(name: str) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """vLLM's and ours."""
    [(module, ours)] = ((m, rows[name]) for m, rows in PARTS["mhc"].targets.items() if name in rows)
    theirs = operator.attrgetter(name)(importlib.import_module(module))
    if name == "HYV4HCLayer.post":
        return theirs, lambda self, *args: ours(*args)
    return theirs, ours


def check(name: str, *both: Any) -> None:
    for theirs, ours in zip(*(r if isinstance(r, tuple) else (r,) for r in both), strict=True):
        if not (ours - theirs).float().norm() <= 1e-2 * theirs.float().norm():
            raise RuntimeError(f"our {name} differs from vLLM's")


def measure(tokens: int, hidden: int, names: tuple[str, ...]) -> Iterator[str]:
    """What each adds to a matmul, vLLM's and then ours, in µs."""
    x = torch.randn(tokens, hidden, device="cuda", dtype=torch.bfloat16)
    matrices = torch.randn(SUBLAYERS, hidden, hidden, device="cuda", dtype=x.dtype) / hidden**0.5
    sublayers = [calls(tokens, hidden) for _ in matrices]

    def chain_us(name: str, function: Callable[..., Any] | None) -> float:
        def sublayer(i: int) -> object:
            y = F.linear(x, matrices[i])
            return function and sublayers[i][name](function, y)

        torch.cuda.empty_cache()  # of the last graph's memory
        return graph_us(sublayer, SUBLAYERS)

    for name in names:
        sides = functions(name)
        check(name, *(sublayers[0][name](function, x) for function in sides))
        rounds = torch.tensor([[chain_us(name, f) for f in (None, *sides)] for _ in range(ROUNDS)])
        theirs, ours = (rounds[:, 1:] - rounds[:, :1]).median(0).values
        yield f"{theirs:.1f} → {ours:.1f}"


HY = "IHCBoundary.forward", "HYV4HCLayer.post", "HYV4HCHeadLayer.fused_post"
WIDTHS = {
    4096: ("mhc_pre_broadcast_tilelang", "hc_head_fused_kernel_tilelang"),
    2816: HY,
    6144: HY,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 8, 32, 128, 512, 4096])
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU, and torch sees none")
    print(f"| vLLM → slotmap, µs | H | {' | '.join(map(str, args.tokens))} |")
    print("|---" * (len(args.tokens) + 2) + "|")
    with torch.inference_mode():
        for hidden, names in WIDTHS.items():
            columns = [list(measure(tokens, hidden, names)) for tokens in args.tokens]
            for name, *cells in zip(names, *columns, strict=True):
                print(f"| `{name}` | {hidden} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
