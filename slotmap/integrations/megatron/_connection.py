"""Our methods for Megatron's `HyperConnectionModule`, whose streams are `[s, b, n * H]`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from slotmap import mhc
from slotmap.integrations._config import config
from slotmap.integrations._coverage import Part
from slotmap.integrations._relay import current_relay
from slotmap.integrations.megatron._limits import refuse_fsdp
from slotmap.integrations.megatron._relay import StackRelay
from slotmap.mhc import _seam


class _Started(NamedTuple):
    """A pre step that the post step before it has done already."""

    step: mhc.PostPre
    stamp: tuple[object, ...]
    pair: Part


class Connection:
    """Goes before their class. The mixes that it returns are fp32, whatever the streams are."""

    _slotmap_pre: Part
    _slotmap_post: Part
    _slotmap_pair: Part  # of this post step and the next pre step

    def _forward_normal(self: Any, hidden_states: Tensor) -> tuple[Tensor, ...]:
        self._slotmap_pre.left_since = None
        relay = current_relay()
        started = relay and relay.take(self, hidden_states)
        if started and started.stamp == _stamp(hidden_states):
            started.pair.left_since = None
            step = started.step
            residual = step.residual
        else:
            arguments = _streams(self, hidden_states), *_weights(self)
            residual, step = _seam.pre_with_residual(*arguments, config=_config(self))
        return step.layer_input, step.comb_mix, step.post_mix, residual.flatten(-2)

    def _forward_with_checkpoint(
        self: Any, hidden_states: Tensor, manager: Any = None, *, checkpoint_fn: Any = None
    ) -> tuple[Tensor, ...]:
        """Their "mhc" recomputation repeats only the collapse, but `pre` reads no more than it."""
        from megatron.core.transformer.hyper_connection import _resolve_mhc_checkpoint

        def pre(*arguments: Any) -> tuple[Tensor, ...]:
            step = mhc.pre(*arguments, config=_config(self))
            return step.layer_input, step.comb_mix, step.post_mix

        self._slotmap_pre.left_since = None
        checkpoint = _resolve_mhc_checkpoint(manager, checkpoint_fn)
        return *checkpoint(pre, _streams(self, hidden_states), *_weights(self)), hidden_states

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
        if training and dropout_prob:
            reason = "dropout draws a mask for each stream"
            self._slotmap_post.left_since = self._slotmap_pair.left_since = reason
            settings = {"dropout_prob": dropout_prob, "training": training, "fused": fused}
            theirs: Any = super()
            return theirs._compute_write(h_res, original_residual, h_post, x, bias, **settings)

        self._slotmap_post.left_since = None
        x = x if bias is None else x + bias
        if original_residual.dtype != torch.float32:  # which takes any `x` as it is
            x = x.to(original_residual.dtype)
        arguments = x, _streams(self, original_residual), h_post, h_res
        relay = current_relay()
        if isinstance(relay, StackRelay):
            self._slotmap_pair.left_since = relay.obstacle_after(self)
            if self._slotmap_pair.left_since is None:
                return _post_pre(self, relay, arguments)
        return mhc.post(*arguments).flatten(-2)

    def apply_h_res(self: Any, h_res: Tensor, residual: Tensor) -> Tensor:
        """The part of their post step with dropout that has no mask. Theirs widens the streams."""
        if self.config.mhc_keep_mappings_in_fp32:  # then they are to be wide
            theirs: Any = super()
            return theirs.apply_h_res(h_res, residual)
        streams = _streams(self, residual)
        no_output, no_mix = torch.zeros_like(streams[..., 0, :]), torch.zeros_like(h_res[..., 0])
        return mhc.post(no_output, streams, no_mix, h_res).flatten(-2)


def _post_pre(
    module: Any, relay: StackRelay, arguments: tuple[Tensor, Tensor, Tensor, Tensor]
) -> Tensor:
    from megatron.core.utils import make_viewless_tensor

    successor, pair = relay.successors[module], module._slotmap_pair
    # Their layers enable gradients for the post step, even in a pass that records none.
    with torch.set_grad_enabled(torch.is_grad_enabled() and relay.records_gradients):
        step = mhc.post_pre(*arguments, *_weights(successor), config=_config(successor))
        # A layer would do this itself to a view, and the successor would get another tensor.
        streams = step.residual.flatten(-2)
        streams = make_viewless_tensor(streams, streams.requires_grad, keep_graph=True)
        pair.left_since = "the streams changed between the two"  # until the successor takes them
        relay.hand(successor, streams, _Started(step, _stamp(streams), pair))
    return streams


def _stamp(streams: Tensor) -> tuple[object, ...]:
    """It changes at a reentrant checkpoint's edge, which passes on the very same tensor."""
    return streams.grad_fn, torch.is_grad_enabled()


def _streams(module: Any, flat: Tensor) -> Tensor:
    return flat.unflatten(-1, (module.n, -1))


def _weights(module: Any) -> tuple[Tensor, Tensor, Tensor]:
    """`fn`, `scale` and `base`. Their overlapped gathers may not have been awaited by a hook."""
    from megatron.core.utils import ensure_params_ready

    fn, base = module.mapping_proj.weight, module.bias
    alphas = module.alpha_pre, module.alpha_post, module.alpha_res
    refuse_fsdp(module, fn)
    ensure_params_ready((*alphas, base, fn))
    return fn, torch.cat(alphas), base


def _config(module: Any) -> mhc.Config:
    return config(
        rms_eps=module.norm_eps,
        rms_eps_outside=not module.config.mhc_norm_eps_inside_sqrt,
        pre_eps=module.compute_h_eps,
        sinkhorn_eps=module.sinkhorn_eps,
        sinkhorn_iters=module.sinkhorn_iterations,
    )
