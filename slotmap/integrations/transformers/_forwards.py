"""The `forward` of each patched class. What the kernels cannot do is left to transformers' own."""

from typing import Any

import torch
from torch import Tensor

from slotmap import mhc
from slotmap.integrations._relay import Relay, current_relay
from slotmap.integrations.transformers._boundaries import (
    Entry,
    boundary_weights,
    can_stand_in,
    connection_weights,
    cross,
    cross_fused,
    enter,
    head_weights,
    leave,
)
from slotmap.integrations.transformers._families import Family
from slotmap.integrations.transformers._relay import relay_for, successor_to_start
from slotmap.integrations.transformers._report import step_back


def model_forward(family: Family, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    if family.model.is_intact():
        return relay_for(model, kwargs).run(family.model.cls.forward, model, *args, **kwargs)
    step_back(model, f"decoders run as they are, since {type(model).__name__}.forward is replaced")
    return family.model.cls.forward(model, *args, **kwargs)


def layer_forward(
    family: Family, layer: Any, /, hidden_states: Tensor, *args: Any, **kwargs: Any
) -> Any:
    if not can_stand_in(family.layer, layer, hidden_states):
        return family.layer.cls.forward(layer, hidden_states, *args, **kwargs)

    assert family.attend is not None
    relay, norm = current_relay(), layer.input_layernorm
    entry = None if relay is None else relay.take(layer, hidden_states)
    if entry is None:
        entry = enter(family, hidden_states, layer.attn_hc, norm)
    attended = family.attend(layer, _normed(family, entry, norm), *args, **kwargs)

    norm = layer.post_attention_layernorm
    entry = cross(family, attended.output, entry, layer.ffn_hc, norm)
    x = layer.mlp(_normed(family, entry, norm), **attended.mlp_keywords)

    residual = _end_layer(family, layer, x, entry, relay)
    return (residual, *attended.other_results) if attended.other_results else residual


def connection_forward(family: Family, hc: Any, /, hidden_streams: Tensor) -> Any:
    """Runs when a layer has to call its hyper-connection, as for the sake of a hook."""
    if can_stand_in(family.connection, hc, hidden_streams):
        weights = connection_weights(family, hc, None, hidden_streams.device)
        if weights is not None:
            new = mhc.pre(hidden_streams, *weights.projection, config=weights.config)
            mixes = (new.post_mix, new.comb_mix) if family.has_comb else (new.post_mix,)
            return *mixes, new.layer_input
    return family.connection.cls.forward(hc, hidden_streams)


def head_forward(family: Family, head: Any, /, x: Tensor) -> Tensor:
    assert family.head is not None
    if can_stand_in(family.head, head, x):
        weights = head_weights(family, head, x.device)
        if weights is not None:
            return mhc.head(x, *weights.projection, config=weights.config)
    return family.head.cls.forward(head, x)


def _normed(family: Family, entry: Entry, norm: Any) -> Tensor:
    x = entry.layer_input
    if not entry.is_normed:
        return norm(x)
    if family.norm_promotes and norm.weight.dtype != x.dtype:
        return x.to(torch.promote_types(x.dtype, norm.weight.dtype))
    return x


def _end_layer(family: Family, layer: Any, x: Tensor, entry: Entry, relay: Relay | None) -> Tensor:
    successor = successor_to_start(family, relay, layer, x.device)
    if relay is not None and successor is not None:
        weights = boundary_weights(family, successor.attn_hc, successor.input_layernorm, x.device)
        if weights is not None:
            entry = cross_fused(family, x, entry, weights)
            relay.hand(successor, entry.residual, entry)
            return entry.residual
    return leave(family, x, entry)
