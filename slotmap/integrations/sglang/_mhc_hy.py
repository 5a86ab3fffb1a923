"""`slotmap.mhc` in the shapes of SGLang's functions for HY-V4 and HY-V4-Flash, which have no comb.

HY-V4's methods are replaced, and not the kernels below them: the methods catch any error from a
kernel, and go on in plain torch.
"""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from slotmap import mhc
from slotmap.integrations.sglang._mhc_v4 import Tensors, gain_and_eps, is_deterministic, make_config

# SGLang norms a sublayer's output in its one pass, where we need another launch. On Hopper that
# makes us the slower up to about 1,000 tokens, as `benchmarks.mhc.hy_flash` shows.
FEWEST_TOKENS_WITH_OUTPUT_NORM = 2048


def _config(magnitude: float, rms_eps: float, hc_eps: float, norm_eps: float | None) -> mhc.Config:
    return make_config(
        rms_eps, hc_eps, post_multiplier=magnitude, post_eps=hc_eps, norm_eps=norm_eps
    )


def _arguments(layer: Any, norm: Any) -> dict[str, Any]:
    gates, (gain, norm_eps) = layer.hc_pre, gain_and_eps(norm)
    return {
        "fn": gates.hc_fn.weight,
        "scale": gates.hc_scale,
        "base": gates.hc_base,
        "norm_weight": gain,
        "config": _config(gates.magnitude, gates.rms_norm_eps, gates.hc_eps, norm_eps),
    }


def pre(self: Any, hidden_states: Tensor, norm: Any = None) -> Tensors:
    new = mhc.pre(hidden_states, **_arguments(self, norm))
    return new.layer_input, new.post_mix, hidden_states


def post(output: Tensor, residual: Tensor, post: Tensor) -> Tensor:
    return mhc.post(output, residual, post, None)


def post_pre(output: Tensor, residual: Tensor, post: Tensor, next_layer: Any, norm: Any) -> Tensors:
    new = mhc.post_pre(output, residual, post, None, **_arguments(next_layer, norm))
    return new.layer_input, new.post_mix, new.residual


def head(self: Any, hidden_states: Tensor, norm: Any = None) -> Tensor:
    gain, norm_eps = gain_and_eps(norm)
    config = make_config(self.config.rms_norm_eps, self.config.hc_eps, norm_eps=norm_eps)
    weights = self.hc_head_fn.weight, self.hc_head_scale, self.hc_head_base
    return mhc.head(hidden_states, *weights, norm_weight=gain, config=config)


def faster_flash_boundary(
    original: Callable[..., Tensors], output: Any, residual: Tensor, *args: Any, **kwargs: Any
) -> Tensors:
    is_slower = (
        kwargs.get("out_norm_weight") is not None and len(residual) < FEWEST_TOKENS_WITH_OUTPUT_NORM
    )
    boundary = original if is_slower and not is_deterministic() else flash_boundary
    return boundary(output, residual, *args, **kwargs)


def flash_boundary(
    output: Tensor | None,
    residual: Tensor,
    post: Tensor | None,
    hc_fn: Tensor,
    hc_scale: Tensor,
    hc_base: Tensor,
    magnitude: float,
    norm_eps: float,
    hc_eps: float,
    rms_weight: Tensor,
    rms_eps: float,
    out_norm_weight: Tensor | None,
    out_norm_eps: float,
    single_pass: bool,
) -> Tensors:
    """Here `norm_eps` is the projection's, and `rms_eps` the layer input's.

    `out_norm_weight` is the gain of an RMSNorm that the sublayer has left undone on its `output`.
    """
    weights, config = (hc_fn, hc_scale, hc_base), _config(magnitude, norm_eps, hc_eps, rms_eps)
    if output is None:
        first = mhc.pre(residual, *weights, norm_weight=rms_weight, config=config)
        return residual, first.layer_input, first.post_mix
    if post is None:
        raise TypeError("hy4_ihc_post_pre_norm: post must be a tensor when output is one, got None")
    if out_norm_weight is not None:
        output = F.rms_norm(output, output.shape[-1:], out_norm_weight, out_norm_eps)
    new = mhc.post_pre(
        output, residual, post, None, *weights, norm_weight=rms_weight, config=config
    )
    return new.residual, new.layer_input, new.post_mix
