"""The patching machinery, on a small engine that each test writes for itself."""

import importlib
import sys

import pytest

from slotmap.integrations._patching import Around, Class, Used, find_mismatches
from slotmap.integrations._source import Source
from tests.integrations.toy import ROWS, negate, scale


@pytest.mark.parametrize("imported_first", [False, True])
def test_a_function_is_replaced_under_every_name(imported_first, publish):
    engine = publish()
    if imported_first:
        assert scale(3) == 6
    assert engine.activate()
    assert ("toy.kernels" in sys.modules) == imported_first
    assert scale(3) == -6


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (lambda self, x: x - self.offset, -7),
        (lambda x: -x, -3),
        (Around(lambda forward, self, x: 2 * forward(self, x)), 26),
        (Around(lambda forward, *args, **kwargs: -forward(*args, **kwargs)), -13),
        (Used("self x"), 13),
    ],
    ids=["with self", "without self", "around", "around any call", "used"],
)
def test_each_kind_of_row_for_a_method(row, expected, publish):
    engine = publish(rows={"Layer.forward": row})
    assert engine.activate()
    assert not engine.activate()  # which would wrap it twice
    assert importlib.import_module("toy.kernels").Layer().forward(3) == expected


class Layer:
    def forward(self, x): ...


@pytest.mark.parametrize(
    ("source", "row", "fault"),
    [
        ("def f(x, factor=2, *, bias=0.0): ...", negate, None),
        ("def f(x, factor, *, bias): ...", negate, None),
        ("def f(x, factor=2): ...", negate, None),
        ("def f(x, factor=3, *, bias=0.0): ...", negate, "takes (x, factor=3, *, bias=0.0)"),
        ("def f(x, factor=2, *, bias=1e-6): ...", negate, "takes"),
        ("def f(x, factor=TWO): ...", negate, "takes"),
        ("def f(x=1, factor=2): ...", negate, "takes"),
        ("def f(factor, x): ...", negate, "takes"),
        ("def f(x, factor=2, more=1): ...", negate, "takes"),
        ("def f(x, factor=2, *, more=1): ...", negate, "takes"),
        ("def f(x, factor=2, **more): ...", negate, "takes"),
        ("def f(x): ...", lambda x, *, needed: x, "takes"),
        ("def f(x): ...", lambda self, x: x, "takes"),
        ("def f(self, x): ...", Around(lambda f, x: x), "takes"),
        ("def f(x, y): ...", Around(lambda f, y, *args, **kwargs: y), "takes"),
        ("def f(x, factor=2): ...\ndef f(y): ...", negate, "takes (y)"),
        ("def f(x, factor=2): ...\nf = wrap(f)", negate, "is missing"),
        ("def g(x, factor=2): ...", negate, "is missing"),
        ("class f: ...", negate, "is now a class"),
        ("def f(): ...", Class(Layer), "is no longer a class"),
        ("class f:\n def forward(self, x): ...\n def _own(self): ...", Class(Layer), None),
        ("class f:\n def forward(self, y): ...", Class(Layer), "forward takes"),
        ("class f:\n def reset(self): ...", Class(Layer), "reset is new"),
        ("class f:\n def reset(self): ...", Class(Layer, internal=("reset",)), None),
        ("def f(a, *, b): ...", Used("a b"), None),
        ("def f(a, b, c): ...", Used("a b"), "takes (a, b, c)"),
        ("def f(b, a): ...", Used("a b"), "takes (b, a)"),
        ("class f:\n b: int\n a: int", Used("a b"), "takes (b, a)"),
    ],
)
def test_what_counts_as_a_mismatch(source, row, fault, tmp_path):
    (tmp_path / "kernels.py").write_text(source)
    found = list(find_mismatches(Source("toy", tmp_path), {"toy.kernels": {"f": row}}))
    assert [fault in line for line in found] == [True] * bool(fault)


def test_a_missing_module_is_a_mismatch(tmp_path):
    assert list(find_mismatches(Source("toy", tmp_path), {"toy.gone": ROWS})) == [
        "toy.gone is missing"
    ]


def test_a_name_that_is_gone_at_run_time_leaves_the_others_alone(publish):
    engine = publish(rows=ROWS | {"Layer.forward": lambda x: x})
    del importlib.import_module("toy.kernels").Layer
    with pytest.raises(AttributeError, match="Layer"):
        engine.activate()
    assert scale(3) == 6
