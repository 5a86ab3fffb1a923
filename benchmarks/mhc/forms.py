"""Every form of slotmap's in the chain: those of `python -m slotmap --bench`, and two more."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.cuda import Stream

from slotmap import _chain, mhc
from slotmap._chain import CONFIG, Form, Model, State, Weights, with_side_stream

_NEED_A_CARRIED_MIX = ("split", "vllm_side")


def _split(x: Tensor, state: State, weights: Weights, side: Stream) -> tuple[Tensor, State]:
    """The state holds on to what the side stream reads until the chain has joined it."""
    assert state.pre_mix is not None
    inputs = x, state.residual, state.post_mix, state.comb_mix, state.pre_mix
    new = mhc.post_collapse(*inputs, norm_weight=weights.gain, config=CONFIG)
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        mixes = mhc.coefficients(new.residual, *weights[:3], config=CONFIG)
    return new.layer_input, State(new.residual, *mixes, side)


def _in_place(x: Tensor, state: State, weights: Weights, side: Stream) -> tuple[Tensor, State]:
    is_first = state.unjoined is None  # it must leave its residual for the next replay
    return with_side_stream(x, state, weights, side, out=None if is_first else state.residual)


FORMS = _chain.FORMS | {"split": Form(_split), "in_place": Form(_in_place)}


def suiting(model: Model, forms: Mapping[str, Form]) -> dict[str, Form]:
    return {
        name: form
        for name, form in forms.items()
        if model.carries_mix or name not in _NEED_A_CARRIED_MIX
    }
