"""`mhc.recompute_residuals`: the backward pass makes residuals again, where it would keep them.

A call with a post step saves all that `post` needs to make its result: a `_Recipe`. A later call
that reads this result saves a `_Replayed` in its place. Autograd holds both as saved tensors and
drops them as it does any other. Nothing else holds them strongly, so they need no cleaning up.
"""

import logging
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from numbers import Integral
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch
from torch import Tensor, UntypedStorage
from torch.compiler import is_dynamo_compiling

from slotmap import _torch
from slotmap.mhc._autograd import RESIDUAL_INDEX
from slotmap.mhc._eager import run_posts
from slotmap.mhc._ops import OPS, POST

_NAME = "mhc.recompute_residuals"
IN_OPS = "where they go through their torch op, as under torch.compile"
_logged: set[str] = set()


class _Scope(threading.local):
    every = 0  # outside any


SCOPE = _Scope()

# By storage, which all views of a residual share. Its address may pass to another, but it may not.
_RECIPES: WeakKeyDictionary[UntypedStorage, "ref[_Recipe]"] = WeakKeyDictionary()


def recompute_residuals(every: int = 4) -> AbstractContextManager[None]:
    """Keeps one residual in `every` for the backward pass, which makes the others again.

    It makes them by `post`, from the kept one, the sublayers' outputs and the mixes. No sublayer
    runs again, and the gradients keep their bits. It applies to this thread's eager calls:

        with mhc.recompute_residuals():
            loss = model(batch)
        loss.backward()

    A residual that was changed in place is kept. But a write that torch does not count, as through
    `.data` or by a collective, is not seen, and would give wrong gradients.
    """
    if isinstance(every, bool) or not isinstance(every, Integral):
        raise TypeError(f"{_NAME}: every must be an int, got {type(every).__name__}")
    if every < 1:
        raise ValueError(f"{_NAME}: every must be at least 1, got {every}")
    return _scope(int(every))


@contextmanager
def _scope(every: int) -> Iterator[None]:
    if is_dynamo_compiling():
        step_back(IN_OPS)
    outer, SCOPE.every = SCOPE.every, every
    try:
        yield
    finally:
        SCOPE.every = outer


@_torch.runs_while_tracing
def step_back(where: str) -> None:
    if where not in _logged:
        _logged.add(where)
        logging.getLogger("slotmap.mhc").warning("%s lets calls save as usual %s.", _NAME, where)


def take_over(op: str, arguments: tuple[Any, ...], result: Tensor) -> None:
    """Changes what an `EagerCall` has just saved of its residual. `result` is its first."""
    if not _torch.CAN_REPLACE_SAVED:
        return step_back(f"on torch {torch.__version__}, which lacks a name that it needs")
    if _torch.has_saved_tensors_hooks():
        return step_back("under saved-tensor hooks, such as checkpointing's")
    residual = arguments[RESIDUAL_INDEX[op]]
    stream = torch.cuda.current_stream(residual.device) if residual.is_cuda else None
    source = _find_recipe(residual, stream)
    saved = _Kept("residual", residual) if source is None else _Replayed(source, residual)
    recipe = None
    if "x" in OPS[op].arguments and OPS[op].results[0] == "new_residual":
        recipe = _Recipe(arguments, saved, result, stream)
        _RECIPES[result.untyped_storage()] = ref(recipe)
    _torch.replace_saved(result.grad_fn, RESIDUAL_INDEX[op], (saved, recipe), _unpack)


def _unpack(packed: tuple["_Kept | _Replayed", "_Recipe | None"]) -> Tensor:
    return packed[0].take()


def _find_recipe(residual: Tensor, stream: object) -> "_Recipe | None":
    """None if this residual is to be kept."""
    found = _RECIPES.get(residual.untyped_storage())
    recipe = found and found()
    if recipe and recipe.depth < SCOPE.every and recipe.can_make(residual, stream):
        return recipe
    return None


class _Kept:
    """A tensor that is saved as it is. Under a hook, autograd no longer checks it for changes."""

    __slots__ = ("name", "tensor", "version")

    def __init__(self, name: str, tensor: Tensor) -> None:
        self.name, self.tensor, self.version = name, tensor, _torch.version_of(tensor)

    def is_intact(self) -> bool:
        tensor = self.tensor
        has_memory = tensor.untyped_storage().nbytes() > 0 or tensor.numel() == 0
        return has_memory and _torch.version_of(tensor) == self.version

    def take(self) -> Tensor:
        if not self.is_intact():
            raise RuntimeError(
                f"{_NAME}: the backward pass needs an mHC call's {self.name}, which has since "
                "been modified by an inplace operation, or had its storage freed"
            )
        return self.tensor


class _Recipe:
    """The arguments of the post step that made a residual, and the calls that need it again."""

    def __init__(
        self, arguments: tuple[Any, ...], old: "_Kept | _Replayed", new: Tensor, stream: object
    ) -> None:
        self.old = old
        self.kept = {
            name: _Kept(name, tensor)
            for name, tensor in zip(POST, arguments, strict=False)
            if name != "residual" and tensor is not None
        }
        self.depth: int = 1 + old.recipe.depth if isinstance(old, _Replayed) else 1
        self.users: list[ref[_Replayed]] = []
        self.stream = stream
        # It counts the changes to `new` and its views, and holds none of their memory.
        self.witness = new.detach()
        self.witness.data = new.new_empty(0)

    def can_make(self, residual: Tensor, stream: object) -> bool:
        return (
            # An alias that was made through `.data` counts changes on its own.
            _torch.version_of(self.witness) == _torch.version_of(residual) == 0
            and residual.dtype == self.witness.dtype
            and not residual.is_neg()
            and stream == self.stream  # nothing would order a replay and its use on another
            and all(map(_Kept.is_intact, self.kept.values()))
            and (isinstance(self.old, _Replayed) or self.old.is_intact())
        )

    def arguments(self, old: Tensor) -> tuple[Any, ...]:
        tensors = {name: kept.take() for name, kept in self.kept.items()} | {"residual": old}
        return tuple(map(tensors.get, POST))

    def lend(self, new: Tensor) -> None:
        """To each user. It is freed when the last has taken it."""
        for reference in self.users:
            if user := reference():
                user.whole = new


class _Replayed:
    """One call's residual, as a view of what a recipe makes."""

    __slots__ = ("__weakref__", "layout", "recipe", "whole")

    def __init__(self, recipe: _Recipe, residual: Tensor) -> None:
        self.recipe = recipe
        self.layout = residual.shape, residual.stride(), residual.storage_offset()
        self.whole: Tensor | None = None
        recipe.users.append(ref(self))

    def take(self) -> Tensor:
        """Replays from the nearest residual that is at hand. Those on the way are needed next."""
        missing: list[_Replayed] = []
        saved: _Kept | _Replayed = self
        while isinstance(saved, _Replayed) and (whole := saved.whole) is None:
            missing.append(saved)
            saved = saved.recipe.old
        missing.reverse()
        with torch.inference_mode(False):  # the reference's backward pass could not use the result
            residual = saved.take() if isinstance(saved, _Kept) else saved.view(whole)
            calls = []
            for each in missing:
                new = residual.new_empty(residual.shape)
                calls.append((each.recipe.arguments(residual), new))
                residual = each.view(new)
            if calls:
                run_posts(calls)
        for each, (_, new) in zip(missing, calls, strict=True):
            each.recipe.lend(new)
        self.whole = None
        return residual

    def view(self, whole: Any) -> Tensor:
        return whole.as_strided(*self.layout)
