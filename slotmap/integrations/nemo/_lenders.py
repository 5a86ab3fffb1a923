"""The modules that a kernel stands in for, and how it gets at their weights.

NeMo makes a hyper-connection an FSDP2 unit of its own, whose weights exist only during its call,
and which may cast all that goes in or comes out to fp32. So the streams never pass through it. It
is called for a copy of its few weights, and their gradients go back to it the same way.
"""

from typing import Any

import torch
from torch import Tensor, nn

from slotmap import _torch
from slotmap.integrations._steps import CHANGED, UNSUPPORTED_WEIGHTS
from slotmap.mhc._limits import DTYPES


class Lender:
    """Goes before their class, on a module whose maths was found to be ours."""

    def forward(self, *args: Any, slotmap_anchor: Tensor | None = None, **kwargs: Any) -> Any:
        if slotmap_anchor is None:
            theirs: Any = super()
            return theirs.forward(*args, **kwargs)
        # FSDP2 reduces a unit's gradients when that of its input is ready, so they depend on one.
        weights = self._slotmap_weights(slotmap_anchor.device)
        return tuple(w + slotmap_anchor if w.requires_grad else w.clone() for w in weights)

    def _slotmap_weights(self, device: torch.device) -> tuple[Tensor, ...]:
        raise NotImplementedError

    def _slotmap_constants(self) -> dict[str, Any]:
        """Its fields of `mhc.Config`."""
        raise NotImplementedError


class V4Connection(Lender):
    def _slotmap_weights(self: Any, device: torch.device) -> tuple[Tensor, ...]:
        return self.fn, self.scale, self.base

    def _slotmap_constants(self: Any) -> dict[str, Any]:
        return _constants(self.norm_eps, self.hc_eps, self.hc_sinkhorn_iters)


class V41Connection(V4Connection):
    def _slotmap_constants(self: Any) -> dict[str, Any]:
        return _constants(self.norm_eps, self.eps, self.iterations)


class GlmConnection(Lender):
    def _slotmap_weights(self: Any, device: torch.device) -> tuple[Tensor, ...]:
        return self.fn, *borrow(self._fp32_params, device)

    def _slotmap_constants(self: Any) -> dict[str, Any]:
        return _constants(self.input_norm.eps, self.hc_eps, self.hc_sinkhorn_iters)


class GlmGates(Lender):
    def _slotmap_weights(self: Any, device: torch.device) -> tuple[Tensor, ...]:
        return self.scale, self.base


class GlmInputNorm(Lender):
    """It has no weight to lend."""


class Norm(Lender):
    def _slotmap_weights(self: Any, device: torch.device) -> tuple[Tensor, ...]:
        return (self.weight,)

    def _slotmap_constants(self: Any) -> dict[str, Any]:
        return {"norm_eps": self.eps if hasattr(self, "eps") else self.variance_epsilon}


def borrow(module: Any, device: torch.device) -> tuple[Tensor, ...]:
    """The weights of a module that has no obstacle."""
    if not _torch.has_hooks(module):
        return module._slotmap_weights(device)
    return module(slotmap_anchor=torch.zeros((), device=device, requires_grad=True))


def find_obstacle(module: nn.Module, name: str) -> str | None:
    """The reason why a kernel cannot stand in for `module` and its children, if there is one."""
    for part in module.modules():
        if (
            type(part).forward is not Lender.forward
            or "forward" in part.__dict__
            or _torch.has_hooks(part, _is_fsdp_hook)
        ):
            return f"{name} {CHANGED}"
    if any(weight.dtype not in DTYPES for weight in module.parameters()):
        return UNSUPPORTED_WEIGHTS
    return None


def _is_fsdp_hook(hook: Any) -> bool:
    return getattr(hook, "__module__", "").startswith("torch.distributed.fsdp._fully_shard.")


def _constants(rms_eps: float, eps: float, rounds: int) -> dict[str, Any]:
    rounds = max(rounds, 1)  # NeMo runs the first whatever the count
    return {"rms_eps": rms_eps, "pre_eps": eps, "sinkhorn_eps": eps, "sinkhorn_iters": rounds}
