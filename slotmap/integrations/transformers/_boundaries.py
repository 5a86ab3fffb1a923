"""What lies between two sublayers: one kernel, or as much of one as the submodules there allow."""

from typing import Any

import torch
from torch import Tensor

from slotmap import _torch
from slotmap.integrations import _steps
from slotmap.integrations._coverage import PAIR
from slotmap.integrations._steps import CHANGED, UNSUPPORTED_WEIGHTS, Entry, Weights, make_config
from slotmap.integrations._tally import count_left
from slotmap.integrations.transformers._families import Family
from slotmap.integrations.transformers._stock import Stock, is_recorder, is_zero3_hook
from slotmap.mhc._limits import DTYPES


def step_back(reason: str, *kinds: str) -> None:
    count_left("transformers", reason, *kinds)


def find_obstacle(stock: Stock, residual: Tensor) -> str | None:
    """The reason why `slotmap.mhc` may not do the work of this class's `forward`, if any."""
    if not stock.is_intact():
        return f"{stock.cls.__name__}.forward is replaced"
    return _steps.find_obstacle(residual)


def projection_obstacle(
    family: Family, module: Any, projection: tuple[Tensor, ...], device: torch.device
) -> str | None:
    fn, scale, base = projection
    if not family.input_norm.is_all_that_runs(module.input_norm, device, is_zero3_hook):
        return f"an input_norm is {CHANGED}"
    if not (fn.dtype in DTYPES and scale.dtype in DTYPES and base.dtype in DTYPES):
        return UNSUPPORTED_WEIGHTS
    return None


def norm_obstacle(family: Family, norm: Any, device: torch.device) -> str | None:
    if not family.norm.is_all_that_runs(norm, device):
        return f"they are {CHANGED}"
    return None if norm.weight.dtype in DTYPES else UNSUPPORTED_WEIGHTS


def connection_weights(family: Family, hc: Any, projection: Any, norm: Any = None) -> Weights:
    gain, norm_eps = (None, 0.0) if norm is None else (norm.weight, norm.variance_epsilon)
    rms_eps = getattr(hc.input_norm, family.rms_eps_name)
    constants = {"rms_eps": rms_eps, "pre_eps": hc.hc_eps, "norm_eps": norm_eps}
    if family.has_comb:  # transformers runs the first round whatever the count
        rounds = max(hc.hc_sinkhorn_iters, 1)
        config = make_config(**constants, sinkhorn_eps=hc.hc_eps, sinkhorn_iters=rounds)
    else:
        config = make_config(**constants, post_eps=hc.hc_eps, post_multiplier=hc.hc_post_magnitude)
    return Weights(projection, gain, config)


def boundary_weights(family: Family, hc: Any, norm: Any, device: torch.device) -> Weights | str:
    """With the weight of `norm` if that can be fused. Or the reason why `hc` has to be called."""
    if not family.connection.is_all_that_runs(hc, device):
        return f"a hyper-connection is {CHANGED}"
    projection = hc.fn, hc.scale, hc.base
    if (reason := projection_obstacle(family, hc, projection, device)) is not None:
        return reason
    fused_norm = norm if norm_obstacle(family, norm, device) is None else None
    return connection_weights(family, hc, projection, fused_norm)


def attention_weights(family: Family, layer: Any, residual: Tensor) -> Weights | str:
    """Under autocast, transformers' attention only projects its input, so it may get it rounded.

    Not so the MLP, whose router and experts read it in fp32.
    """
    device, attention = residual.device, layer.self_attn
    weights = boundary_weights(family, layer.attn_hc, layer.input_layernorm, device)
    if (
        residual.dtype == torch.float32
        and torch.is_autocast_enabled(device.type)
        and not isinstance(weights, str)
        and weights.norm_weight is not None
        and type(attention).__module__ == family.layer.cls.__module__
        and "forward" not in attention.__dict__
        and not _torch.has_hooks(attention, is_recorder)
    ):
        return Weights(*weights[:3], torch.get_autocast_dtype(device.type))
    return weights


def enter(family: Family, residual: Tensor, layer: Any) -> Entry:
    """Starts a layer's attention from a finished residual."""
    weights = attention_weights(family, layer, residual)
    if isinstance(weights, str):
        return _call(family, residual, layer.attn_hc)
    return _steps.enter(residual, weights)


def cross(family: Family, x: Tensor, entry: Entry, hc: Any, norm: Any) -> Entry:
    """Ends the sublayer whose output is `x`, and starts the next."""
    weights = boundary_weights(family, hc, norm, x.device)
    if isinstance(weights, str):
        step_back(weights, PAIR)
        return _call(family, leave(family, x, entry), hc)
    return cross_fused(family, x, entry, weights)


def cross_fused(family: Family, x: Tensor, entry: Entry, weights: Weights) -> Entry:
    return _steps.cross(x, _promoted(family, entry, x), weights)


def leave(family: Family, x: Tensor, entry: Entry) -> Tensor:
    """Ends the sublayer whose output is `x`."""
    return _steps.leave(x, _promoted(family, entry, x))


def _call(family: Family, residual: Tensor, hc: Any) -> Entry:
    """A replacement's mixes may have any dtype, and any shape that broadcasts."""
    *tokens, n, _ = residual.shape
    if family.has_comb:
        post_mix, comb_mix, layer_input = hc(residual)
        comb_mix = comb_mix.float().expand(*tokens, n, n)
    else:
        (post_mix, layer_input), comb_mix = hc(residual), None
    return Entry(residual, False, layer_input, post_mix.float().expand(*tokens, n), comb_mix)


def _promoted(family: Family, entry: Entry, x: Tensor) -> Entry:
    """HY's layers keep the residual's dtype."""
    return _steps.promoted(entry, x) if family.has_comb else entry
