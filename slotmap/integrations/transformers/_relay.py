"""Lets a layer end with the `post_pre` that also starts the next one.

The residual that it returns has the right values. But the gradient of the next layer's mixes no
longer passes through that tensor, and a change to it would come too late. So two layers are joined
only inside transformers' own loop over them, and only if nothing else gets to see what passes
between them.
"""

from collections.abc import Callable
from contextvars import ContextVar
from itertools import islice, pairwise
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from slotmap.integrations.transformers._boundaries import Entry
from slotmap.integrations.transformers._families import Family
from slotmap.integrations.transformers._report import step_back
from slotmap.integrations.transformers._stock import UNPATCHED

_RECORDED_INSIDE_LAYERS = ("attentions", "router_logits")


class Relay:
    """Lasts for one forward pass of one model."""

    def __init__(self, model: Any, records_residuals: bool) -> None:
        layers = list(islice(model.layers, model.config.num_hidden_layers))
        self.successors = dict.fromkeys(layers) | dict(pairwise(layers))  # None for the last
        self.records_residuals = records_residuals
        self._handed: tuple[Any, Entry] | None = None

    def hand(self, successor: Any, entry: Entry) -> None:
        self._handed = successor, entry

    def take(self, layer: Any, residual: Tensor) -> Entry | None:
        """The entry that was made for this layer from this residual, if there is one."""
        if self._handed is None:  # Dynamo allows no assignment inside a checkpoint
            return None
        (successor, entry), self._handed = self._handed, None
        return entry if successor is layer and entry.residual is residual else None


_RELAY: ContextVar[Relay | None] = ContextVar("slotmap_relay", default=None)
# Dynamo cannot trace a ContextVar. It compiles a `try` block whole or not at all, so this list is
# filled only in the trace of a model without graph breaks, and is empty whenever code runs.
_TRACED_RELAYS: list[Relay | None] = []


def current_relay() -> Relay | None:
    if is_dynamo_compiling():
        return _TRACED_RELAYS[-1] if _TRACED_RELAYS else None
    return _RELAY.get()


def run_with_relay(forward: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Runs transformers' own `forward` of the model."""
    relay = Relay(model, _records_residuals(model, kwargs))
    if is_dynamo_compiling():
        try:
            _TRACED_RELAYS.append(relay)
            return forward(model, *args, **kwargs)
        finally:
            _TRACED_RELAYS.pop()
    token = _RELAY.set(relay)
    try:
        return forward(model, *args, **kwargs)
    finally:
        _RELAY.reset(token)


def successor_to_start(
    family: Family, relay: Relay | None, layer: Any, device: torch.device
) -> Any:
    """The next layer, if there is one and `layer` may start it."""
    successors = {} if relay is None else relay.successors
    successor = successors.get(layer)
    if successor is None and layer in successors:
        return None
    # A checkpointed layer runs again on its own, so it must do without its neighbours now.
    if _is_checkpointed(layer) or _is_checkpointed(successor):
        cause = "one of the two is checkpointed"
    elif relay is not None and relay.records_residuals:
        cause = "hidden states are recorded"
    elif _is_unobserved(family, successor, device) and _is_unobserved(family, layer, device):
        return successor
    else:
        cause = "one of the two is hooked, wrapped, replaced or called on its own"
    step_back(layer, f"layers are not fused with the next, since {cause}")
    return None


def _records_residuals(model: Any, kwargs: dict[str, Any]) -> bool:
    """`output_hidden_states` may be an index, 0 included."""
    recorded = model._can_record_outputs or ()  # Dynamo cannot trace the public property
    flags = (f"output_{key}" for key in recorded if key not in _RECORDED_INSIDE_LAYERS)
    values = (kwargs.get(flag, getattr(model.config, flag, None)) for flag in flags)
    return any(value is not None and value is not False for value in values)


def _is_unobserved(family: Family, layer: Any, device: torch.device) -> bool:
    return type(layer) in UNPATCHED and family.layer.is_all_that_runs(layer, device, _is_recorder)


def _is_checkpointed(layer: Any) -> bool:
    return getattr(layer, "gradient_checkpointing", False) and layer.training


def _is_recorder(hook: Any) -> bool:
    """transformers leaves these in place for good. A layer's is idle unless it records."""
    return getattr(hook, "__module__", None) == "transformers.utils.output_capturing"
