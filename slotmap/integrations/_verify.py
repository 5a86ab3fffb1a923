"""`SLOTMAP_VERIFY=1`: runs the engine's own function beside each of ours, and compares the results.

An engine's hooks say which calls belong to real requests, and which tokens are padding. Only a
plugin that is asked to verify installs any of this.
"""

import atexit
import contextlib
import inspect
import logging
import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from slotmap.integrations._patching import Around, Class, Derived, Targets, Used, do_nothing, select

# Of one token's result, relative to its norm. The engines project in TF32, and round at other
# points than we do. A transposed comb is off by more than 0.1.
TOLERANCES = {"mix": 1e-2, "activation": 1e-2}
_REPORT_EVERY_S = 10

# Turns a function's results, ours or the engine's, into the tensors to compare. It also takes the
# call's arguments, by name, and may call the engine's own code to finish what either left undone.
View = Callable[..., tuple[Tensor, ...]]


class Mismatch(RuntimeError):
    """One of our results is not the engine's."""


class _Thread(threading.local):
    is_in_theirs = False  # their function may call another that we have replaced


class Verifier:
    def __init__(self, engine: str, logger: logging.Logger) -> None:
        self.is_comparing = False
        self.padding: Callable[[], Tensor | None] = lambda: None  # true for a token to ignore
        self.views: Mapping[str, View] = {}  # by target; an `Around` is compared only with one
        self._engine, self._logger, self._thread = engine, logger, _Thread()
        self._calls: Counter[str] = Counter()
        self._worst = dict.fromkeys(TOLERANCES, 0.0)
        self._fault: str | None = None
        self._reported_calls, self._reported_at = 0, -math.inf
        atexit.register(self.report)

    def checking(self, targets: Targets) -> Targets:
        """`targets`, with each replacement held against its original, which keeps its warm-up."""
        return {
            module: {name: self._checking(name, row) for name, row in rows.items()}
            for module, rows in select(targets, lambda row: row is not do_nothing).items()
        }

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        """Inside, calls are compared. A difference raises at the end, before any token is sent.

        Not sooner, or the other ranks would wait for this one in their next collective.
        """
        self.is_comparing = True
        try:
            yield
        finally:
            self.is_comparing = False
        if self._fault is not None:
            raise Mismatch(f"slotmap differs from {self._engine} in {self._fault}")
        if time.monotonic() - self._reported_at > _REPORT_EVERY_S:
            self.report()

    def report(self) -> None:
        """Logs the tally, if it has grown and holds no difference."""
        if self._fault is None and (calls := self._calls.total()) > self._reported_calls:
            self._reported_calls, self._reported_at = calls, time.monotonic()
            self._logger.warning(
                "slotmap agrees with %s in %d calls of real requests (%s). The worst error is "
                "%.1e in a mix and %.1e in an activation.",
                *(self._engine, calls, ", ".join(f"{n} {c}" for n, c in self._calls.items())),
                *(self._worst["mix"], self._worst["activation"]),
            )

    def compare_exactly(self, name: str, ours: Tensor, theirs: Tensor, counts: Tensor) -> None:
        """Integers, wherever `counts` is true."""
        if len(wrong := ((ours != theirs) & counts).nonzero()):
            at = tuple(wrong[0].tolist())
            self._fail(name, f"entry {list(at)} is {ours[at].item()} for {theirs[at].item()}")

    def less_padding(self, counts: Tensor) -> Tensor:
        """The tokens that count. A tensor with other rows than the batch's has no known padding."""
        padding = self.padding()
        return counts if padding is None or len(padding) != len(counts) else counts & ~padding

    def count(self, name: str) -> None:
        self._calls[name] += 1

    def _checking(self, name: str, row: Any) -> Any:
        if isinstance(row, Class):
            assert row.verified is not None, f"{name} cannot be verified"
            return Derived(partial(row.verified, verifier=self))
        if isinstance(row, Used) or (isinstance(row, Around) and name not in self.views):
            return row
        return Around(partial(self._both, name, row))

    def _both(self, name: str, row: Any, theirs: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._thread.is_in_theirs:
            return theirs(*args, **kwargs)
        ours = _Ours(row, theirs)
        if not self.is_comparing:
            return ours(*args, **kwargs)
        copies, named_copies = list(map(_copy, args)), {k: _copy(v) for k, v in kwargs.items()}
        results = got = ours(*args, **kwargs)
        if ours.has_handed_back:
            return results
        self._thread.is_in_theirs = True
        try:
            expected = theirs(*copies, **named_copies)
            if view := self.views.get(name):
                call = inspect.signature(theirs).bind(*copies, **named_copies)
                call.apply_defaults()
                got, expected = (view(some, **call.arguments) for some in (results, expected))
        finally:
            self._thread.is_in_theirs = False
        if isinstance(expected, tuple | Tensor):  # and not a choice of path
            for index, pair in enumerate(zip(_as_tuple(got), _as_tuple(expected), strict=True)):
                self._compare(name, index, *pair)
            self.count(name)
        return results

    def _compare(self, name: str, index: int, ours: Tensor, theirs: Tensor) -> None:
        if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
            got, expected = (f"{list(t.shape)} of {t.dtype}" for t in (ours, theirs))
            return self._fail(name, f"result {index} is {got} for {expected}")
        if not ours.numel():
            return
        kind = "mix" if theirs.dtype == torch.float32 else "activation"
        ours, theirs = (t.reshape(len(t), -1).float() for t in (ours, theirs))
        size = theirs.norm(dim=1)
        errors = ((ours - theirs).norm(dim=1) / size.clamp(min=1e-20)).nan_to_num(
            math.inf, math.inf
        )
        ignored = ~self.less_padding(size.isfinite())
        error, token = (value.item() for value in errors.masked_fill(ignored, 0).max(0))
        self._worst[kind] = max(self._worst[kind], error)
        if error > (most := TOLERANCES[kind]):
            self._fail(name, f"result {index} is off by {error:.1e} in token {token}, over {most}")

    def _fail(self, name: str, how: str) -> None:
        self._fault = self._fault or f"{name}: {how}"


class _Ours:
    """A row, called as its original is. A call that an `Around` hands back has nothing of ours."""

    def __init__(self, row: Any, theirs: Callable[..., Any]) -> None:
        self._row, self._theirs, self.has_handed_back = row, theirs, False

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if isinstance(self._row, Around):
            return self._row.wrapper(self._hand_back, *args, **kwargs)
        skipped = _takes_self(self._theirs) and not _takes_self(self._row)
        return self._row(*args[skipped:], **kwargs)

    def _hand_back(self, /, *args: Any, **kwargs: Any) -> Any:
        self.has_handed_back = True
        return self._theirs(*args, **kwargs)


def _takes_self(function: Callable[..., Any]) -> bool:
    return inspect.unwrap(function).__code__.co_varnames[:1] == ("self",)


def _copy(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else value


def _as_tuple(results: Any) -> tuple[Any, ...]:
    return results if isinstance(results, tuple) else (results,)
