"""The hyper-connections of a model that is being trained, as `nn.Module`s.

A sublayer's output joins the streams only in the next module, so that each boundary is one
`post_pre`. Until then the state is a few plain tensors, and not one object: reentrant checkpointing
and backward hooks would not look inside that, and would lose its gradients without a word.
"""

import math
from numbers import Integral
from typing import Any, Literal

import torch
from torch import Tensor, nn

from slotmap.mhc import _functions
from slotmap.mhc._config import DEFAULT_CONFIG, Config
from slotmap.mhc._limits import DTYPES, MAX_HIDDEN, MAX_STREAMS
from slotmap.mhc._results import PostPre, Pre

# At first the tokens hardly move the mixes, but enough to make the streams differ.
_FIRST_SCALE = 0.01
# Of four streams, each keeps 95% of itself. Nearer to 100%, comb would have little gradient.
_FIRST_COMB_DIAGONAL = 4.0


class _Mixer(nn.Module):
    """The parameters that both modules have, how they start, and what the modules are handed."""

    pre_mix = "own"  # for a pickle that lacks it

    def __init__(
        self,
        hidden_size: int,
        num_streams: int = 4,
        *,
        pre_mix: Literal["own", "carried"] = "own",
        config: Config = DEFAULT_CONFIG,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        name = f"mhc.{type(self).__name__}"
        self.hidden_size = _size(name, "hidden_size", hidden_size, MAX_HIDDEN)
        self.num_streams = _size(name, "num_streams", num_streams, MAX_STREAMS)
        if not isinstance(pre_mix, str):
            raise TypeError(f"{name}: pre_mix must be a str, got {type(pre_mix).__name__}")
        if pre_mix not in ("own", "carried"):
            raise ValueError(f"{name}: pre_mix must be 'own' or 'carried', got {pre_mix!r}")
        if not isinstance(config, Config):
            raise TypeError(f"{name}: config must be an mhc.Config, got {type(config).__name__}")
        if dtype is not None and dtype not in DTYPES:
            raise TypeError(f"{name}: dtype must be bfloat16, float16 or float32, got {dtype}")
        self.pre_mix, self.config = pre_mix, config

        def parameter(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(shape, device=device, dtype=dtype))

        if mixes := self._first_logits():
            rows = sum(map(len, mixes))
            self.fn = parameter(rows, self.num_streams * self.hidden_size)
            self.scale = parameter(len(mixes))
            self.base = parameter(rows)
            self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Starts close to a plain residual: the mean of the streams in, and the output to each."""
        if logits := [logit for mix in self._first_logits() for logit in mix]:
            self.fn.normal_(std=self.fn.shape[1] ** -0.5)
            self.scale.fill_(_FIRST_SCALE)
            base = torch.tensor(logits, device=self.base.device, dtype=self.base.dtype)
            self.base.copy_(_distributed_like(self.base, base))

    def extra_repr(self) -> str:
        form = "" if self.pre_mix == "own" else f", pre_mix={self.pre_mix!r}"
        config = "" if self.config == DEFAULT_CONFIG else f", config={self.config}"
        return f"{self.hidden_size}, num_streams={self.num_streams}{form}{config}"

    def _first_logits(self) -> list[list[float]]:
        """The starting `base` of each mix that the module makes: here that of pre alone."""
        return [[_logit(1 / self.num_streams)] * self.num_streams]

    def _unpack(self, x: Tensor | None, streams: tuple[Any, ...]) -> tuple[Any, Any, Any, Any]:
        """Returns `residual`, `post_mix`, `comb_mix` and `pre_mix`, as the functions take them."""
        is_carried = self.pre_mix == "carried"
        if len(streams) == (1 if x is None else 3) + is_carried:
            residual, pre_mix = streams[0], _widen(streams[-1]) if is_carried else "own"
            post_mix, comb_mix = (None, None) if x is None else streams[1:3]
            if isinstance(residual, Tensor) and (not is_carried or isinstance(pre_mix, Tensor)):
                return residual, _widen(post_mix), self._restore(comb_mix), pre_mix
        names = "residual" + ", post_mix, comb_mix" * (x is not None) + ", pre_mix" * is_carried
        raise TypeError(
            f"mhc.{type(self).__name__}: with x {'None' if x is None else 'given'} and "
            f"pre_mix={self.pre_mix!r}, streams must be ({names}), passed as *streams, got "
            f"({', '.join(type(value).__name__ for value in streams)})"
        )

    def _restore(self, comb_mix: Any) -> Any:
        """Undoes the harm of a cast, which FSDP's mixed precision applies to a block's inputs.

        Rounded, comb no longer sums to 1, and scales the streams by much the same error in every
        block. Sinkhorn's last step restores the sums, and is held to what rounding can explain.
        """
        dtype = getattr(comb_mix, "dtype", torch.float32)
        if dtype is torch.float32:
            return comb_mix
        if dtype not in (torch.bfloat16, torch.float16):
            return _widen(comb_mix)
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

    Args:
        pre_mix: "own" collapses the streams by the mix that this module makes. "carried" takes that
            of the module before, as DeepSeek-V4.1 does, and the first module takes stream 0.
        comb: If false, each stream keeps itself, as in HY-V4. `fn` and `base` then have 2n rows,
            and `scale` is `[2]`.
    """

    comb = True  # for a pickle that lacks it

    def __init__(
        self,
        hidden_size: int,
        num_streams: int = 4,
        *,
        pre_mix: Literal["own", "carried"] = "own",
        comb: bool = True,
        config: Config = DEFAULT_CONFIG,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        if not isinstance(comb, bool):
            got = type(comb).__name__
            raise TypeError(f"mhc.{type(self).__name__}: comb must be a bool, got {got}")
        self.comb = comb  # first, since the parameters' shapes follow from it
        super().__init__(
            hidden_size, num_streams, pre_mix=pre_mix, config=config, device=device, dtype=dtype
        )

    def forward(
        self,
        x: Tensor | None,
        *streams: Tensor | None,
        norm_weight: Tensor | None = None,
        layer_input_dtype: torch.dtype | None = None,
    ) -> tuple[Any, ...]:
        """Mixes `x` into the streams, and collapses them into the next sublayer's input.

        Args:
            x: `[..., H]`: the last sublayer's output, or the embedding. None resumes from a
                finished residual, as a pipeline stage does.
            streams: What the previous `HyperConnection` returned after the layer input. Without
                them, every stream starts as `x`, and keeps its dtype. If `x` is None: the residual,
                and then `pre_mix` if it is carried.
            norm_weight: `[H]`. If given, the layer input goes through an RMSNorm with this gain.
            layer_input_dtype: The sublayer's, bf16 or fp16, if the streams are fp32.

        Returns:
            The layer input `[..., H]`, and then the streams: `residual [..., n, H]`, `post_mix`,
            `comb_mix` or None, and `pre_mix` if it is carried.
        """
        is_first = x is not None and len(streams) == 0
        residual, post_mix, comb_mix, pre_mix = (
            self._start(x) if is_first else self._unpack(x, streams)
        )
        weights = self.fn, self.scale, self.base
        options: dict[str, Any] = {
            "pre_mix": pre_mix,
            "norm_weight": norm_weight,
            "layer_input_dtype": layer_input_dtype,
            "config": self.config,
        }
        new: Pre | PostPre
        if x is None:
            new = _functions.pre(residual, *weights, **options)
        else:
            new = _functions.post_pre(x, residual, post_mix, comb_mix, *weights, **options)
            residual = new.residual
        results = new.layer_input, residual, new.post_mix, new.comb_mix
        return (*results, new.pre_mix) if self.pre_mix == "carried" else results

    def extra_repr(self) -> str:
        return super().extra_repr() + ("" if self.comb else ", comb=False")

    def _first_logits(self) -> list[list[float]]:
        n = self.num_streams
        mixes = [*super()._first_logits(), [_logit(1 / max(self.config.post_multiplier, 1))] * n]
        comb = [_FIRST_COMB_DIAGONAL * (i == j) for i in range(n) for j in range(n)]
        return [*mixes, comb] if self.comb else mixes

    def _start(self, x: Any) -> tuple[Any, Any, Any, Any]:
        """As `_unpack`: streams with which the post step writes `x` to each, and adds nothing.

        The kernels read an expanded residual where it lies, and only `x` takes a gradient.
        """
        prefix = f"mhc.{type(self).__name__}: x must"
        if not isinstance(x, Tensor):
            raise TypeError(f"{prefix} be a tensor, got {type(x).__name__}")
        if x.dim() == 0 or x.shape[-1] != self.hidden_size:
            raise ValueError(f"{prefix} have shape [..., {self.hidden_size}], got {list(x.shape)}")
        tokens, n = x.shape[:-1], self.num_streams
        # Without a comb the residual is added as it is, and -0 changes no bit.
        row = x.detach() if self.comb else torch.full_like(x, -0.0)
        residual = row.unsqueeze(-2).expand(*tokens, n, -1)
        # Made like the residual, so that a DTensor's are sharded as it is.
        post_mix = torch.ones_like(
            residual[..., 0], dtype=torch.float32, memory_format=torch.contiguous_format
        )
        comb_mix = (
            torch.zeros_like(post_mix.unsqueeze(-1).expand(*tokens, n, n)) if self.comb else None
        )
        pre_mix = "first" if self.pre_mix == "carried" else "own"
        return residual, post_mix, comb_mix, pre_mix


class HyperHead(_Mixer):
    """Stands after the last sublayer, and collapses the streams for good.

    With n streams of width H, `fn` is `[n, n * H]`, `scale` is `[1]` and `base` is `[n]`. With
    `pre_mix="carried"` it takes the last `HyperConnection`'s mix, and has no parameters.
    """

    def forward(
        self,
        x: Tensor | None,
        *streams: Tensor | None,
        norm_weight: Tensor | None = None,
        layer_input_dtype: torch.dtype | None = None,
    ) -> Tensor:
        """Takes what a `HyperConnection` takes, and returns the hidden state, `[..., H]`."""
        residual, post_mix, comb_mix, pre_mix = self._unpack(x, streams)
        options: dict[str, Any] = {
            "norm_weight": norm_weight,
            "layer_input_dtype": layer_input_dtype,
            "config": self.config,
        }
        if self.pre_mix == "carried":
            if x is None:
                return _functions.collapse(residual, pre_mix, **options)
            new = _functions.post_collapse(x, residual, post_mix, comb_mix, pre_mix, **options)
            return new.layer_input
        weights = self.fn, self.scale, self.base
        if x is None:
            return _functions.head(residual, *weights, **options)
        return _functions.post_head(x, residual, post_mix, comb_mix, *weights, **options)[1]

    def _first_logits(self) -> list[list[float]]:
        return [] if self.pre_mix == "carried" else super()._first_logits()


def _widen(mix: Any) -> Any:
    """Whatever is not a tensor is left for the functions to take or refuse."""
    return mix.float() if isinstance(mix, Tensor) and mix.dtype is not torch.float32 else mix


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
