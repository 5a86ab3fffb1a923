"""What an mHC boundary adds to a model: its cost between matmuls, in a replayed CUDA graph.

Each sublayer has its own H x H matmul and its own mHC weights. So L2 is cold, no predecessor lets a
kernel start early, and work on a side stream competes with the next matmul. A figure is the time of
the chain less that of its matmuls alone, for each sublayer, in microseconds.
"""

import random
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.cuda import Stream

from slotmap import mhc, reference

SUBLAYERS = 16
ROUNDS = 21
CONFIG = mhc.Config(static_weights=True)

_CHECKED_TOKENS = 8
_TOLERANCE = 0.05  # every sublayer rounds to bf16, and the next may enlarge the error


class Model(NamedTuple):
    name: str
    hidden: int
    carries_mix: bool  # a sublayer's input is collapsed with the mix of the one before


V4 = Model("V4", 4096, carries_mix=False)
V41 = Model("V4.1", 5120, carries_mix=True)


class Weights(NamedTuple):
    fn: Tensor
    scale: Tensor
    base: Tensor
    gain: Tensor


class State(NamedTuple):
    """What one boundary leaves for the next."""

    residual: Tensor
    post_mix: Tensor
    comb_mix: Tensor | None
    pre_mix: Tensor | None  # None unless the model carries it
    unjoined: Stream | None = None  # the stream on which the mixes are still being made


# From a sublayer's output to the next one's input. It may use the stream for its mixes.
Boundary = Callable[[Tensor, State, Weights, Stream], tuple[Tensor, State]]
Row = dict[str, Any]


class Form(NamedTuple):
    boundary: Boundary
    is_mhc: bool = True  # if not, its residual is one stream, `[tokens, H]`, which it may overwrite


def _plain(x: Tensor, state: State, weights: Weights, side: Stream) -> tuple[Tensor, State]:
    residual = state.residual.add_(x)
    return F.rms_norm(residual, x.shape[-1:], weights.gain, CONFIG.norm_eps), state


def run_post_pre(
    post_pre: Callable[..., mhc.PostPre], x: Tensor, state: State, weights: Weights
) -> tuple[Tensor, State]:
    pre_mix = "own" if state.pre_mix is None else state.pre_mix
    new = post_pre(
        x, *state[:3], *weights[:3], pre_mix=pre_mix, norm_weight=weights.gain, config=CONFIG
    )
    carried = None if state.pre_mix is None else new.pre_mix
    return new.layer_input, State(new.residual, new.post_mix, new.comb_mix, carried)


def _reference(x: Tensor, state: State, weights: Weights, side: Stream) -> tuple[Tensor, State]:
    return run_post_pre(reference.post_pre, x, state, weights)


def _fused(x: Tensor, state: State, weights: Weights, side: Stream) -> tuple[Tensor, State]:
    return run_post_pre(mhc.post_pre, x, state, weights)


def with_side_stream(
    x: Tensor, state: State, weights: Weights, side: Stream, out: Tensor | None = None
) -> tuple[Tensor, State]:
    post_pre = partial(mhc.post_pre, out=out, side_stream=side)
    layer_input, state = run_post_pre(post_pre, x, state, weights)
    return layer_input, state._replace(unjoined=side)


def _nothing(x: Tensor, state: State, weights: Weights, side: Stream) -> tuple[Tensor, State]:
    return x, state


FORMS = {"plain": Form(_plain, is_mhc=False), "fused": Form(_fused), "side": Form(with_side_stream)}


