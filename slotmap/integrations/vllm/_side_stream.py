"""When a boundary may finish its mixes on a side stream, and where that stream is joined.

The plugin forks only inside a decoder layer's `forward`, and has joined by the time it returns. So
no fork reaches a pipeline stage's end, a draft, or code that walks the layers for itself. Within a
layer, whatever reads the mixes calls `join` first.

Nothing forks while Dynamo traces a layer: a compiled call runs on one stream in any case.
"""

import threading
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from slotmap import _C


def is_faster(tokens: int) -> bool:
    """Whether to offer slotmap a side stream, which it may still decline.

    Outside a graph the host sets the pace, and a fork and a join only add to its work.
    """
    return (
        0 < tokens <= _C.MHC_MAX_FORKED_TOKENS
        and torch.cuda.is_initialized()
        and torch.cuda.is_current_stream_capturing()
    )


def _is_safe() -> bool:
    """Any graph but a FULL one may end at an attention, and micro-batches swap mid-layer."""
    from vllm.config.compilation import CUDAGraphMode
    from vllm.forward_context import get_forward_context, is_forward_context_available
    from vllm.v1.worker.ubatching import dbo_enabled

    return (
        is_forward_context_available()
        and get_forward_context().cudagraph_runtime_mode == CUDAGraphMode.FULL
        and not dbo_enabled()
    )


class _Layer(threading.local):
    """The decoder layer that this thread is in."""

    may_fork = False
    unjoined: torch.cuda.Stream | None = None
    held: tuple[Tensor, ...] = ()  # for that stream


_layer = _Layer()


@cache
def _own_stream(current: torch.cuda.Stream) -> torch.cuda.Stream:
    """torch deals streams in turn from a small pool, so a new one could be the current one."""
    stream = torch.cuda.Stream()
    return torch.cuda.Stream() if stream == current else stream


def choose(residual: Tensor, offered: torch.cuda.Stream | None = None) -> torch.cuda.Stream | None:
    """Joins the last boundary, and returns the stream, if any, that this one must fork onto.

    A stream that vLLM has `offered` is one that vLLM will join.
    """
    join()
    if is_compiling() or not is_faster(len(residual)):
        if offered is not None:
            offered.wait_stream(torch.cuda.current_stream())  # a graph may only join what it forked
        return None
    if not _layer.may_fork:
        return offered
    _layer.unjoined = _own_stream(torch.cuda.current_stream()) if offered is None else offered
    return _layer.unjoined


def keep(tensor: Tensor, stream: torch.cuda.Stream) -> None:
    """Keeps the tensor's memory from the allocator while a stream from `choose` may use it.

    With `record_stream` alone, a graph would need fresh memory for each boundary's residual.
    """
    if stream is _layer.unjoined:
        _layer.held += (tensor,)
    else:
        tensor.record_stream(stream)


def join() -> None:
    if is_compiling():
        return
    stream, _layer.unjoined = _layer.unjoined, None
    if stream is not None:
        torch.cuda.current_stream().wait_stream(stream)
        _layer.held = ()


def fork_within(forward: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    """Runs a decoder layer."""
    if is_compiling():
        return forward(self, *args, **kwargs)
    _layer.may_fork = _is_safe()
    try:
        return forward(self, *args, **kwargs)
    finally:
        _layer.may_fork = False
        join()


def join_before(boundary: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Runs a function that may hand the mixes to one of vLLM's own kernels."""
    join()
    return boundary(*args, **kwargs)
