"""The models that `patch` knows, and their classes in the transformers that is installed."""

import inspect
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import nn

from slotmap.integrations.transformers import _attention
from slotmap.integrations.transformers._stock import Stock

_Attend = Callable[..., _attention.Attended]


class _Row(NamedTuple):
    prefix: str  # of its classes' names
    model: str  # the class that loops over the layers
    attends: tuple[_Attend, ...]
    has_comb: bool = True
    has_head: bool = True


_DEEPSEEK = (_attention.deepseek, _attention.deepseek_5_26)
_INDEXED = (_attention.indexed, _attention.indexed_5_24)
MODEL_TYPES = {
    "deepseek_v4": _Row("DeepseekV4", "DeepseekV4Model", _DEEPSEEK),
    "glm5_next": _Row("Glm5NextText", "Glm5NextTextModel", _INDEXED, has_head=False),  # a mean
    "hy_v4": _Row("HYV4", "HYV4Model", _INDEXED, has_comb=False),
    "hy_v4_vl": _Row("HYV4VL", "HYV4VLTextModel", _INDEXED, has_comb=False),
}
_ROWS = {f"transformers.models.{name}.modeling_{name}": row for name, row in MODEL_TYPES.items()}


class Family(NamedTuple):
    model: Stock
    layer: Stock
    connection: Stock
    head: Stock | None
    norm: Stock
    norm_promotes: bool  # its result's dtype to that of a wider weight
    input_norm: Stock  # a submodule of each connection and head
    rms_eps_name: str  # of the input norm's epsilon, which transformers 5.25 renamed
    attend: _Attend | None  # None if the layer's `forward` is not transformers'
    has_comb: bool


def find_family(cls: type[nn.Module]) -> Family | None:
    """The family in whose source file `cls`, or a base of it, is defined."""
    source = next((base.__module__ for base in cls.__mro__ if base.__module__ in _ROWS), None)
    if source is None:
        return None
    row = _ROWS[source]

    def stock(name: str, *known_parameters: tuple[str, ...]) -> Stock:
        if not hasattr(sys.modules[source], name):
            raise _unsupported(f"{source} has no {name}")
        found = Stock.of(getattr(sys.modules[source], name))
        if (
            found.forward
            and known_parameters
            and _parameters(found.forward) not in known_parameters
        ):
            raise _unsupported(f"{name} takes {_parameters(found.forward)}")
        return found

    attends = {_parameters(attend): attend for attend in row.attends}
    layer = stock(f"{row.prefix}DecoderLayer", *attends)
    norm, input_norm = stock(f"{row.prefix}RMSNorm"), stock(f"{row.prefix}UnweightedRMSNorm")
    reads_eps = input_norm.forward and "eps" in input_norm.forward.__code__.co_names
    return Family(
        model=stock(row.model),
        layer=layer,
        connection=stock(f"{row.prefix}HyperConnection", ("hidden_streams",)),
        head=stock(f"{row.prefix}HyperHead", ("x",)) if row.has_head else None,
        norm=norm,
        norm_promotes=_promotes(norm),
        input_norm=input_norm,
        rms_eps_name="eps" if reads_eps else "variance_epsilon",
        attend=attends[_parameters(layer.forward)] if layer.forward else None,
        has_comb=row.has_comb,
    )


def _promotes(norm: Stock) -> bool:
    """Builds no module, which `init_empty_weights` or DeepSpeed's `zero.Init` would take over."""
    one = torch.ones(1, device="cpu")
    wide = SimpleNamespace(weight=one.float(), variance_epsilon=0.0)
    return bool(norm.forward and norm.forward(wide, one.bfloat16()).dtype != torch.bfloat16)


def _parameters(method: Any) -> tuple[str, ...]:
    return tuple(inspect.signature(method).parameters)[1:]


def _unsupported(reason: str) -> RuntimeError:
    return RuntimeError(f"patch: this transformers is not supported: {reason}")
