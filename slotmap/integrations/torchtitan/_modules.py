"""torchtitan's three mHC modules, with its parameters and our `forward`."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torchtitan.models.deepseek_v4 import mhc as theirs

from slotmap import mhc
from slotmap.mhc import _seam

# Their block keeps the residual itself, so the one that `pre` hands on travels with the comb.
_HANDED = "_slotmap_residual"


class HcPre(theirs.HcPre):
    @dataclass(kw_only=True, slots=True)
    class Config(theirs.HcPre.Config):
        pass

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self._constants = mhc.Config(
            rms_eps=config.norm_eps,
            pre_eps=config.eps,
            sinkhorn_eps=config.eps,
            sinkhorn_iters=config.sinkhorn_iters,
        )

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        weights = self.hc_fn, self.hc_scale, self.hc_base
        residual, step = _seam.pre_with_residual(x, *weights, config=self._constants)
        if residual is not x:
            setattr(step.comb_mix, _HANDED, (x, residual))
        return step.layer_input, step.post_mix, step.comb_mix


class HcPost(theirs.HcPost):
    @dataclass(kw_only=True, slots=True)
    class Config(theirs.HcPost.Config):
        pass

    def forward(self, x: Tensor, residual: Tensor, post: Tensor, comb: Tensor) -> Tensor:
        if hasattr(comb, _HANDED):
            source, handed = vars(comb).pop(_HANDED)  # or a saved comb would keep it alive
            residual = handed if residual is source else residual
        if residual.dtype != x.dtype:
            residual = residual.to(torch.float32)
        return mhc.post(x, residual, post, comb).to(x.dtype)


class HcHead(theirs.HcHead):
    @dataclass(kw_only=True, slots=True)
    class Config(theirs.HcHead.Config):
        pass

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self._constants = mhc.Config(rms_eps=config.norm_eps, pre_eps=config.eps)

    def forward(self, x: Tensor) -> Tensor:
        return mhc.head(x, self.hc_fn, self.hc_scale, self.hc_base, config=self._constants)
