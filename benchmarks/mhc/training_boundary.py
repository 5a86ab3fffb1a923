"""What training.py times: both passes of a contender, checked against fp32 torch."""

from collections.abc import Callable

import torch

from benchmarks.mhc.training_contenders import WEIGHTS, Contender, Named

TOLERANCE = 0.05  # a few roundings to bf16; a wrong layout or a lost gradient is off by far more
CHECKED_AT_ONCE = 1024  # tokens, since the reference needs many times the residual's memory


def make_inputs(hidden: int, tokens: int, has_norm: bool, device: str, streams: int = 4) -> Named:
    n, mixes = streams, streams * (streams + 2)
    with torch.device(device):
        inputs = {
            "x": torch.randn(tokens, hidden, dtype=torch.bfloat16),
            "residual": torch.randn(tokens, n, hidden, dtype=torch.bfloat16),
            "post_mix": torch.rand(tokens, n),
            "comb_mix": torch.randn(tokens, n, n).softmax(-1),
            "fn": torch.randn(mixes, n * hidden) * (n * hidden) ** -0.5,
            "scale": torch.rand(3) + 0.5,
            "base": torch.randn(mixes),
        }
        if has_norm:
            inputs["gain"] = (torch.rand(hidden) + 0.5).bfloat16()
    return inputs


class Step:
    """A contender with its own copy of the inputs, and a gradient for each of its results."""

    def __init__(self, contender: Contender, inputs: Named) -> None:
        self.contender = contender
        self.inputs = {
            name: contender.to_own_layout(name, tensor).contiguous().clone().requires_grad_()
            for name, tensor in inputs.items()
            if name not in contender.unused
        }
        self.upstream = {name: torch.randn_like(value) for name, value in self.forward().items()}

    def forward(self) -> Named:
        return self.contender.forward(self.inputs)

    def both_passes(self) -> tuple[Named, Named]:
        """The results, and the inputs' gradients."""
        return _differentiate(self.contender.forward, self.inputs, self.upstream)

    def check(self) -> float:
        """Raises unless every token's results and every gradient are near fp32 torch's.

        Returns:
            The largest error, relative to the typical norm of a token or to a weight's.
        """
        errors = {}
        passes = zip(("result", "gradient of"), self.both_passes(), self._exact(), strict=True)
        for kind, got, exact in passes:
            for name, value in self._in_our_layout(got).items():
                rows = 1 if name in WEIGHTS else len(value)
                error = (value - exact[name]).reshape(rows, -1).norm(dim=1).max()
                size = exact[name].norm()
                if name == "scale":  # its three sums may all but cancel
                    size = size.hypot(exact["base"].norm())
                errors[f"{kind} {name}"] = (error / size).item() * rows**0.5
        # Triton's autotuner can keep a pass's graph alive, and with it the stream of these leaves.
        self.inputs = {name: leaf.detach().requires_grad_() for name, leaf in self.inputs.items()}
        if far := {name: error for name, error in errors.items() if not error <= TOLERANCE}:
            raise AssertionError(f"{type(self.contender).__name__} is off by {far}")
        return max(errors.values())

    def _in_our_layout(self, tensors: Named) -> Named:
        return {name: self.contender.to_our_layout(name, t.detach()) for name, t in tensors.items()}

    def _exact(self) -> tuple[Named, Named]:
        def part(tensors: Named, start: int) -> Named:
            return {
                name: (t if name in WEIGHTS else t[start : start + CHECKED_AT_ONCE])
                .float()
                .requires_grad_()
                for name, t in self._in_our_layout(tensors).items()
            }

        def join(parts: tuple[Named, ...]) -> Named:
            each = {name: [named[name] for named in parts] for name in parts[0]}
            return {
                k: torch.stack(v).sum(0) if k in WEIGHTS else torch.cat(v) for k, v in each.items()
            }

        starts = range(0, len(self._in_our_layout(self.inputs)["x"]), CHECKED_AT_ONCE)
        run = self.contender.specification
        parts = (_differentiate(run, part(self.inputs, i), part(self.upstream, i)) for i in starts)
        results, grads = zip(*parts, strict=True)
        return join(results), join(grads)


def _differentiate(
    forward: Callable[[Named], Named], inputs: Named, upstream: Named
) -> tuple[Named, Named]:
    results = forward(inputs)
    given = [upstream[name] for name in results]
    # A model wakes autograd's thread once a step, and not for each boundary.
    with torch.autograd.set_multithreading_enabled(False):
        grads = torch.autograd.grad(list(results.values()), list(inputs.values()), given)
    return {k: v.detach() for k, v in results.items()}, dict(zip(inputs, grads, strict=True))
