"""What lies between two sublayers: one kernel, or as much of one as the submodules there allow."""

from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from slotmap import _torch, mhc
from slotmap.integrations.transformers._families import Family
from slotmap.integrations.transformers._report import step_back
from slotmap.integrations.transformers._stock import Stock, is_zero3_hook
from slotmap.mhc._limits import DTYPES, MAX_HIDDEN, MAX_STREAMS

_CHANGED = "hooked, wrapped or replaced"
_UNSUPPORTED_DTYPE = "not bf16, fp16 or fp32"


class Weights(NamedTuple):
    """What stands in for a hyper-connection, and for the norm after it unless that is None."""

    projection: tuple[Tensor, Tensor, Tensor]  # fn, scale, base
    norm_weight: Tensor | None
    config: mhc.Config


class Entry(NamedTuple):
    """The state at the start of a sublayer."""

    residual: Tensor
    layer_input: Tensor
    post_mix: Tensor
    comb_mix: Tensor | None
    is_normed: bool


def can_stand_in(stock: Stock, module: Any, residual: Tensor) -> bool:
    """Whether `slotmap.mhc` may do the work of `module`'s own `forward`, here and now."""
    if not stock.is_intact():
        cause = f"{stock.cls.__name__}.forward is replaced"
    elif residual.dtype not in DTYPES:
        cause = f"the residual is {residual.dtype}"
    elif not (residual.is_cuda or residual.is_cpu):
        cause = f"the residual is on {residual.device.type}"
    elif residual.shape[-2] > MAX_STREAMS or residual.shape[-1] > MAX_HIDDEN:
        cause = f"the residual has over {MAX_STREAMS} streams or {MAX_HIDDEN} columns"
    elif _torch.is_transformed(residual) or _torch.is_in_forward_mode():
        cause = "torch.func or forward-mode AD is active"
    else:
        return True
    step_back(module, f"modules run without the kernels, since {cause}")
    return False


def connection_weights(family: Family, hc: Any, norm: Any, device: torch.device) -> Weights | None:
    """Reads `hc`, and `norm` if there is one and it can be fused. None if `hc` cannot be."""
    input_norm, projection = hc.input_norm, (hc.fn, hc.scale, hc.base)
    if not _can_project(family, hc, projection, device):
        return None
    norm_weight, norm_eps = None, 0.0
    if norm is not None and _can_fuse_norm(family, norm, device):
        norm_weight, norm_eps = norm.weight, norm.variance_epsilon
    rms_eps = getattr(input_norm, family.rms_eps_name)
    constants = {"rms_eps": rms_eps, "pre_eps": hc.hc_eps, "norm_eps": norm_eps}
    if family.has_comb:  # transformers runs the first round whatever the count
        rounds = max(hc.hc_sinkhorn_iters, 1)
        config = _config(**constants, sinkhorn_eps=hc.hc_eps, sinkhorn_iters=rounds)
    else:
        config = _config(**constants, post_eps=hc.hc_eps, post_multiplier=hc.hc_post_magnitude)
    return Weights(projection, norm_weight, config)


def head_weights(family: Family, head: Any, device: torch.device) -> Weights | None:
    input_norm, projection = head.input_norm, (head.hc_fn, head.hc_scale, head.hc_base)
    if not _can_project(family, head, projection, device):
        return None
    rms_eps = getattr(input_norm, family.rms_eps_name)
    return Weights(projection, None, _config(rms_eps=rms_eps, pre_eps=head.eps))


def boundary_weights(family: Family, hc: Any, norm: Any, device: torch.device) -> Weights | None:
    """None if `hc` has to be called."""
    if family.connection.is_all_that_runs(hc, device):
        return connection_weights(family, hc, norm, device)
    step_back(hc, f"hyper-connections run on their own, since they are {_CHANGED}")
    return None


def enter(family: Family, residual: Tensor, hc: Any, norm: Any) -> Entry:
    """Starts a sublayer from a finished residual."""
    weights = boundary_weights(family, hc, norm, residual.device)
    if weights is None:
        return _call(family, residual, hc)
    projection, norm_weight, config = weights
    new = mhc.pre(residual, *projection, norm_weight=norm_weight, config=config)
    return Entry(residual, new.layer_input, new.post_mix, new.comb_mix, norm_weight is not None)


def cross(family: Family, x: Tensor, entry: Entry, hc: Any, norm: Any) -> Entry:
    """Ends the sublayer whose output is `x`, and starts the next."""
    weights = boundary_weights(family, hc, norm, x.device)
    if weights is None:
        return _call(family, leave(family, x, entry), hc)
    return cross_fused(family, x, entry, weights)


def cross_fused(family: Family, x: Tensor, entry: Entry, weights: Weights) -> Entry:
    projection, norm_weight, config = weights
    inputs = _post_inputs(family, x, entry)
    new = mhc.post_pre(*inputs, *projection, norm_weight=norm_weight, config=config)
    return Entry(new.residual, new.layer_input, new.post_mix, new.comb_mix, norm_weight is not None)


def leave(family: Family, x: Tensor, entry: Entry) -> Tensor:
    """Ends the sublayer whose output is `x`."""
    return mhc.post(*_post_inputs(family, x, entry))


def _call(family: Family, residual: Tensor, hc: Any) -> Entry:
    """A replacement's mixes may have any dtype, and any shape that broadcasts."""
    *tokens, n, _ = residual.shape
    if family.has_comb:
        post_mix, comb_mix, layer_input = hc(residual)
        comb_mix = comb_mix.float().expand(*tokens, n, n)
    else:
        (post_mix, layer_input), comb_mix = hc(residual), None
    return Entry(residual, layer_input, post_mix.float().expand(*tokens, n), comb_mix, False)


def _post_inputs(family: Family, x: Tensor, entry: Entry) -> tuple[Tensor, Tensor, Tensor, Any]:
    residual = entry.residual
    if x.dtype != residual.dtype:
        if family.has_comb:  # these layers let torch promote the residual; HY's keep its dtype
            residual = residual.to(torch.promote_types(x.dtype, residual.dtype))
        x = x.to(residual.dtype)
    return x, residual, entry.post_mix, entry.comb_mix


def _can_project(
    family: Family, module: Any, projection: tuple[Tensor, Tensor, Tensor], device: torch.device
) -> bool:
    fn, scale, base = projection
    if not family.input_norm.is_all_that_runs(module.input_norm, device, is_zero3_hook):
        cause = f"their input_norm is {_CHANGED}"
    elif not (fn.dtype in DTYPES and scale.dtype in DTYPES and base.dtype in DTYPES):
        cause = f"their weights are {_UNSUPPORTED_DTYPE}"
    else:
        return True
    step_back(module, f"modules run without the kernels, since {cause}")
    return False


def _can_fuse_norm(family: Family, norm: Any, device: torch.device) -> bool:
    if not family.norm.is_all_that_runs(norm, device):
        cause = f"they are {_CHANGED}"
    elif norm.weight.dtype not in DTYPES:
        cause = f"their weights are {_UNSUPPORTED_DTYPE}"
    else:
        return True
    step_back(norm, f"norms run on their own, since {cause}")
    return False


_cached_config = lru_cache(mhc.Config)  # checking the fields costs more than an mHC call


def _config(**fields: Any) -> mhc.Config:
    return mhc.Config(**fields) if is_dynamo_compiling() else _cached_config(**fields)
