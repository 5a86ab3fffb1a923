"""Whatever an op gains goes at the end of its schema, where exported programs do not look."""

import json
from pathlib import Path

import pytest
import torch

from slotmap import _C, mhc
from slotmap.mhc import _schema
from slotmap.mhc._config import FIELD_TYPES, pack
from slotmap.mhc._ops import OPS
from tests.mhc.cases import make_case

RELEASED = sorted(Path(__file__).parents[1].glob("package/released/*/schemas.json"))


@pytest.mark.parametrize("op", ["pre", "collapse"])
def test_a_new_output_and_a_new_field_go_last_with_defaults(op, monkeypatch):
    monkeypatch.setitem(OPS, op, OPS[op]._replace(arguments=("stream_mean", *OPS[op].arguments)))
    monkeypatch.setitem(FIELD_TYPES, "dropout", float)
    monkeypatch.setitem(_schema._DEFAULTS, "dropout", 0.5)
    declared = list(_schema._declare(op).values())
    expected = [*_schema.PARAMETERS[op].values(), "bool stream_mean=False", "float dropout=0.5"]
    assert sorted(declared) == sorted(expected)
    fixed = len(_schema.FIXED[op].split()) - 1
    assert declared[:fixed] == expected[:fixed]


@pytest.mark.parametrize("path", RELEASED, ids=lambda path: path.parent.name)
def test_every_released_parameter_has_a_fixed_place(path):
    schemas = json.loads(path.read_text())
    for op, fixed in _schema.FIXED.items():
        if f"mhc_{op}" not in schemas:
            continue  # it came later
        released = [each.name for each in torch._C.parse_schema(schemas[f"mhc_{op}"]).arguments]
        assert fixed.replace("|", "").split()[: len(released)] == released


def test_a_gradient_that_the_kernels_would_ignore_is_refused():
    op = _C.MhcOp("post", OPS["post"].arguments, ["stats"])
    arguments = make_case(2, 64, device="cpu").post_args
    with pytest.raises(TypeError, match="the backward kernels take no gradient of stats"):
        op.backward(arguments, pack(mhc.Config()), None, [torch.ones(2, 1)], [True] * 4)
