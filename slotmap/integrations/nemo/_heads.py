"""What ends the streams in NeMo's models: V4's learned head, and V4.1's last collapse."""

from typing import Any

from torch import Tensor

from slotmap import mhc
from slotmap.integrations import _steps
from slotmap.integrations._coverage import HEAD
from slotmap.integrations._tally import count_fused, count_left
from slotmap.mhc._limits import DTYPES


class V4Head:
    """Goes before their class. It is still called, with its hooks and as its FSDP2 unit."""

    _slotmap_verdict: str | None = None  # the reason to leave it for good

    def forward(self: Any, x: Tensor) -> Tensor:
        projection = self.hc_fn, self.hc_scale, self.hc_base
        reason = self._slotmap_verdict or _steps.find_obstacle(x)
        if reason is None and any(weight.dtype not in DTYPES for weight in projection):
            reason = _steps.UNSUPPORTED_WEIGHTS
        if reason is None:
            config = _steps.make_config(rms_eps=self.norm_eps, pre_eps=self.eps)
            return _steps.head(x, _steps.Weights(projection, None, config))
        count_left("nemo", reason, HEAD)
        theirs: Any = super()
        return theirs.forward(x)


class V41Head:
    """Goes before their hyper-connection's class, on which the decoder calls this method."""

    @classmethod
    def collapse(cls, hidden_states: Tensor, pre_mix: Tensor) -> Tensor:
        if (reason := _steps.find_obstacle(hidden_states)) is None:
            count_fused(HEAD)
            return mhc.collapse(hidden_states, pre_mix)
        count_left("nemo", reason, HEAD)
        theirs: Any = super()
        return theirs.collapse(hidden_states, pre_mix)
