"""The mHC calls around a sublayer, for a patch that runs a whole layer itself."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from slotmap import _torch, mhc
from slotmap.integrations._config import config
from slotmap.integrations._coverage import HEAD, PAIR, POST, PRE
from slotmap.integrations._tally import count_fused
from slotmap.mhc import _seam
from slotmap.mhc._limits import DTYPES, MAX_HIDDEN, MAX_STREAMS

CHANGED = "hooked, wrapped or replaced"
UNSUPPORTED_WEIGHTS = "their weights are not bf16, fp16 or fp32"


class Weights(NamedTuple):
    """What stands in for a hyper-connection, and for the norm after it unless that is None."""

    projection: tuple[Tensor, ...]  # fn, scale, base
    norm_weight: Tensor | None
    config: mhc.Config
    layer_input_dtype: torch.dtype | None = None

    def keywords(self) -> dict[str, Any]:
        dtype = self.layer_input_dtype
        return {"norm_weight": self.norm_weight, "layer_input_dtype": dtype, "config": self.config}


class Entry(NamedTuple):
    """The state at the start of a sublayer."""

    residual: Tensor
    is_normed: bool
    layer_input: Tensor
    post_mix: Tensor
    comb_mix: Tensor | None
    pre_mix: Any = None  # the new one, for a model that carries it to the next sublayer


def find_obstacle(residual: Tensor) -> str | None:
    """The reason why `slotmap.mhc` cannot take this residual here and now, if there is one."""
    if residual.dtype not in DTYPES:
        return f"the residual is {residual.dtype}"
    if not (residual.is_cuda or residual.is_cpu):
        return f"the residual is on {residual.device.type}"
    if residual.shape[-2] > MAX_STREAMS or residual.shape[-1] > MAX_HIDDEN:
        return f"the residual has over {MAX_STREAMS} streams or {MAX_HIDDEN} columns"
    if _torch.is_transformed(residual) or _torch.is_in_forward_mode():
        return "torch.func or forward-mode AD is active"
    return None


def enter(residual: Tensor, weights: Weights, pre_mix: Tensor | str = "own") -> Entry:
    """Starts a sublayer from a finished residual."""
    count_fused(PRE)
    inputs = residual, *weights.projection
    residual, new = _seam.pre_with_residual(*inputs, pre_mix=pre_mix, **weights.keywords())
    return Entry(residual, weights.norm_weight is not None, *new)


def cross(x: Tensor, entry: Entry, weights: Weights, pre_mix: Tensor | str = "own") -> Entry:
    """Ends the sublayer whose output is `x`, and starts the next."""
    count_fused(POST, PRE, PAIR)
    inputs = *_post_inputs(x, entry), *weights.projection
    new = mhc.post_pre(*inputs, pre_mix=pre_mix, **weights.keywords())
    return Entry(new.residual, weights.norm_weight is not None, *new[1:5])


def leave(x: Tensor, entry: Entry) -> Tensor:
    """Ends the sublayer whose output is `x`."""
    count_fused(POST)
    return mhc.post(*_post_inputs(x, entry))


def head(residual: Tensor, weights: Weights) -> Tensor:
    count_fused(HEAD)
    return mhc.head(residual, *weights.projection, config=weights.config)


def promoted(entry: Entry, x: Tensor) -> Entry:
    """For a layer that lets torch promote its residual to the dtype of a wider `x`."""
    if x.dtype == entry.residual.dtype:
        return entry
    dtype = torch.promote_types(x.dtype, entry.residual.dtype)
    return Entry(entry.residual.to(dtype), *entry[1:])


def _post_inputs(x: Tensor, entry: Entry) -> tuple[Tensor, Tensor, Tensor, Any]:
    residual = entry.residual
    is_narrower = residual.dtype == torch.float32 and x.dtype in DTYPES  # which the kernels take
    if x.dtype != residual.dtype and not is_narrower:
        x = x.to(residual.dtype)
    return x, residual, entry.post_mix, entry.comb_mix


def make_config(**fields: Any) -> mhc.Config:
    """Checking the fields costs more than an mHC call, but Dynamo cannot trace a cache."""
    return mhc.Config(**fields) if is_dynamo_compiling() else config(**fields)
