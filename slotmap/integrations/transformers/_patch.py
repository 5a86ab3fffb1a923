"""Moves each module that we speed up to a subclass of its class, with our `forward`.

A `forward` set on the instance would be tied to that instance: a replica would run the original's
weights, and only the garbage collector could free the model.
"""

import inspect
from collections.abc import Callable, Iterator
from functools import cache, wraps
from types import MethodType
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.utils import parametrize

from slotmap.integrations._tally import start_over
from slotmap.integrations._trainers import unknown_model
from slotmap.integrations.transformers import _forwards
from slotmap.integrations.transformers._families import MODEL_TYPES, Family, find_family
from slotmap.integrations.transformers._stock import (
    UNPATCHED,
    Stock,
    is_from_transformers,
    is_own_forward,
)

_Model = TypeVar("_Model", bound=nn.Module)


def patch(model: _Model) -> _Model:
    """Runs the model's hyper-connections on slotmap's kernels from now on, and returns `model`.

    It computes what it would have without, whatever is done to it before or after: a submodule
    that is hooked, wrapped or replaced is called, and the rest is fused. Its modules and its
    `state_dict` stay, other instances are left alone, and patching twice does no harm. If the
    model is refused, none of it is patched. One log line says what was fused, and what
    was left and why.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"patch: model must be a torch.nn.Module, got {type(model).__name__}")
    subclasses = {cls: _patched_class(cls) for cls in set(map(_base_class, model.modules()))}
    if not any(subclasses.values()):
        wanted = f"one of {', '.join(MODEL_TYPES)} in transformers"
        raise unknown_model("transformers", wanted, model)
    start_over()
    for module in model.modules():
        subclass = subclasses[_base_class(module)]
        if subclass is not None and not isinstance(module, subclass):
            _move(module, subclass)
    return model


def _restore(cls: type[nn.Module]) -> nn.Module:
    """A blank, patched instance, for `pickle` and `copy` to fill in."""
    return object.__new__(_patched_class(cls) or cls)


def _upgrade_and_run(module: nn.Module, config: object, /, *args: Any, **kwargs: Any) -> Any:
    """The `forward` that version 0.1 bound to a layer or a head. It removes itself."""
    torch.compiler.disable(patch)(module)
    return type(module).forward(module, *args, **kwargs)


def _base_class(module: nn.Module) -> type[nn.Module]:
    """torch's parametrizations come off only if their class is the outermost."""
    return parametrize.type_before_parametrizations(module)


def _patched_class(cls: Any) -> type[nn.Module] | None:
    """`cls` with our `forward`, or None if it has none that we replace."""
    if any(base in UNPATCHED for base in cls.__mro__):
        return cls
    family = find_family(cls)
    if family is None or not is_from_transformers(cls.forward):
        return None
    for stock, replacement in _replacements(family):
        if stock.forward and inspect.unwrap(stock.forward) is inspect.unwrap(cls.forward):
            return _subclass(cls, family, replacement)
    return None


def _replacements(family: Family) -> Iterator[tuple[Stock, Callable[..., Any]]]:
    yield family.model, _forwards.model_forward
    yield family.layer, _forwards.layer_forward
    yield family.connection, _forwards.connection_forward
    if family.head is not None:
        yield family.head, _forwards.head_forward


@cache
def _subclass(cls: Any, family: Family, replacement: Callable[..., Any]) -> type[nn.Module]:
    @wraps(cls.forward)
    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return replacement(family, self, *args, **kwargs)

    def reduce(self: nn.Module, protocol: int) -> Any:
        if type(self) is subclass:
            return _restore, (cls,), self.__getstate__()
        return cls.__reduce_ex__(self, protocol)

    # transformers, accelerate and peft look a class up by its names, so it keeps them.
    names = {name: getattr(cls, name) for name in ("__module__", "__qualname__", "__doc__")}
    subclass = type(cls.__name__, (cls,), names | {"forward": forward, "__reduce_ex__": reduce})
    UNPATCHED[subclass] = cls
    return subclass


def _move(module: Any, subclass: type[nn.Module]) -> None:
    """Leaves the module as it is if its `forward` is someone else's, accelerate's aside."""
    slot = "_old_forward" if hasattr(module, "_hf_hook") else "forward"
    current = getattr(module, slot)
    if not is_own_forward(current, module) and not _is_from_version_0_1(current):
        return
    if parametrize.is_parametrized(module):  # a deep copy shares this class, so make another
        subclass = type(type(module).__name__, (subclass,), dict(vars(type(module))))
    module.__class__ = subclass
    if slot == "forward":
        vars(module).pop(slot, None)
    else:
        setattr(module, slot, MethodType(subclass.forward, module))


def _is_from_version_0_1(forward: Any) -> bool:
    return getattr(forward, "func", None) is _upgrade_and_run
