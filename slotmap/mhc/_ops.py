"""The table of mHC ops. The eager call, the schemas, the fakes and the gradients follow from it.

Each tensor's shape and dtype come from its row in csrc/mhc/common/params.h.
"""

from collections.abc import Collection
from typing import Any, NamedTuple

from slotmap import _C

# A call's arguments by name, with "config", and with "saves_stats" on its way through a torch op.
Call = dict[str, Any]


class Op(NamedTuple):
    arguments: tuple[str, ...]  # those of its namesake in the reference, less `config`
    results: tuple[str, ...]  # one that shares a name with an argument is made if that is true
    takes_config: bool = True


POST = ("x", "residual", "post_mix", "comb_mix")
PROJECTION_WEIGHTS = ("fn", "scale", "base")
_COLLAPSE = ("pre_mix", "norm_weight")
_NEW_MIXES = ("new_post_mix", "new_comb_mix", "new_pre_mix")
_DTYPE = "layer_input_dtype"

OPS = {
    "pre": Op(
        ("residual", *PROJECTION_WEIGHTS, *_COLLAPSE, "projection_input", _DTYPE),
        ("layer_input", *_NEW_MIXES),
    ),
    "post": Op(POST, ("new_residual",), takes_config=False),
    "post_pre": Op(
        (*POST, *PROJECTION_WEIGHTS, *_COLLAPSE, "stream_mean", _DTYPE),
        ("new_residual", "layer_input", *_NEW_MIXES, "stream_mean"),
    ),
    "coefficients": Op(("residual", *PROJECTION_WEIGHTS, "projection_input"), _NEW_MIXES),
    "collapse": Op(("residual", *_COLLAPSE, _DTYPE), ("layer_input",)),
    "post_collapse": Op(
        (*POST, *_COLLAPSE, "stream_mean", _DTYPE), ("new_residual", "layer_input", "stream_mean")
    ),
    "head": Op(("residual", *PROJECTION_WEIGHTS, "norm_weight", _DTYPE), ("layer_input",)),
    "post_head": Op(
        (*POST, *PROJECTION_WEIGHTS, "norm_weight", _DTYPE), ("new_residual", "layer_input")
    ),
}


class Operand(NamedTuple):
    dims: str  # a letter each, such as "tnH": the tokens, n streams and H columns
    is_fp32: bool  # else it is a weight, or an activation
    is_weight: bool  # every other tensor has a row for each token
    is_optional: bool
    is_result: bool


_OPERANDS = {name: Operand(**row) for name, row in _C.MHC_OPERANDS.items()}
WEIGHTS = tuple(name for name, row in _OPERANDS.items() if row.is_weight)
OPTIONAL_TENSORS = tuple(name for name, row in _OPERANDS.items() if row.is_optional)
RESULTS = {name: row for name, row in _OPERANDS.items() if row.is_result}


def has_comb(fn: Any, residual: Any) -> bool:
    """A model whose streams each keep themselves has only the pre and post rows."""
    return fn.shape[:1] != (2 * residual.shape[-2],)


def made_results(op: str, call: Call) -> list[str]:
    """The results that are not None, and then "stats" if the call saves them."""
    names = [name for name in OPS[op].results if call.get(name, True)]
    if "new_comb_mix" in names and not has_comb(call["fn"], call["residual"]):
        names.remove("new_comb_mix")
    return [*names, "stats"] if call.get("saves_stats") else names


def sources(call: Call, results: Collection[str]) -> set[str]:
    """The arguments on which these results depend."""
    pre_mix = call.get("pre_mix", "own")
    found: set[str] = set()
    for name in results:
        if name in _NEW_MIXES or (name == "layer_input" and _is_own(pre_mix)):
            found.update(projected(call), PROJECTION_WEIGHTS)
        if name not in _NEW_MIXES:
            found.update(_streams(call), _COLLAPSE if name == "layer_input" else ())
    return found


def projected(call: Call) -> tuple[str, ...]:
    """The arguments of which the projection's input is made."""
    return _streams(call) if call.get("projection_input") is None else ("projection_input",)


def _streams(call: Call) -> tuple[str, ...]:
    return POST if "x" in call else ("residual",)


def _is_own(pre_mix: Any) -> bool:
    return isinstance(pre_mix, str) and pre_mix == "own"
