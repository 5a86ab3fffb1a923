"""Our methods for Megatron's `HyperConnectionModule`, whose streams are `[s, b, n * H]`."""

from typing import Any

import torch
from torch import Tensor

from slotmap import mhc
from slotmap.integrations._config import config
from slotmap.integrations._coverage import Part
from slotmap.integrations.megatron._limits import refuse_fsdp


class Connection:
    """Goes before their class. The mixes that it returns are fp32, whatever the streams are."""

    _slotmap_pre: Part
    _slotmap_post: Part

    def _forward_normal(self: Any, hidden_states: Tensor) -> tuple[Tensor, ...]:
        step = _read(self, mhc.pre, hidden_states)
        return step.layer_input, step.comb_mix, step.post_mix, hidden_states

    # Their "mhc" recomputation calls these two instead, and repeats only the second.
    def compute_mappings(self: Any, x: Tensor) -> tuple[Tensor, ...]:
        mixes = _read(self, mhc.coefficients, x)
        return mixes.pre_mix, mixes.post_mix, mixes.comb_mix

    def aggregate(self: Any, x: Tensor, h_pre: Tensor) -> Tensor:
        return mhc.collapse(x.unflatten(-1, (self.n, -1)), h_pre)

    def _compute_write(
        self: Any,
        h_res: Tensor,
        original_residual: Tensor,
        h_post: Tensor,
        x: Tensor,
        bias: Tensor | None,
        *,
        dropout_prob: float,
        training: bool,
        fused: bool,
    ) -> Tensor:
        dtype = original_residual.dtype
        if training and dropout_prob:
            self._slotmap_post.left_since = "dropout draws a mask for each stream"
            if not self.config.mhc_keep_mappings_in_fp32:  # or it would widen the streams
                h_res, h_post = h_res.to(dtype), h_post.to(dtype)
            settings = {"dropout_prob": dropout_prob, "training": training, "fused": fused}
            theirs: Any = super()
            return theirs._compute_write(h_res, original_residual, h_post, x, bias, **settings)
        self._slotmap_post.left_since = None
        x = x if bias is None else x + bias
        residual = original_residual.unflatten(-1, (self.n, -1))
        return mhc.post(x.to(dtype), residual, h_post, h_res).flatten(-2)


def _read(module: Any, function: Any, streams: Tensor) -> Any:
    from megatron.core.utils import ensure_params_ready

    fn = module.mapping_proj.weight
    refuse_fsdp(module, fn)
    ensure_params_ready((fn,))  # `mapping_proj` is never called, so no hook awaits its gather
    module._slotmap_pre.left_since = None
    constants = config(
        rms_eps=module.norm_eps,
        rms_eps_outside=not module.config.mhc_norm_eps_inside_sqrt,
        pre_eps=module.compute_h_eps,
        sinkhorn_eps=module.sinkhorn_eps,
        sinkhorn_iters=module.sinkhorn_iterations,
    )
    scale = torch.cat((module.alpha_pre, module.alpha_post, module.alpha_res))
    return function(streams.unflatten(-1, (module.n, -1)), fn, scale, module.bias, config=constants)
