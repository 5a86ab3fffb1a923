"""Our methods for the modules that start or end the streams: stacks of layers, and MTP's layers."""

from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

from torch import Tensor

from slotmap.integrations._coverage import Part
from slotmap.integrations.megatron._ends import EXPAND, OURS, Functions, called_by, calling
from slotmap.integrations.megatron._relay import StackRelay


class Ends:
    method: str  # theirs, which calls the functions of `_ends`
    _slotmap_checked: Functions  # those of them that were found to agree with ours
    _slotmap_head: Part

    def _slotmap_on_our_ends(self, bound: Any) -> Callable[..., Any]:
        method: Any = getattr(bound, "__func__", None)
        theirs, ours = called_by(method), {}
        for name, checked in self._slotmap_checked.items():
            if theirs.get(name) is checked:
                ours[name] = OURS[name] if name == EXPAND else partial(self._slotmap_end, name)
            elif name != EXPAND:
                self._slotmap_head.left_since = "their code was replaced after the patch"
        return MethodType(calling(ours, method), self) if ours else bound

    def _slotmap_end(self, name: str, /, *args: Any, **kwargs: Any) -> Tensor:
        self._slotmap_head.left_since = None
        return OURS[name](*args, **kwargs)


class Stack(Ends):
    method = "forward"

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        theirs: Any = super()
        relay = StackRelay(self, theirs.forward, kwargs)
        return relay.run(self._slotmap_on_our_ends(theirs.forward), *args, **kwargs)


class Draft(Ends):
    method = "_postprocess"

    def _postprocess(self, *args: Any, **kwargs: Any) -> Any:
        theirs: Any = super()
        return self._slotmap_on_our_ends(theirs._postprocess)(*args, **kwargs)
