"""What lies before, between and after the two sublayers of one of NeMo's blocks."""

from typing import Any

import torch
from torch import Tensor, nn

from slotmap import _torch
from slotmap.integrations import _steps
from slotmap.integrations._coverage import NORM, PAIR
from slotmap.integrations._relay import current_relay
from slotmap.integrations._steps import Entry, Weights
from slotmap.integrations._tally import count_left
from slotmap.integrations.nemo._lenders import borrow, find_obstacle

_ATTENTION, _MLP = 0, 1
_NARROWED = "the streams change their dtype there"


def start(block: Any, residual: Tensor, pre_mix: Tensor | str = "own") -> Entry:
    """Starts the attention, unless the block before has."""
    relay = current_relay()
    handed = None if relay is None else relay.take(block, residual)
    if handed is not None and (isinstance(pre_mix, str) or handed[0] is pre_mix):
        return _normed(block, _ATTENTION, handed[1])
    weights = _weights(block, _ATTENTION, residual)
    # V4.1's first streams are one tensor expanded, which `pre` and `post` would each copy.
    return _normed(block, _ATTENTION, _steps.enter(residual.contiguous(), weights, pre_mix))


def cross(block: Any, x: Tensor, entry: Entry, pre_mix: Tensor | str = "own") -> Entry:
    """Ends the attention, whose output is `x`, and starts the MLP."""
    entry = _steps.promoted(entry, x)
    if _narrows(block, x, entry):
        count_left("nemo", _NARROWED, PAIR)
        residual = _steps.leave(x, entry).to(x.dtype)
        entry = _steps.enter(residual, _weights(block, _MLP, residual), pre_mix)
    else:
        entry = _steps.cross(x, entry, _weights(block, _MLP, entry.residual), pre_mix)
    return _normed(block, _MLP, entry)


def finish(block: Any, x: Tensor, entry: Entry, pre_mix: Tensor | str = "own") -> Tensor:
    """Ends the MLP, whose output is `x`, and starts the next block if the relay has one."""
    entry, relay = _steps.promoted(entry, x), current_relay()
    successor = None if relay is None else relay.successors.get(block)
    if _narrows(block, x, entry):
        if successor is not None:
            count_left("nemo", _NARROWED, PAIR)
        return _steps.leave(x, entry).to(x.dtype)
    if relay is None or successor is None:
        return _steps.leave(x, entry)
    entry = _steps.cross(x, entry, _weights(successor, _ATTENTION, entry.residual), pre_mix)
    relay.hand(successor, entry.residual, (pre_mix, entry))
    return entry.residual


def _narrows(block: Any, x: Tensor, entry: Entry) -> bool:
    """Under autocast, V4.1's fp32 embedding turns to bf16 streams in its first post step."""
    return block._slotmap_narrows and x.dtype != entry.residual.dtype


def _unwrapped(module: nn.Module) -> nn.Module:
    """The module inside torch's checkpoint wrapper, if that is all that the wrapper adds."""
    is_bare = "forward" not in module.__dict__ and not _torch.has_hooks(module)
    return getattr(module, "_checkpoint_wrapped_module", module) if is_bare else module


def _weights(block: Any, sublayer: int, residual: Tensor) -> Weights:
    connection = block.ffn_hc if sublayer == _MLP else block.attn_hc
    projection, constants = borrow(connection, residual.device), connection._slotmap_constants()
    norm: Any = _unwrapped(getattr(block, block._slotmap_norms[sublayer]))
    gain, reason = None, find_obstacle(norm, "they are")
    if reason is None:
        (gain,) = borrow(norm, residual.device)
        constants |= norm._slotmap_constants()
        if torch.promote_types(gain.dtype, residual.dtype) != residual.dtype:
            gain, reason = None, "their weights are wider than the streams"
    if reason is not None:
        count_left("nemo", reason, NORM)
    return Weights(projection, gain, _steps.make_config(**constants))


def _normed(block: Any, sublayer: int, entry: Entry) -> Entry:
    if entry.is_normed:
        return entry
    norm = getattr(block, block._slotmap_norms[sublayer])
    return Entry(entry.residual, True, norm(entry.layer_input), *entry[3:])
