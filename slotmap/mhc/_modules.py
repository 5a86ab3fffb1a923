"""The hyper-connections of a model that is being trained, as `nn.Module`s.

A sublayer's output joins the streams only in the next module, so that each boundary is one
`post_pre`. Until then the state is four plain tensors, and not one object: reentrant checkpointing
and backward hooks would not look inside that, and would lose its gradients without a word.
"""

import math
from numbers import Integral

import torch
from torch import Tensor, nn

from slotmap.mhc import _functions
from slotmap.mhc._config import DEFAULT_CONFIG, Config
from slotmap.mhc._limits import DTYPES, MAX_HIDDEN, MAX_STREAMS

# At first the tokens hardly move the mixes, but enough to make the streams differ.
_FIRST_SCALE = 0.01
# Of four streams, each keeps 95% of itself. Nearer to 100%, comb would have little gradient.
_FIRST_COMB_DIAGONAL = 4.0


class _Mixer(nn.Module):
    """The parameters that both modules have, and how they start."""

    def __init__(
        self,
        hidden_size: int,
        num_streams: int = 4,
        *,
        config: Config = DEFAULT_CONFIG,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        name = f"mhc.{type(self).__name__}"
        self.hidden_size = _size(name, "hidden_size", hidden_size, MAX_HIDDEN)
        self.num_streams = _size(name, "num_streams", num_streams, MAX_STREAMS)
        if not isinstance(config, Config):
            raise TypeError(f"{name}: config must be an mhc.Config, got {type(config).__name__}")
        if dtype is not None and dtype not in DTYPES:
            raise TypeError(f"{name}: dtype must be bfloat16, float16 or float32, got {dtype}")
        self.config = config

        def parameter(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(shape, device=device, dtype=dtype))

        mixes = self._first_logits()
        rows = sum(map(len, mixes))
        self.fn = parameter(rows, self.num_streams * self.hidden_size)
        self.scale = parameter(len(mixes))
        self.base = parameter(rows)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Starts close to a plain residual: the mean of the streams in, and the output to each."""
        self.fn.normal_(std=self.fn.shape[1] ** -0.5)
        self.scale.fill_(_FIRST_SCALE)
        logits = [logit for mix in self._first_logits() for logit in mix]
        base = torch.tensor(logits, device=self.base.device, dtype=self.base.dtype)
        self.base.copy_(_distributed_like(self.base, base))

    def extra_repr(self) -> str:
        config = "" if self.config == DEFAULT_CONFIG else f", config={self.config}"
        return f"{self.hidden_size}, num_streams={self.num_streams}{config}"

    def _first_logits(self) -> list[list[float]]:
        """The starting `base` of each mix: here that of pre alone."""
        return [[_logit(1 / self.num_streams)] * self.num_streams]

    def _post_inputs(self, streams: tuple[Tensor, ...]) -> tuple[Tensor, Tensor, Tensor]:
        if len(streams) != 3 or not all(isinstance(value, Tensor) for value in streams):
            raise TypeError(
                f"mhc.{type(self).__name__}: streams must be the three tensors that the last "
                "HyperConnection returned after the layer input, passed as *streams, got "
                f"({', '.join(type(value).__name__ for value in streams)})"
            )
        residual, post_mix, comb_mix = streams
        return residual, post_mix.float(), self._restore(comb_mix)

    def _restore(self, comb_mix: Tensor) -> Tensor:
        """Undoes the harm of a cast, which FSDP's mixed precision applies to a block's inputs.

        Rounded, comb no longer sums to 1, and scales the streams by much the same error in every
        block. Sinkhorn's last step restores the sums, and is held to what rounding can explain.
        """
        if comb_mix.dtype not in (torch.bfloat16, torch.float16):
            return comb_mix.float()
        rounding, comb_mix = torch.finfo(comb_mix.dtype).eps / 2, comb_mix.float()
        sums = comb_mix.sum(-1 if self.config.transpose_comb else -2, keepdim=True)
        return comb_mix / (sums + self.config.sinkhorn_eps).clamp(1 - rounding, 1 + rounding)


class HyperConnection(_Mixer):
    """Stands before a sublayer, in place of the residual addition that ends the one before.

    A block passes `x, *streams` along, and a model starts with its embedding alone:

        def forward(self, x, *streams):
            x, *streams = self.attn_hc(x, *streams, norm_weight=self.attn_gain)
            x = self.attention(x)
            x, *streams = self.ffn_hc(x, *streams, norm_weight=self.ffn_gain)
            return self.mlp(x), *streams

    With n streams of width H, `fn` is `[n * (n + 2), n * H]`, `scale` is `[3]` and `base` is
    `[n * (n + 2)]`.
    """

    def forward(
        self, x: Tensor, *streams: Tensor, norm_weight: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Mixes `x` into the streams, and collapses them into the next sublayer's input.

        Args:
            x: `[..., H]`: the last sublayer's output, or the embedding.
            streams: The last three results of the previous `HyperConnection`. Without them,
                every stream starts as `x`, and keeps its dtype.
            norm_weight: `[H]`. If given, the layer input goes through an RMSNorm with this gain.

        Returns:
            The layer input `[..., H]`, and then the streams: `residual [..., n, H]`, `post_mix`
            and `comb_mix`.
        """
        weights = self.fn, self.scale, self.base
        if streams:
            inputs = x, *self._post_inputs(streams)
            new = _functions.post_pre(
                *inputs, *weights, norm_weight=norm_weight, config=self.config
            )
            return new.layer_input, new.residual, new.post_mix, new.comb_mix
        residual = self._spread(x)
        first = _functions.pre(residual, *weights, norm_weight=norm_weight, config=self.config)
        return first.layer_input, residual, first.post_mix, first.comb_mix

    def _first_logits(self) -> list[list[float]]:
        n = self.num_streams
        post = _logit(1 / max(self.config.post_multiplier, 1))
        comb = [_FIRST_COMB_DIAGONAL * (i == j) for i in range(n) for j in range(n)]
        return [*super()._first_logits(), [post] * n, comb]

    def _spread(self, x: Tensor) -> Tensor:
        prefix = f"mhc.{type(self).__name__}: x must"
        if not isinstance(x, Tensor):
            raise TypeError(f"{prefix} be a tensor, got {type(x).__name__}")
        if x.dim() == 0 or x.shape[-1] != self.hidden_size:
            raise ValueError(f"{prefix} have shape [..., {self.hidden_size}], got {list(x.shape)}")
        streams = x.unsqueeze(-2).expand(*x.shape[:-1], self.num_streams, -1)
        return streams.clone(memory_format=torch.contiguous_format)  # a copy even of one stream


class HyperHead(_Mixer):
    """Stands after the last sublayer, and collapses the streams for good.

    With n streams of width H, `fn` is `[n, n * H]`, `scale` is `[1]` and `base` is `[n]`.
    """

    def forward(self, x: Tensor, *streams: Tensor, norm_weight: Tensor | None = None) -> Tensor:
        """Takes what a `HyperConnection` takes, and returns the hidden state, `[..., H]`."""
        residual = _functions.post(x, *self._post_inputs(streams))
        weights = self.fn, self.scale, self.base
        return _functions.head(residual, *weights, norm_weight=norm_weight, config=self.config)


def _size(module: str, name: str, value: int, largest: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{module}: {name} must be an int, got {type(value).__name__}")
    if not 1 <= value <= largest:
        raise ValueError(f"{module}: {name} must be from 1 to {largest}, got {value}")
    return int(value)


def _logit(gate: float) -> float:
    """The inverse of the sigmoid. A gate cannot be quite 1."""
    gate = min(gate, 0.99)
    return math.log(gate / (1 - gate))


def _distributed_like(parameter: Tensor, values: Tensor) -> Tensor:
    """After `fully_shard`, each process holds a part of a parameter."""
    if not hasattr(parameter, "device_mesh"):
        return values
    from torch.distributed.tensor import distribute_tensor  # slow, and not in every build

    mesh, placements = parameter.device_mesh, parameter.placements  # type: ignore[attr-defined]
    return distribute_tensor(values, mesh, placements, src_data_rank=None)
