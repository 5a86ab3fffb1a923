"""What an engine's published layers are built around, in place of its settings and sublayers."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from benchmarks.models.published_source import Stub


def attention(x: Tensor) -> Tensor:
    return x.roll(1, -1)


def feed_forward(x: Tensor) -> Tensor:
    return x.flip(-1)


class Settings(SimpleNamespace):
    """Whatever is not given is off."""

    def __getattr__(self, name: str) -> Any:
        return getattr(Stub(), name)


class RMSNorm(torch.nn.RMSNorm):
    cast_x_before_out_mul = False
    variance_size_override = None
    variance_epsilon = property(lambda self: self.eps)

    def __init__(self, hidden_size: int, eps: float) -> None:
        super().__init__(hidden_size, eps, dtype=torch.bfloat16)


class Linear(torch.nn.Linear):
    def __init__(
        self, input_size: int, output_size: int, bias: bool, params_dtype: torch.dtype, prefix: str
    ) -> None:
        super().__init__(input_size, output_size, bias, dtype=params_dtype)

    def forward(self, x: Tensor) -> Any:
        return super().forward(x), None


class Sublayer(torch.nn.Module):
    """Takes any arguments, applies `compute` to the activations among them, and has no features."""

    tp_size = attn_tp_size = 1

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        self.wo_b, self.out_norm = Settings(), None

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(Stub(), name)

    def forward(self, *args: Any, apply_out_norm: bool = False, **kwargs: Any) -> Tensor:
        tensors = filter(torch.is_tensor, (*args, *kwargs.values()))
        y = self.compute(next(tensor for tensor in tensors if tensor.is_floating_point()))
        return self.out_norm(y) if apply_out_norm and self.out_norm else y


class Attention(Sublayer):
    compute = staticmethod(attention)


class FeedForward(Sublayer):
    compute = staticmethod(feed_forward)


class Experts(Sublayer):
    compute = staticmethod(feed_forward)
