"""A stock model and a patched one with the same weights, and the ways to compare them."""

from collections import Counter
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch

from benchmarks.models.megatron import run
from slotmap import mhc
from slotmap.integrations.megatron import patch

EXPERTS = {"num_moe_experts": 4, "moe_token_dispatcher_type": "allgather"}
FULL = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
SELECTIVE = {
    "recompute_granularity": "selective",
    "recompute_modules": ["mhc"],
    "mhc_recompute_layer_num": 2,
}


def build(make, **settings):
    """Always the same weights. No bias is left at 0 and no gate at 1, where a mix-up would hide."""
    torch.manual_seed(0)
    model = make(**settings)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter += torch.randn(parameter.shape) / 4
    return model


def twins(make, **settings):
    return build(make, **settings), patch(build(make, **settings))


def gradients(model):
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def step(model):
    """The tokens' losses, and every gradient."""
    model.zero_grad()
    losses = run(model).float()
    losses.mean().backward()
    return {"losses": losses.detach()} | gradients(model)


def assert_same(ours, theirs):
    """Each tensor on its own scale, but for gradients that are zero in exact arithmetic."""
    assert theirs and ours.keys() == theirs.keys()
    for name, expected in theirs.items():
        error = (ours[name] - expected).norm()
        assert error <= 5e-5 * expected.norm() + 2e-8, f"{name}: {error} of {expected.norm()}"


@contextmanager
def counting():
    """Counts the calls of slotmap's functions."""
    calls = Counter()

    def counted(name, function):
        def call(*args, **kwargs):
            calls[name] += 1
            return function(*args, **kwargs)

        return call

    with ExitStack() as stack:
        for name in "pre", "coefficients", "collapse", "post", "head":
            stack.enter_context(mock.patch.object(mhc, name, counted(name, getattr(mhc, name))))
        yield calls
