"""`slotmap.mhc` in the shapes of SGLang's functions for DeepSeek-V4, GLM, ERNIE and Xing.

The parameters are SGLang's, and the plugin checks them against its source. Its kernels' `post_mix`
is `[tokens, n, 1]`. `n_splits` and `n_splits_pre` tune those kernels, and mean nothing to ours.
"""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from slotmap import mhc
from slotmap.integrations import _config
from slotmap.integrations.sglang import _fp8

Tensors = tuple[Tensor, ...]


def make_config(*constants: Any, norm_eps: float | None = None, **variant: Any) -> mhc.Config:
    """SGLang's constants come in `Config`'s order, and `norm_eps` is None if there is no norm.

    The weights are not static: `hc_pre` and Xing's first call compute theirs just ahead of us.
    Only two-batch overlap runs long kernels beside ours: an all-reduce is on our own stream.
    """
    from sglang.srt.layers.moe.utils import is_tbo_enabled

    if norm_eps is not None:
        variant["norm_eps"] = norm_eps
    return _config.config(*constants, **variant, shares_gpu=is_tbo_enabled())


def layer_config(
    rms_eps: float, hc_eps: float, sinkhorn_iters: int, norm_eps: float | None = None
) -> mhc.Config:
    """DeepSeek's and GLM's layers have one epsilon for pre and Sinkhorn, and double `post`."""
    return make_config(rms_eps, hc_eps, hc_eps, 2.0, sinkhorn_iters, norm_eps=norm_eps)


def is_deterministic() -> bool:
    """A row's bits must then not depend on its batch, and so neither may the choice of kernels."""
    from sglang.srt.batch_invariant_ops.batch_invariant_ops import is_batch_invariant_mode_enabled

    return is_batch_invariant_mode_enabled()


def gain_and_eps(norm: Any) -> tuple[Tensor | None, float | None]:
    return (None, None) if norm is None else (norm.weight, norm.variance_epsilon)


def _all_reduce_memory() -> AbstractContextManager[Any]:
    """A MoE writes its output over the layer input, and NCCL reduces it faster in this pool."""
    from sglang.srt.distributed.device_communicators.pynccl_allocator import use_symmetric_memory
    from sglang.srt.layers.dp_attention import is_allocation_symmetric
    from sglang.srt.runtime_context import get_parallel

    return use_symmetric_memory(get_parallel().tp_group, disabled=not is_allocation_symmetric())


def _pre(residual: Tensor, weights: Tensors, gain: Tensor | None, config: mhc.Config) -> mhc.Pre:
    copy = _fp8.prepare(residual, gain)
    with _all_reduce_memory():
        new = mhc.pre(residual, *weights, norm_weight=gain, fp8_out=copy, config=config)
    _fp8.offer(new.layer_input)
    return new


def _post_pre(
    inputs: Tensors, weights: Tensors, gain: Tensor | None, config: mhc.Config
) -> mhc.PostPre:
    out = torch.empty_like(inputs[1])  # the new residual is large, and is never all-reduced
    copy = _fp8.prepare(out, gain)
    with _all_reduce_memory():
        new = mhc.post_pre(
            *inputs, *weights, norm_weight=gain, out=out, fp8_out=copy, config=config
        )
    _fp8.offer(new.layer_input)
    return new


def pre(
    residual: Tensor,
    fn: Tensor,
    hc_scale: Tensor,
    hc_base: Tensor,
    rms_eps: float,
    hc_pre_eps: float,
    hc_sinkhorn_eps: float,
    hc_post_mult_value: float,
    sinkhorn_repeat: int,
    n_splits: int = 1,
    n_splits_pre: int = 32,
    *,
    norm_weight: Tensor | None = None,
    norm_eps: float | None = None,
    eps_outside_sqrt: bool = False,
) -> Tensors:
    constants = rms_eps, hc_pre_eps, hc_sinkhorn_eps, hc_post_mult_value, sinkhorn_repeat
    config = make_config(*constants, norm_eps=norm_eps, rms_eps_outside=eps_outside_sqrt)
    new = _pre(residual, (fn, hc_scale, hc_base), norm_weight, config)
    return new.post_mix.unsqueeze(-1), new.comb_mix, new.layer_input


def pre_on_any_backend(
    residual: Tensor,
    fn: Tensor,
    hc_scale: Tensor,
    hc_base: Tensor,
    rms_eps: float,
    hc_pre_eps: float,
    hc_sinkhorn_eps: float,
    hc_post_mult_value: float,
    sinkhorn_repeat: int,
    norm_weight: Tensor | None = None,
    norm_eps: float | None = None,
    n_splits_pre: int = 32,
) -> tuple[Tensor | bool, ...]:
    """The last result says whether the layer input is normalized."""
    constants = rms_eps, hc_pre_eps, hc_sinkhorn_eps, hc_post_mult_value, sinkhorn_repeat
    results = pre(
        residual, fn, hc_scale, hc_base, *constants, norm_weight=norm_weight, norm_eps=norm_eps
    )
    return *results, norm_weight is not None


