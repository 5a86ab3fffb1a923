"""Tells when a layer may end with the `post_pre` that also starts the next one."""

from typing import Any

import torch

from slotmap.integrations._coverage import PAIR
from slotmap.integrations._relay import Relay
from slotmap.integrations._steps import CHANGED
from slotmap.integrations.transformers._boundaries import step_back
from slotmap.integrations.transformers._families import Family
from slotmap.integrations.transformers._stock import UNPATCHED, is_recorder

_RECORDED_INSIDE_LAYERS = ("attentions", "router_logits")


def relay_for(family: Family, model: Any, kwargs: dict[str, Any]) -> Relay:
    obstacle = None
    if not family.model.is_intact():
        obstacle = f"{family.model.cls.__name__}.forward is replaced"
    elif _records_residuals(model, kwargs):
        obstacle = "hidden states are recorded"
    return Relay(list(model.layers)[: model.config.num_hidden_layers], obstacle)


def successor_to_start(
    family: Family, relay: Relay | None, layer: Any, device: torch.device
) -> Any:
    """The next layer, if there is one and `layer` may start it."""
    if relay is None:
        return None
    successor = relay.successors.get(layer)
    if successor is None and (layer in relay.successors or _is_inside_the_last(relay, layer)):
        return None
    # A checkpointed layer runs again on its own, so it must do without its neighbours now.
    if _is_checkpointed(layer) or _is_checkpointed(successor):
        cause = "a layer is checkpointed"
    elif relay.obstacle is not None:
        cause = relay.obstacle
    elif _is_unobserved(family, successor, device) and _is_unobserved(family, layer, device):
        return successor
    else:
        cause = f"a layer is {CHANGED}"
    step_back(cause, PAIR)
    return None


def _records_residuals(model: Any, kwargs: dict[str, Any]) -> bool:
    """`output_hidden_states` may be an index, 0 included."""
    recorded = model._can_record_outputs or ()  # Dynamo cannot trace the public property
    flags = (f"output_{key}" for key in recorded if key not in _RECORDED_INSIDE_LAYERS)
    values = (kwargs.get(flag, getattr(model.config, flag, None)) for flag in flags)
    return any(value is not None and value is not False for value in values)


def _is_inside_the_last(relay: Relay, layer: Any) -> bool:
    return any(layer is module for last in list(relay.successors)[-1:] for module in last.modules())


def _is_unobserved(family: Family, layer: Any, device: torch.device) -> bool:
    return type(layer) in UNPATCHED and family.layer.is_all_that_runs(layer, device, is_recorder)


def _is_checkpointed(layer: Any) -> bool:
    return getattr(layer, "gradient_checkpointing", False) and layer.training