class Chain:
    """Random bf16 sublayers with four streams, on the current device of that type."""

    def __init__(self, model: Model, device: str = "cuda") -> None:
        self.model = model
        # torch deals streams in turn from a small pool, so a later one could be the side stream.
        self._main, self._side = torch.cuda.Stream(), torch.cuda.Stream()
        generator = torch.Generator(device).manual_seed(0)
        self._normal = partial(torch.randn, generator=generator, device=device)
        self._sublayers = [self._make_sublayer(model.hidden) for _ in range(SUBLAYERS)]

    def _make_sublayer(self, hidden: int) -> tuple[Tensor, Weights]:
        normal = self._normal
        fn = normal(24, 4 * hidden) / (4 * hidden) ** 0.5
        weights = Weights(fn, 1 + normal(3) / 10, normal(24), (1 + normal(hidden) / 10).bfloat16())
        return normal(hidden, hidden, dtype=torch.bfloat16).div_(hidden**0.5), weights

    def make_inputs(self, tokens: int) -> tuple[Tensor, State]:
        normal, hidden = partial(self._normal, tokens), self.model.hidden
        return normal(hidden, dtype=torch.bfloat16), State(
            normal(4, hidden, dtype=torch.bfloat16),
            normal(4, 1).sigmoid(),
            normal(4, 4).softmax(-1),
            normal(4).sigmoid() if self.model.carries_mix else None,
        )

    def run(self, boundary: Boundary, x: Tensor, state: State) -> Tensor:
        """Returns the last boundary's layer input."""
        for matrix, weights in self._sublayers:
            x = F.linear(x, matrix)
            _join(state)
            x, state = boundary(x, state, weights, self._side)
        _join(state)
        return x

    def measure(self, forms: Mapping[str, Form], tokens: int) -> Row:
        """Times each form, once its graph has given the reference's result."""
        x, state = self.make_inputs(tokens)
        last = slice(-_CHECKED_TOKENS, None)
        few = State._make(t[last] if isinstance(t, Tensor) else t for t in state)
        expected = self.run(_reference, x[last], few)
        one_stream = state._replace(residual=state.residual[:, 0].clone())

        graphs = {}
        for name, form in forms.items():
            run = partial(self.run, form.boundary, x, state if form.is_mhc else one_stream)
            graphs[name], result = _capture(run, self._main)
            if form.is_mhc:
                _check(f"{name}, {self.model.name}, {tokens} tokens", result, expected)
        matmuls, _ = _capture(partial(self.run, _nothing, x, state), self._main)

        added: dict[str, list[float]] = {name: [] for name in graphs}
        order, shuffle = [matmuls, *graphs.values()], random.Random(0).shuffle
        for _ in range(ROUNDS):
            shuffle(order)  # a form's time can depend on the one before it
            us = {graph: replay_us(graph) for graph in order}
            for name, graph in graphs.items():
                added[name].append((us[graph] - us[matmuls]) / SUBLAYERS)
        cell = {"model": self.model.name, "hidden": self.model.hidden, "tokens": tokens}
        return cell | {name: round(statistics.median(us), 2) for name, us in added.items()}


def _join(state: State) -> None:
    if state.unjoined is not None:
        torch.cuda.current_stream().wait_stream(state.unjoined)


def _check(what: str, result: Tensor, expected: Tensor) -> None:
    error = (result[-len(expected) :] - expected).float().norm() / expected.float().norm()
    if not error <= _TOLERANCE:
        raise RuntimeError(f"the chain's result is off the reference's by {error:.1%}: {what}")


def _capture(run: Callable[[], Tensor], stream: Stream) -> tuple[torch.cuda.CUDAGraph, Tensor]:
    """Returns the graph, and the result of its first replay."""
    run()  # a peer compiles here
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        result = run()
    graph.replay()
    return graph, result


def replay_us(graph: torch.cuda.CUDAGraph) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    graph.replay()  # keeps the GPU busy while the timed replay is queued
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e3


def tabulate(rows: Sequence[Row], digits: int = 1) -> Iterator[str]:
    """A Markdown table, with a line for each model and form, and a column for each batch size."""
    lines: dict[tuple[str, str], dict[int, float]] = {}
    for row in rows:
        for form, us in list(row.items())[3:]:
            lines.setdefault((f"{row['model']}, {row['hidden']}", form), {})[row["tokens"]] = us
    tokens = sorted({row["tokens"] for row in rows})
    table = [["Model, H", "Form", *map(str, tokens)]] + [
        [*names, *(f"{times[t]:.{digits}f}" if t in times else "" for t in tokens)]
        for names, times in lines.items()
    ]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for cells in (table[0], ["-" * width for width in widths], *table[1:]):
        yield f"| {' | '.join(map(str.ljust, cells, widths))} |"


def report(device: torch.device | str) -> None:
    """Prints what a boundary adds on this GPU, in each of slotmap's forms and without mHC."""
    if torch.device(device).type != "cuda":
        raise ValueError(f"the chain is timed in a CUDA graph, and so needs a GPU, got {device}")
    with torch.cuda.device(device), torch.inference_mode():
        chains = map(Chain, (V4, V41))
        rows = [chain.measure(FORMS, tokens) for chain in chains for tokens in (1, 8, 32, 128, 512)]
    print("Microseconds that a boundary adds between matmuls, by tokens in the batch:")
    print(*tabulate(rows), sep="\n")
    print("plain: no mHC, torch's add and RMSNorm; fused: post_pre; side: with side_stream=")
