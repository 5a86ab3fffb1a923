"""How a call is spelled for `torch.ops.slotmap.mhc_*`. Exported programs depend on all of it.

An op takes its function's arguments in order, less `out` and `side_stream`, with two of them in
types that a schema has: `pre_mix` as a tensor or a word, and `config` as its fields.
"""

from collections.abc import Sequence
from typing import Any

from slotmap.mhc._config import DEFAULT_CONFIG, FIELD_TYPES, OPTIONAL_FIELDS, Config
from slotmap.mhc._ops import OPS, OPTIONAL_TENSORS, RESULTS, Call

_FIELDS_OF_VERSION_1 = 7  # these have no default, and all that came later trails them
# An exported program leaves out what equalled a default when it was saved, so these never change.
_DEFAULTS = vars(DEFAULT_CONFIG) | {"shares_gpu": False}


def _declare(op: str) -> dict[str, str]:
    """Each parameter's name, and its text in the schema."""
    declared = {}
    for name in OPS[op].arguments:
        is_optional = name in (*OPTIONAL_TENSORS, "pre_mix")
        declared[name] = f"bool {name}" if name in RESULTS else f"Tensor{'?' * is_optional} {name}"
        if name == "pre_mix":
            declared["pre_mix_word"] = "str pre_mix_word"
    for index, (name, kind) in enumerate(FIELD_TYPES.items() if OPS[op].takes_config else ()):
        if index == _FIELDS_OF_VERSION_1 and "fn" in declared:
            declared["saves_stats"] = "bool saves_stats=False"
        default = f"={_DEFAULTS[name]}" * (index >= _FIELDS_OF_VERSION_1)
        declared[name] = f"{kind.__name__}{'?' * (name in OPTIONAL_FIELDS)} {name}{default}"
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
    word = call.pop("pre_mix_word", None)
    if word is not None and call["pre_mix"] is None:
        call["pre_mix"] = word
    call["config"] = Config(**{name: call.pop(name, value) for name, value in _DEFAULTS.items()})
    return call
