"""Counts what one forward pass fuses and leaves, for `_coverage`'s line. Modules hold nothing.

Compiled code cannot count as it runs. So Dynamo counts a whole model as it traces it, and a part
that is compiled on its own, or runs outside a pass, only tells of a reason that is new.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from torch import nn
from torch.compiler import assume_constant_result, is_dynamo_compiling

from slotmap.integrations._coverage import HEAD, POST, PRE, Counts, announce, describe, warn


class _Pass(NamedTuple):
    name: str  # of the model's class
    is_traced: bool
    counts: Counts


_PASS: ContextVar[_Pass | None] = ContextVar("slotmap_pass", default=None)
_told: set[str] = set()


def start_over() -> None:
    """What cannot be tied to a model is told once after each call of this."""
    _told.clear()


def count_fused(*kinds: str) -> None:
    _count("", None, kinds, is_dynamo_compiling())


def count_left(trainer: str, reason: str, *kinds: str) -> None:
    _count(trainer, reason, kinds, is_dynamo_compiling())


def run_counted(
    trainer: str, model: nn.Module, sublayers: int, heads: int, forward: Callable[[], Any]
) -> Any:
    """Calls `forward`, and logs the model's line unless this is part of another model's pass."""
    name, is_traced = type(model).__name__, is_dynamo_compiling()
    if not _open(name, is_traced):
        return forward()
    try:
        result = forward()
        if is_traced:
            _log_traced(trainer, sublayers, heads)
        else:  # `DataParallel` makes new replicas for each pass
            subject = type(model) if getattr(model, "_is_replica", False) else model
            announce(trainer, subject, _describe(sublayers, heads))
        return result
    finally:
        _close()


@contextmanager
def uncounted() -> Iterator[None]:
    """Inside, nothing is logged or added to a line."""
    token = _PASS.set(_Pass("", False, Counter()))
    try:
        yield
    finally:
        _PASS.reset(token)


def _describe(sublayers: int, heads: int) -> str:
    current = _PASS.get()
    assert current is not None
    _told.update(
        why for _, why in current.counts if why
    )  # a checkpoint repeats them outside the pass
    return describe(current.name, current.counts, {PRE: sublayers, POST: sublayers, HEAD: heads})


def _tell(trainer: str, news: str, line: str) -> None:
    if news not in _told:
        _told.add(news)
        warn(trainer, line)


# Dynamo runs the rest as it traces, with no graph break.


@assume_constant_result
def _open(name: str, is_traced: bool) -> bool:
    outer = _PASS.get()
    # A trace that Dynamo gives up or starts again never closes its pass.
    if outer is not None and not (outer.is_traced and (outer.name == name or not is_traced)):
        return False
    _PASS.set(_Pass(name, is_traced, Counter()))
    return True


@assume_constant_result
def _close() -> bool:
    _PASS.set(None)
    return True


@assume_constant_result
def _count(trainer: str, reason: str | None, kinds: tuple[str, ...], is_traced: bool) -> bool:
    current = _PASS.get()
    if current is not None and current.is_traced == is_traced:
        current.counts.update((kind, reason) for kind in kinds)
    elif reason is not None:
        where = "compiled code" if is_traced else "a module that runs on its own"
        what = ", ".join(dict.fromkeys(kinds))
        _tell(trainer, reason, f"slotmap in {where}: left {what}, since {reason}")
    return True


@assume_constant_result
def _log_traced(trainer: str, sublayers: int, heads: int) -> bool:
    line = _describe(sublayers, heads)
    _tell(trainer, line, line)
    return True
