"""Lets a post step also do the next pre step, as one `mhc.post_pre`, and hand over its results.

The residual that it returns has the right values. But the gradient of the next mixes no longer
passes through that tensor, and a change to it would come too late. So each trainer's patch joins
two steps only inside the trainer's own loop, and only if nothing else sees what passes between.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from slotmap._torch import version_property


class Relay:
    """Lasts for one forward pass of one model, in which the modules of `order` run in turn."""

    def __init__(self, order: Sequence[Any], obstacle: str | None = None) -> None:
        following = [*order[1:], None]  # no generator, which Dynamo cannot keep over a break
        self.successors = {module: following[index] for index, module in enumerate(order)}
        self.obstacle = obstacle  # the reason to join none of them in this pass, if there is one
        self._handed: tuple[Any, Tensor, int | None, Any] | None = None

    def hand(self, successor: Any, residual: Tensor, results: Any) -> None:
        self._handed = successor, residual, _version(residual), results

    def take(self, module: Any, residual: Tensor) -> Any:
        """What was made for this module from this very tensor, as it now is, or else None."""
        if self._handed is None:  # Dynamo allows no assignment inside a checkpoint
            return None
        (successor, source, version, results), self._handed = self._handed, None
        is_same = successor is module and source is residual and version == _version(residual)
        return results if is_same else None

    def run(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Calls `forward`, in which this is the `current_relay`."""
        if is_dynamo_compiling():
            try:
                _TRACED_RELAYS.append(self)
                return forward(*args, **kwargs)
            finally:
                _TRACED_RELAYS.pop()
        token = _RELAY.set(self)
        try:
            return forward(*args, **kwargs)
        finally:
            _RELAY.reset(token)


_RELAY: ContextVar[Relay | None] = ContextVar("slotmap_relay", default=None)
# Dynamo cannot trace a ContextVar. It compiles a `try` block whole or not at all, so this list is
# filled only in the trace of a model without graph breaks, and is empty whenever code runs.
_TRACED_RELAYS: list[Relay] = []


def current_relay() -> Relay | None:
    """None outside a model's forward pass, as when the backward pass repeats a checkpoint."""
    if is_dynamo_compiling():
        return _TRACED_RELAYS[-1] if _TRACED_RELAYS else None
    return _RELAY.get()


def _version(tensor: Tensor) -> int | None:
    """A count of the writes in place, where torch keeps one."""
    if is_dynamo_compiling() or tensor.is_inference():
        return None
    return version_property.__get__(tensor)
