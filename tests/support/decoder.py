"""What the tests of an engine's decoder layers share: one-line sublayers, weights and a measure."""

from types import SimpleNamespace

import torch

from slotmap import mhc, reference
from tests.support.published_source import Stub


def attention(x):
    return x.roll(1, -1)


def feed_forward(x):
    return x.flip(-1)


class Settings(SimpleNamespace):
    """Whatever is not given is off."""

    def __getattr__(self, name):
        return getattr(Stub(), name)


class RMSNorm(torch.nn.RMSNorm):
    cast_x_before_out_mul = False
    variance_size_override = None
    variance_epsilon = property(lambda self: self.eps)

    def __init__(self, hidden_size, eps):
        super().__init__(hidden_size, eps, dtype=torch.bfloat16)


class Linear(torch.nn.Linear):
    def __init__(self, input_size, output_size, bias, params_dtype, prefix):
        super().__init__(input_size, output_size, bias, dtype=params_dtype)

    def forward(self, x):
        return super().forward(x), None


class Sublayer(torch.nn.Module):
    """Takes any arguments, applies `compute` to the activations among them, and has no features."""

    tp_size = attn_tp_size = 1

    def __init__(self, *args, **kwargs):
        super().__init__()
        self.wo_b, self.out_norm = Settings(), None

    def __getattr__(self, name):
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(Stub(), name)

    def forward(self, *args, apply_out_norm=False, **kwargs):
        tensors = filter(torch.is_tensor, (*args, *kwargs.values()))
        y = self.compute(next(tensor for tensor in tensors if tensor.is_floating_point()))
        return self.out_norm(y) if apply_out_norm and self.out_norm else y


class Attention(Sublayer):
    compute = staticmethod(attention)


class FeedForward(Sublayer):
    compute = staticmethod(feed_forward)


class Experts(Sublayer):
    compute = staticmethod(feed_forward)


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
