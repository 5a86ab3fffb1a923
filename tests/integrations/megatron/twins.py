"""A stock model and a patched one with the same weights, and the ways to compare them."""

from collections import Counter
from contextlib import contextmanager
from functools import partial

import torch
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed

from benchmarks.models.megatron import hybrid, run
from slotmap.integrations.megatron import patch
from tests.integrations.megatron.device import DEVICE, HAS_GPU
from tests.support.calls import record_calls

EXPERTS = {"num_moe_experts": 4, "moe_token_dispatcher_type": "allgather"}
FULL = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
SELECTIVE = {
    "recompute_granularity": "selective",
    "recompute_modules": ["mhc"],
    "mhc_recompute_layer_num": 2,
}
TOLERANCE = 1e-3 if HAS_GPU else 5e-5  # the kernels promise 5e-5 for one call

drafting = partial(hybrid, "*-*-/*-", mtp_num_layers=1)


def build(make, **settings):
    """Always the same weights. No bias is left at 0 and no gate at 1, where a mix-up would hide."""
    torch.manual_seed(0)
    if HAS_GPU:
        model_parallel_cuda_manual_seed(0)
    model = make(**settings).to(DEVICE)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter += torch.randn(parameter.shape).to(DEVICE) / 4
    return model


def twins(make, **settings):
    return build(make, **settings), patch(build(make, **settings))


def gradients(model):
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def step(model, batch=2):
    """The tokens' losses, and every gradient."""
    model.zero_grad()
    losses = run(model, batch=batch).float()
    (losses.sum() / 32).backward()  # the mean of a large batch would underflow in fp16
    return {"losses": losses.detach()} | gradients(model)


def assert_same(ours, theirs):
    """Each tensor on its own scale, but for gradients that are zero in exact arithmetic."""
    assert theirs and ours.keys() == theirs.keys()
    for name, expected in theirs.items():
        error, size = (ours[name] - expected).norm(), expected.norm()
        assert error <= TOLERANCE * (size + 4e-4), f"{name}: {error} of {size}"


@contextmanager
def counting():
    """Counts the calls of slotmap's functions, once the block has ended."""
    counts = Counter()
    with record_calls() as calls:
        yield counts
    counts.update(calls)