def post(x: Tensor, residual: Tensor, post_layer_mix: Tensor, comb_res_mix: Tensor) -> Tensor:
    return mhc.post(x, residual, post_layer_mix, comb_res_mix)


def post_pre(
    x: Tensor,
    residual: Tensor,
    post_layer_mix: Tensor,
    comb_res_mix: Tensor,
    fn: Tensor,
    hc_scale: Tensor,
    hc_base: Tensor,
    rms_eps: float,
    hc_pre_eps: float,
    hc_sinkhorn_eps: float,
    hc_post_mult_value: float,
    sinkhorn_repeat: int,
    *,
    norm_weight: Tensor | None = None,
    norm_eps: float | None = None,
) -> Tensors:
    config = make_config(
        rms_eps, hc_pre_eps, hc_sinkhorn_eps, hc_post_mult_value, sinkhorn_repeat, norm_eps=norm_eps
    )
    inputs = x, residual, post_layer_mix, comb_res_mix
    new = _post_pre(inputs, (fn, hc_scale, hc_base), norm_weight, config)
    return new.residual, new.post_mix.unsqueeze(-1), new.comb_mix, new.layer_input


def head(
    x: Tensor,
    hc_fn: Tensor,
    hc_scale: Tensor,
    hc_base: Tensor,
    norm_eps: float,
    hc_eps: float,
    eps_outside_sqrt: bool = False,
) -> Tensor:
    """This `norm_eps` is the projection's."""
    config = make_config(norm_eps, hc_eps, rms_eps_outside=eps_outside_sqrt)
    return mhc.head(x, hc_fn, hc_scale, hc_base, config=config)


def dspark_head(
    x: Tensor, hc_fn: Tensor, hc_scale: Tensor, hc_base: Tensor, *, norm_eps: float, hc_eps: float
) -> Tensor:
    return head(x, hc_fn, hc_scale, hc_base, norm_eps, hc_eps)


def nextn_head(self: Any, x: Tensor, hc_fn: Tensor, hc_scale: Tensor, hc_base: Tensor) -> Tensor:
    return head(x, hc_fn, hc_scale, hc_base, self.rms_norm_eps, self.hc_eps)


def deepseek_pre(
    self: Any,
    x: Tensor,
    hc_fn: Tensor,
    hc_scale: Tensor,
    hc_base: Tensor,
    norm: Any = None,
    forward_batch: Any = None,
) -> tuple[Tensor | bool, ...]:
    gain, norm_eps = gain_and_eps(norm)
    config = layer_config(self.rms_norm_eps, self.hc_eps, self.hc_sinkhorn_iters, norm_eps)
    new = _pre(x, (hc_fn, hc_scale, hc_base), gain, config)
    return new.layer_input, new.post_mix, new.comb_mix, gain is not None


def deepseek_post(cfg: Any, x: Tensor, residual: Tensor, post_mix: Tensor, comb: Tensor) -> Tensor:
    return mhc.post(x, residual, post_mix, comb)


def glm_post_pre(
    self: Any,
    hidden_states: Tensor,
    residual: Tensor,
    h_res: Tensor,
    h_post: Tensor,
    out_norm_weight: Tensor | None,
    out_norm_eps: float | None,
) -> tuple[Tensor | bool, ...]:
    """SGLang fuses only up to 16 tokens. Ours has the bits of the unfused calls at any number."""
    model, streams = self.config, (self.config.hc_mult, -1)
    new = _post_pre(
        (hidden_states, residual.unflatten(1, streams), h_post, h_res.unflatten(1, streams)),
        (self.hc_ffn_fn, self.hc_ffn_scale, self.hc_ffn_base),
        out_norm_weight,
        layer_config(model.rms_norm_eps, model.hc_eps, model.hc_sinkhorn_iters, out_norm_eps),
    )
    flat = new.residual.flatten(1), new.comb_mix.flatten(1)
    return new.layer_input, *flat, new.post_mix, out_norm_weight is not None


def xing_pre(
    self: Any, hidden_states: Tensor, out_norm_weight: Tensor | None, out_norm_eps: float | None
) -> tuple[Tensor | bool, ...]:
    """Saves the launch with which SGLang transposes comb."""
    if not self._finalized:
        self.finalize()
    constants = self.norm_eps, self.pre_eps, self.pre_eps, self.post_mult_value
    new = _pre(
        hidden_states.unflatten(1, (self.n, self.hidden_size)),
        (self.fn_fp32, self.scale_fp32, self.base_fp32),
        out_norm_weight,
        make_config(
            *constants, self.sinkhorn_iterations, norm_eps=out_norm_eps, transpose_comb=True
        ),
    )
    return new.layer_input, new.comb_mix.flatten(1), new.post_mix, out_norm_weight is not None
