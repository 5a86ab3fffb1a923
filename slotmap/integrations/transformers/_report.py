"""Logs one line for a call in which the patch had to step back: how often it did, and why."""

import logging
from collections import Counter
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

_LOGGER = logging.getLogger("slotmap.integrations.transformers")
# Of the outermost call under way: each reason, with each module that it held for, in order.
_TALLY: ContextVar[dict[tuple[str, nn.Module], None] | None] = ContextVar("tally", default=None)
_logged_reasons: set[str] = set()


def start_over() -> None:
    """A line is logged only if it has a reason that none has given since this was called."""
    _logged_reasons.clear()


def step_back(module: nn.Module, reason: str) -> None:
    tally = None if is_dynamo_compiling() else _TALLY.get()
    if tally is None:
        _log_uncounted(reason)
    else:
        tally[reason, module] = None


def run_and_report(function: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Calls `function(module, ...)`."""
    if is_dynamo_compiling() or _TALLY.get() is not None:
        return function(module, *args, **kwargs)
    tally: dict[tuple[str, nn.Module], None] = {}
    token = _TALLY.set(tally)
    try:
        result = function(module, *args, **kwargs)
    finally:
        _TALLY.reset(token)
    counts = Counter(reason for reason, _ in tally)
    if _has_news(*counts):
        parts = (f"{reason} ({n} of them)" for reason, n in counts.items())
        _LOGGER.warning("slotmap steps back in %s: %s", type(module).__name__, "; ".join(parts))
    return result


@torch.compiler.assume_constant_result  # Dynamo runs it as it traces, with no graph break
def _log_uncounted(reason: str) -> bool:
    if is_new := _has_news(reason):
        _LOGGER.warning("slotmap steps back in compiled code: %s", reason)
    return is_new


def _has_news(*reasons: str) -> bool:
    has_news = not _logged_reasons.issuperset(reasons)
    _logged_reasons.update(reasons)
    return has_news
