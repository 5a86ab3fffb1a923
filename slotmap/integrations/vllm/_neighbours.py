"""Whether a long kernel of another stream may be running: `shares_gpu`, for each call.

A tensor-parallel all-reduce is on our own stream, so several ranks are no reason. Micro-batches
keep SMs for their communication, and V4.1's Engram looks up tables on the host, with persistent
CTAs, beside the first layers.
"""

from collections.abc import Callable
from typing import Any

from torch.compiler import is_compiling

may_micro_batch = False  # the worker's setting, for compiled code, which must serve every step
_looking_up: set[int] = set()  # the Engram modules whose lookups are not yet joined


def shares_gpu() -> bool:
    if is_compiling():
        return may_micro_batch
    from vllm.v1.worker.ubatching import dbo_enabled

    return bool(_looking_up) or dbo_enabled()


def start_lookup(prepare: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    if self._prefetch_stream is not None and not is_compiling():
        _looking_up.add(id(self))
    return prepare(self, *args, **kwargs)


def join_lookup(wait: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    if not is_compiling():
        _looking_up.discard(id(self))
    return wait(self, *args, **kwargs)
