"""The `forward` of each patched class. What the kernels cannot do is left to transformers' own."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from slotmap import mhc
from slotmap.integrations import _steps
from slotmap.integrations._coverage import HEAD, NORM, PAIR, POST, PRE
from slotmap.integrations._relay import Relay, current_relay
from slotmap.integrations._steps import Entry, Weights, make_config
from slotmap.integrations._tally import count_fused, run_counted
from slotmap.integrations.transformers._boundaries import (
    attention_weights,
    connection_weights,
    cross,
    cross_fused,
    enter,
    find_obstacle,
    leave,
    norm_obstacle,
    projection_obstacle,
    step_back,
)
from slotmap.integrations.transformers._families import Family
from slotmap.integrations.transformers._relay import relay_for, successor_to_start


def model_forward(family: Family, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    sublayers = 2 * min(len(model.layers), model.config.num_hidden_layers)
    run = partial(_run_model, family, model, args, kwargs)
    return run_counted("transformers", model, sublayers, 1, run)


def layer_forward(
    family: Family, layer: Any, /, hidden_states: Tensor, *args: Any, **kwargs: Any
) -> Any:
    if (reason := find_obstacle(family.layer, hidden_states)) is not None:
        step_back(reason, POST, POST, PAIR)  # each hyper-connection counts its own pre step
        return family.layer.cls.forward(layer, hidden_states, *args, **kwargs)

    assert family.attend is not None
    relay, norm = current_relay(), layer.input_layernorm
    entry = None if relay is None else relay.take(layer, hidden_states)
    if entry is None:
        entry = enter(family, hidden_states, layer)
    attended = family.attend(layer, _normed(family, entry, norm), *args, **kwargs)

    norm = layer.post_attention_layernorm
    entry = cross(family, attended.output, entry, layer.ffn_hc, norm)
    x = layer.mlp(_normed(family, entry, norm), **attended.mlp_keywords)

    residual = _end_layer(family, layer, x, entry, relay)
    return (residual, *attended.other_results) if attended.other_results else residual


def connection_forward(family: Family, hc: Any, /, hidden_streams: Tensor) -> Any:
    """Runs when a layer has to call its hyper-connection, as for the sake of a hook."""
    if (reason := find_obstacle(family.connection, hidden_streams)) is None:
        projection = hc.fn, hc.scale, hc.base
        if (reason := projection_obstacle(family, hc, projection, hidden_streams.device)) is None:
            count_fused(PRE)
            config = connection_weights(family, hc, projection).config
            new = mhc.pre(hidden_streams, *projection, config=config)
            mixes = (new.post_mix, new.comb_mix) if family.has_comb else (new.post_mix,)
            return *mixes, new.layer_input
    step_back(reason, PRE)
    return family.connection.cls.forward(hc, hidden_streams)


def head_forward(family: Family, head: Any, /, x: Tensor) -> Tensor:
    assert family.head is not None
    if (reason := find_obstacle(family.head, x)) is None:
        projection = head.hc_fn, head.hc_scale, head.hc_base
        if (reason := projection_obstacle(family, head, projection, x.device)) is None:
            rms_eps = getattr(head.input_norm, family.rms_eps_name)
            config = make_config(rms_eps=rms_eps, pre_eps=head.eps)
            return _steps.head(x, Weights(projection, None, config))
    step_back(reason, HEAD)
    return family.head.cls.forward(head, x)


def _run_model(family: Family, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if family.head is None:
        step_back("a plain mean ends the streams", HEAD)
    return relay_for(family, model, kwargs).run(family.model.cls.forward, model, *args, **kwargs)


def _normed(family: Family, entry: Entry, norm: Any) -> Tensor:
    x = entry.layer_input
    if not entry.is_normed:
        reason = norm_obstacle(family, norm, x.device)
        step_back(reason or "their hyper-connection runs on its own", NORM)
        return norm(x)
    if family.norm_promotes and norm.weight.dtype != x.dtype == entry.residual.dtype:
        return x.to(torch.promote_types(x.dtype, norm.weight.dtype))
    return x


def _end_layer(family: Family, layer: Any, x: Tensor, entry: Entry, relay: Relay | None) -> Tensor:
    successor = successor_to_start(family, relay, layer, x.device)
    if relay is not None and successor is not None:
        weights = attention_weights(family, successor, entry.residual)
        if isinstance(weights, str):
            step_back(weights, PAIR)
        else:
            entry = cross_fused(family, x, entry, weights)
            relay.hand(successor, entry.residual, entry)
            return entry.residual
    return leave(family, x, entry)
