"""What the tests of an engine's decoder layers share: weights, a measure and a record of calls."""

import torch

from benchmarks.models.stand_ins import RMSNorm
from slotmap import mhc, reference


@torch.no_grad()
def randomize(module):
    """Gives logits of order 1, and the same weights at every call."""
    for norm in module.modules():
        if isinstance(norm, RMSNorm):
            norm.eps = 0.7  # so that it cannot pass for the projection's, which engines give it
    generator = torch.Generator().manual_seed(0)
    for name, weight in module.named_parameters():
        noise = torch.randn(weight.shape, generator=generator)
        if weight.dim() == 2:
            noise *= weight.shape[1] ** -0.5
        elif "base" not in name:
            noise = 1 + 0.3 * noise
        weight.copy_(noise)
    return module


def assert_near(got, expected, tolerance):
    """In relative L2 norm, for every token."""
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
    got, expected = (tensor.flatten(1).double().cpu() for tensor in (got, expected))
    assert ((got - expected).norm(dim=1) <= tolerance * expected.norm(dim=1)).all()


def record_calls(monkeypatch, describe=lambda name, **kwargs: name):
    """Returns a list that takes the name, or other description, of each call of `slotmap.mhc`."""
    calls = []

    def watch(name, function):
        return lambda *args, **kwargs: (
            calls.append(describe(name, **kwargs)) or function(*args, **kwargs)
        )

    for name in reference.__all__:
        monkeypatch.setattr(mhc, name, watch(name, getattr(mhc, name)))
    return calls
