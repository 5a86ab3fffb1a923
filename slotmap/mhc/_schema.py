"""How a call is spelled for `torch.ops.slotmap.mhc_*`. Exported programs depend on all of it.

An op takes its function's arguments, less `out`, `fp8_out` and `side_stream`, with two of them in
types that a schema has: `pre_mix` as a tensor or a word, and `config` as its fields.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from slotmap.mhc._config import DEFAULT_CONFIG, FIELD_TYPES, OPTIONAL_FIELDS, Config
from slotmap.mhc._ops import OPS, OPTIONAL_TENSORS, RESULTS, Call

# The parameters whose places are fixed, with a "|" before those that have defaults. Whatever else
# an op or `Config` has goes after them, with a default. Recording a release fixes those too.
_POST = "x residual post_mix comb_mix"
_COLLAPSE = "pre_mix pre_mix_word norm_weight"
_FIELDS = "rms_eps pre_eps sinkhorn_eps post_multiplier sinkhorn_iters norm_eps static_weights"
_MORE = "shares_gpu rms_eps_outside post_eps transpose_comb softmax_eps comb_min comb_max"
_LATER = f"{_MORE} layer_input_dtype static_inputs"
FIXED = {
    "pre": f"residual fn scale base {_COLLAPSE} projection_input {_FIELDS} | saves_stats {_LATER}",
    "post": f"{_POST} |",
    "post_pre": f"{_POST} fn scale base {_COLLAPSE} stream_mean {_FIELDS} | saves_stats {_LATER}",
    "coefficients": (
        f"residual fn scale base projection_input {_FIELDS} | saves_stats {_MORE} static_inputs"
    ),
    "collapse": f"residual {_COLLAPSE} {_FIELDS} | {_LATER}",
    "post_collapse": f"{_POST} {_COLLAPSE} stream_mean {_FIELDS} | {_LATER}",
    "head": f"residual fn scale base norm_weight {_FIELDS} | saves_stats {_LATER}",
    "post_head": f"{_POST} fn scale base norm_weight {_FIELDS} | saves_stats {_LATER}",
}
# An exported program leaves out what equalled a default when it was saved, so these never change.
_DEFAULTS = vars(DEFAULT_CONFIG) | {"shares_gpu": False}
_FLAGS = (*RESULTS, "saves_stats")  # which default to False, as a tensor does to None
# To check and pack a new one would take the host as long as the rest of a call.
_config = lru_cache(typed=True)(Config)


def _type(name: str) -> str:
    if name in FIELD_TYPES:
        return FIELD_TYPES[name].__name__ + "?" * (name in OPTIONAL_FIELDS)
    if name == "pre_mix_word":
        return "str"
    if name == "layer_input_dtype":
        return "ScalarType?"
    return "bool" if name in _FLAGS else "Tensor" + "?" * (name in (*OPTIONAL_TENSORS, "pre_mix"))


def _default(name: str) -> Any:
    return _DEFAULTS.get(name, False if name in _FLAGS else None)


def _declare(op: str) -> dict[str, str]:
    """Each parameter's name, and its text in the schema."""
    required, optional = map(str.split, FIXED[op].split("|"))
    declared = {name: f"{_type(name)} {name}" for name in required}
    for name in (*optional, *OPS[op].arguments, *(FIELD_TYPES if OPS[op].takes_config else ())):
        declared.setdefault(name, f"{_type(name)} {name}={_default(name)}")
    return declared


PARAMETERS = {op: _declare(op) for op in OPS}


def spell(op: str, call: Call) -> list[Any]:
    spelled = {name: getattr(call["config"], name) for name in FIELD_TYPES}
    spelled |= {"pre_mix_word": "", "saves_stats": False} | call
    if isinstance(call.get("pre_mix"), str):
        spelled |= {"pre_mix": None, "pre_mix_word": call["pre_mix"]}
    return [spelled[name] for name in PARAMETERS[op]]


def parse(op: str, values: Sequence[Any]) -> Call:
    """The inverse of `spell`. The dispatcher drops trailing values that equal their defaults."""
    call = dict(zip(PARAMETERS[op], values, strict=False))
    for name in OPS[op].arguments:
        if name not in call:
            call[name] = _default(name)
    word = call.pop("pre_mix_word", None)
    if word is not None and call["pre_mix"] is None:
        call["pre_mix"] = word
    call["config"] = _config(*map(call.pop, _DEFAULTS, _DEFAULTS.values()))
    return call
