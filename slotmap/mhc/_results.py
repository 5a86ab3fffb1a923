"""The named tuples that the mHC functions return, and the pair that they may fill."""

from typing import Any, NamedTuple, TypeAlias

from torch import Tensor

# None for a model without a comb. Its author knows that, and no one else should have to check.
_Comb: TypeAlias = Tensor | Any

Fp8Out: TypeAlias = tuple[Tensor, Tensor]  # the values and their scales


class Coefficients(NamedTuple):
    post_mix: Tensor
    comb_mix: _Comb
    pre_mix: Tensor


class Pre(NamedTuple):
    layer_input: Tensor
    post_mix: Tensor
    comb_mix: _Comb
    pre_mix: Tensor


class PostPre(NamedTuple):
    residual: Tensor
    layer_input: Tensor
    post_mix: Tensor
    comb_mix: _Comb
    pre_mix: Tensor
    stream_mean: Tensor | None


class PostCollapse(NamedTuple):
    residual: Tensor
    layer_input: Tensor
    stream_mean: Tensor | None
