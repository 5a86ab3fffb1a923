"""The model of training_step.py: dense Llama blocks in bf16, around each form of residual path.

A block is causal SDPA with RoPE and heads of 128, and SwiGLU of width 8H/3. All forms share the
sublayers' weights and code. On a GPU, torch.compile fuses the elementwise work of the sublayers,
and a plain residual's add with its RMSNorm.
"""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention, silu

from slotmap import mhc

BF16 = torch.bfloat16
HEAD_SIZE = 128
NORM_EPS = 1e-6

_fused = partial(
    torch.compile, dynamic=False, fullgraph=True, disable=not torch.cuda.is_available()
)


@_fused
def _split_and_rotate(qkv: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v = qkv.unflatten(-1, (3, -1, HEAD_SIZE)).unbind(2)

    def rotate(heads: Tensor) -> Tensor:
        a, b = heads.float().chunk(2, -1)
        return torch.cat([a * cos - b * sin, a * sin + b * cos], -1).to(heads.dtype)

    return rotate(q), rotate(k), v.clone()


@_fused
def _swiglu(both: Tensor) -> Tensor:
    gate, up = both.chunk(2, -1)
    return silu(gate) * up


@_fused
def _add_and_norm(x: Tensor, residual: Tensor, gain: Tensor) -> tuple[Tensor, Tensor]:
    residual = residual + x
    wide = residual.float()
    normed = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + NORM_EPS) * gain
    return normed.to(BF16), residual


class Attention(nn.Module):
    def __init__(self, hidden: int, context: int) -> None:
        super().__init__()
        self.qkv = nn.Linear(hidden, 3 * hidden, bias=False, dtype=BF16)
        self.out = nn.Linear(hidden, hidden, bias=False, dtype=BF16)
        frequencies = 1e4 ** -torch.linspace(0, 1, HEAD_SIZE // 2)
        angles = torch.arange(context)[:, None, None] * frequencies
        self.cos, self.sin = angles.cos(), angles.sin()

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (t.transpose(1, 2) for t in _split_and_rotate(self.qkv(x), self.cos, self.sin))
        heads = scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.out(heads.transpose(1, 2).flatten(2))


class Mlp(nn.Module):
    def __init__(self, hidden: int) -> None:
        super().__init__()
        inner = -(-8 * hidden // 3 // 256) * 256
        self.up = nn.Linear(hidden, 2 * inner, bias=False, dtype=BF16)
        self.down = nn.Linear(inner, hidden, bias=False, dtype=BF16)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(_swiglu(self.up(x)))


class PlainConnection(nn.Module):
    """A plain residual and an RMSNorm, called as `mhc.HyperConnection` is."""

    def forward(self, x: Tensor, *streams: Tensor, norm_weight: Tensor) -> Any:
        if streams:
            return _add_and_norm(x, *streams, norm_weight)
        return torch.rms_norm(x, x.shape[-1:], norm_weight.to(x.dtype), NORM_EPS).to(BF16), x


class PlainHead(PlainConnection):
    def forward(self, x: Tensor, *streams: Tensor, norm_weight: Tensor) -> Tensor:
        return super().forward(x, *streams, norm_weight=norm_weight)[0]


@dataclass(frozen=True)
class Form:
    config: mhc.Config | None = None  # None is a plain residual
    recomputes: bool = False
    is_fp32: bool = False  # the streams, under autocast: what an fp32 embedding gives

    @property
    def baseline(self) -> str:
        return "plain_fp32" if self.is_fp32 else "plain"


FORMS = {
    "plain": Form(),
    "slotmap": Form(mhc.Config()),
    "shares_gpu": Form(mhc.Config(shares_gpu=True)),  # as with several ranks
    "recomputed": Form(mhc.Config(), recomputes=True),
    "plain_fp32": Form(is_fp32=True),
    "slotmap_fp32": Form(mhc.Config(), is_fp32=True),
    "recomputed_fp32": Form(mhc.Config(), recomputes=True, is_fp32=True),
}


class Model(nn.Module):
    """It has no vocabulary, which costs the same in every form and would flatter the ratio."""

    def __init__(self, hidden: int, form: Form, sublayers: list[nn.Module]) -> None:
        super().__init__()
        self.form, self.sublayers = form, nn.ModuleList(sublayers)
        self.options: dict[str, Any] = {}
        if form.config is None:
            self.connections = nn.ModuleList(PlainConnection() for _ in sublayers)
            self.head: nn.Module = PlainHead()
        else:
            self.connections = nn.ModuleList(
                mhc.HyperConnection(hidden, config=form.config) for _ in sublayers
            )
            self.head = mhc.HyperHead(hidden, config=form.config)
            if form.is_fp32:
                self.options["layer_input_dtype"] = BF16
        self.gains = nn.ParameterList(
            nn.Parameter(torch.ones(hidden, dtype=BF16)) for _ in range(len(sublayers) + 1)
        )

    def forward(self, embedding: Tensor, after_sublayer: Callable[[], None]) -> Tensor:
        with (
            torch.autocast(embedding.device.type, BF16, enabled=self.form.is_fp32),
            mhc.recompute_residuals() if self.form.recomputes else nullcontext(),
        ):
            x = embedding.float() if self.form.is_fp32 else embedding
            streams: list[Tensor] = []
            *gains, last_gain = self.gains
            for connect, sublayer, gain in zip(
                self.connections, self.sublayers, gains, strict=True
            ):
                x, *streams = connect(x, *streams, norm_weight=gain, **self.options)
                x = sublayer(x)
                after_sublayer()
            return self.head(x, *streams, norm_weight=last_gain, **self.options)
