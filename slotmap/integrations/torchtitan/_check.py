"""Judges torchtitan's modules by their numbers, since a fork's version says nothing of them."""

from functools import partial
from typing import Any

from torch import Tensor
from torch.func import functional_call

from slotmap.integrations._trainers import Draw, find_disagreement, magnitudes


def judge(config: Any, ours: Any) -> str | None:
    """The reason not to build `ours` from this config of theirs, if there is one."""
    (theirs,) = ours.__bases__
    if type(config) is not theirs.Config:
        return f"{type(config).__qualname__} is a subclass that we would replace"
    return find_disagreement(partial(_run, config), theirs, ours)


def _run(config: Any, cls: Any, draw: Draw) -> list[Tensor]:
    n, hidden = getattr(config, "hc_mult", 4), getattr(config, "dim", 32)  # post has neither
    module, streams = cls(config), draw(4, n, hidden) * magnitudes(3)
    weights = {
        name: draw(*weight.shape) / weight.shape[-1] ** 0.5 + (name == "hc_scale")
        for name, weight in module.named_parameters()
    }
    if not weights:
        return [module(draw(4, hidden), streams, draw(4, n), draw(4, n, n))]
    results = functional_call(module, weights, streams)
    layer_input, *mixes = results if isinstance(results, tuple) else (results,)
    return [layer_input / magnitudes(2), *mixes]
