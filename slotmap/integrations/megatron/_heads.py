"""Megatron's learned heads, which are calls of one global function from inside longer methods.

Rebinding that global would change every model in the process. So a patched module runs their
method's own code, over a copy of its globals.
"""

from collections.abc import Callable
from types import FunctionType
from typing import Any

from torch import Tensor

from slotmap import mhc
from slotmap.integrations._config import config
from slotmap.integrations._coverage import Part

_GLOBAL = "learned_output_contract"


def contract(
    hidden_states: Tensor, head_fn: Tensor, base: Tensor, scale: Tensor, n: int, eps: float
) -> Tensor:
    residual = hidden_states.unflatten(-1, (n, -1))
    return mhc.head(residual, head_fn, scale, base, config=config(rms_eps=eps, pre_eps=eps))


def their_contract(method: Any) -> Callable[..., Tensor] | None:
    """The function that `method` calls for its head, if it does so itself."""
    if isinstance(method, FunctionType) and _GLOBAL in method.__code__.co_names:
        return method.__globals__.get(_GLOBAL)
    return None


class Head:
    method: str
    _slotmap_head: Part
    _slotmap_checked: Callable[..., Tensor]  # the function that was found to agree with ours

    def _slotmap_run(self, *args: Any, **kwargs: Any) -> Any:
        bound = getattr(super(), type(self).method)
        theirs = getattr(bound, "__func__", None)
        if theirs is None or their_contract(theirs) is not self._slotmap_checked:
            self._slotmap_head.left_since = "their code was replaced after the patch"
            return bound(*args, **kwargs)

        def counted(*args: Any, **kwargs: Any) -> Tensor:
            self._slotmap_head.left_since = None
            return contract(*args, **kwargs)

        names = theirs.__globals__ | {_GLOBAL: counted}
        ours = FunctionType(theirs.__code__, names, None, theirs.__defaults__, theirs.__closure__)
        ours.__kwdefaults__ = theirs.__kwdefaults__
        return ours(self, *args, **kwargs)


class StackHead(Head):
    method = "forward"
    forward = Head._slotmap_run


class DraftHead(Head):
    method = "_postprocess"
    _postprocess = Head._slotmap_run


def find_head(module: Any) -> type[Head] | None:
    """The mixin for `module`, if it ends the streams, be it by a learned head or by a mean."""
    classes = {cls.__name__ for cls in type(module).__mro__}
    if "MultiTokenPredictionLayer" in classes:
        return DraftHead if module.mhc_enabled else None
    if "HybridStack" in classes:
        ends = module.post_process and not module.is_mtp_layer
    else:
        ends = "TransformerBlock" in classes and module.has_final_layernorm_in_this_stage()
    return StackHead if ends and module.config.enable_mhc_connections else None
