"""The constants of an mHC layer."""

import math
from dataclasses import dataclass, field, fields
from typing import Any, get_args

import numpy as np
import torch.distributed as dist

from slotmap import _C

_MAX_FLOAT32 = 3.4e38


def _number(default: float | None, low: float = 0, high: float = _MAX_FLOAT32) -> Any:
    return field(default=default, metadata={"range": (low, high)})


class _Cache:
    """A slot, so that `vars(config)` holds the fields alone."""

    __slots__ = ("_packed",)


@dataclass(frozen=True)
class Config(_Cache):
    """The constants of an mHC layer. All are run-time values: none needs a kernel of its own.

    Args:
        static_weights: A promise that no kernel still in flight writes `fn`, `scale`, `base` or
            `norm_weight`, which lets our kernel read them before the one ahead of it has ended.
        shares_gpu: Long kernels of other streams may hold SMs meanwhile, as NCCL's do. No call
            then takes a kernel that needs part of the GPU to itself. It changes no bits. None is
            true whenever `torch.distributed` is initialized with several ranks.
        rms_eps_outside: Divides the projection by `sqrt(mean square) + rms_eps`.
        post_eps: Is added to `post_mix`.
        transpose_comb: Returns `comb_mix` transposed, for a model that applies it so.
        softmax_eps: Is added to comb after its softmax. None is `sinkhorn_eps`.
        comb_min: Clamps comb's logits from below, unless it is None.
        comb_max: Clamps them from above.
        static_inputs: A promise that nothing overwrites `x`, `projection_input`, the old residual
            or the incoming mixes before the side stream is joined, which may then read them. It
            changes no bits.
    """

    # A new field goes last, and its default is what older pickles and exported programs get. The
    # kernels take each by name, through SLOTMAP_MHC_CONFIG in csrc/mhc/common/params.h.
    rms_eps: float = _number(1e-6)
    pre_eps: float = _number(1e-6)
    sinkhorn_eps: float = _number(1e-6)
    post_multiplier: float = _number(2.0, low=-_MAX_FLOAT32)
    sinkhorn_iters: int = _number(20, 1, 10_000)
    norm_eps: float = _number(1e-6)
    static_weights: bool = False
    shares_gpu: bool | None = None
    rms_eps_outside: bool = False
    post_eps: float = _number(0.0)
    transpose_comb: bool = False
    softmax_eps: float | None = _number(None)
    comb_min: float | None = _number(None, low=-_MAX_FLOAT32)
    comb_max: float | None = _number(None, low=-_MAX_FLOAT32)
    static_inputs: bool = False

    def __post_init__(self) -> None:
        for name, kind, (low, high) in _RULES:
            value = getattr(self, name)
            if value is None and name in OPTIONAL_FIELDS:
                continue
            if isinstance(value, np.generic):
                object.__setattr__(self, name, value := value.item())
            accepted = (float, int) if kind is float else kind
            if not isinstance(value, accepted) or isinstance(value, bool) != (kind is bool):
                wanted, got = kind.__name__ + " or None" * (name in OPTIONAL_FIELDS), type(value)
                raise TypeError(f"mhc.Config: {name} must be of type {wanted}, got {got.__name__}")
            if not low <= value <= high:
                raise ValueError(f"mhc.Config: {name} must be from {low} to {high}, got {value}")
        if (
            self.comb_min is not None
            and self.comb_max is not None
            and self.comb_min > self.comb_max
        ):
            raise ValueError(
                f"mhc.Config: comb_min must be at most comb_max, {self.comb_max}, "
                f"got {self.comb_min}"
            )

    def __getstate__(self) -> dict[str, Any]:
        return dict(vars(self))  # without the cache

    def __setstate__(self, state: dict[str, Any]) -> None:
        Config.__init__(self, **state)  # a file's values are checked like any others


# The type of each field, less None.
FIELD_TYPES: dict[str, Any] = {f.name: (*get_args(f.type), f.type)[0] for f in fields(Config)}
OPTIONAL_FIELDS = tuple(f.name for f in fields(Config) if f.default is None)
_RULES: list[Any] = [
    (f.name, FIELD_TYPES[f.name], f.metadata.get("range", (0, 1))) for f in fields(Config)
]
_HAS_DISTRIBUTED = dist.is_available()

DEFAULT_CONFIG = Config()


def softmax_eps(config: Config) -> float:
    return config.sinkhorn_eps if config.softmax_eps is None else config.softmax_eps


def pack(config: Any) -> bytes:
    """The extension's struct for a call that runs now: a process group may come or go."""
    shares_gpu = config.shares_gpu
    if shares_gpu is None:
        shares_gpu = _HAS_DISTRIBUTED and dist.is_initialized() and dist.get_world_size() > 1
    try:
        return config._packed[shares_gpu]
    except AttributeError:
        object.__setattr__(config, "_packed", (_struct(config, False), _struct(config, True)))
        return config._packed[shares_gpu]


def _struct(config: Config, shares_gpu: bool) -> bytes:
    resolved = {
        "shares_gpu": shares_gpu,
        "softmax_eps": softmax_eps(config),
        "comb_min": -math.inf if config.comb_min is None else config.comb_min,
        "comb_max": math.inf if config.comb_max is None else config.comb_max,
    }
    return _C.mhc_pack_config({name: getattr(config, name) for name in FIELD_TYPES} | resolved)
