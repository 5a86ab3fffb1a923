"""Which code an engine may change and keep its plugin."""

import gc
import importlib
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from slotmap.integrations import _source
from slotmap.integrations._patching import Around, Used
from tests.integrations import toy
from tests.integrations.toy import scale
from tests.support.child_process import ENVIRONMENT

METHOD = {"Layer.forward": lambda x: -x}
WRAPPED = {"scale": Around(lambda f, *args, **kwargs: -f(*args, **kwargs))}


@pytest.mark.parametrize(
    ("rows", "edit", "name"),
    [
        (toy.ROWS, ("kernels", "+ bias", "- bias"), "kernels.scale"),
        (toy.ROWS, ("kernels", "factor * UNIT", "factor / UNIT"), "kernels._times"),
        (toy.ROWS, ("constants", "UNIT = 1", "UNIT = 1.0"), "constants.UNIT"),
        (toy.ROWS, ("constants", "OTHER = 2", "if True:\n  UNIT += 1"), "constants.UNIT"),
        (toy.ROWS, ("kernels", "import UNIT", "import OTHER as UNIT"), "kernels._times"),
        (toy.ROWS, ("kernels", ".constants import", "math import e as"), "kernels._times"),
        (toy.ROWS, ("model", "alias(x)", "alias(x, 3)"), "model.hc_layer"),
        (toy.ROWS, ("new", "", "def hc():\n from . import kernels\n kernels.scale(1)"), "new.hc"),
        (METHOD, ("kernels", "return self.offset", "return 3"), "kernels.Layer._offset"),
        (METHOD, ("kernels", "offset = 10", "offset = 11"), "kernels.Layer.offset"),
        (WRAPPED, ("kernels", "factor * UNIT", "factor"), "kernels._times"),
        ({"unrelated": Used()}, ("kernels", "return 1", "return 0"), "kernels.unrelated"),
    ],
)
def test_a_change_that_a_part_reaches_stops_it(rows, edit, name, publish):
    with pytest.raises(RuntimeError, match=rf"has changed: (\S+; )?toy\.{name}[.;] "):
        publish(rows, edit=edit).activate()
    assert not hasattr(importlib.import_module("toy.kernels").scale, "__wrapped__")
    assert gc.isenabled()


@pytest.mark.parametrize(
    "edit",
    [
        ("kernels", '"""Scales."""', '"""Multiplies."""  # and adds'),
        ("kernels", '    """Scales."""\n', ""),
        ("kernels", "_times(x, factor) + bias", "(\n_times(x,\nfactor,)) + bias"),
        ("kernels", 'f"scaling {x', "f'scal' f\"ing {x"),
        ("kernels", "from .constants import UNIT", "from toy.constants import OTHER, UNIT"),
        ("kernels", "return 1", "return 2"),
        ("kernels", '"a layer"', '"the layer"'),
        ("constants", "OTHER = 2", "OTHER = 3"),
        ("settings", "None", "text"),
    ],
)
def test_any_other_change_is_accepted_in_any_version(edit, publish):
    assert publish(toy.ROWS | METHOD, "3.0.0.dev4", edit).activate()
    assert scale(3) == -6


def test_each_part_is_judged_for_itself(publish, monkeypatch):
    engine = publish(edit=("constants", "UNIT = 1", "UNIT = 2"), layers=METHOD)
    with pytest.raises(
        RuntimeError, match=r"Its part all relies .* SLOTMAP_TOY=layers would still"
    ):
        engine.activate()
    assert importlib.import_module("toy.kernels").Layer().forward(3) == 13
    monkeypatch.setenv("SLOTMAP_TOY", "layers")
    assert engine.activate().parts == ("layers",)
    assert (importlib.import_module("toy.kernels").Layer().forward(3), scale(3)) == (-3, 12)


@pytest.mark.parametrize("setting", ["1", "all,layers", "layers, all", " all layers\n"])
def test_parts_may_be_listed(setting, publish, monkeypatch):
    engine = publish(layers=METHOD)
    monkeypatch.setenv("SLOTMAP_TOY", setting)
    assert engine.activate().parts == ("all", "layers")


@pytest.mark.parametrize(
    ("version", "is_tested"),
    [("2.1", True), ("2.1.0+cu130", True), ("2.1.1rc1.dev412", False), ("2.1.0rc1", False),
     ("2.10.0", False), ("dev", False)],
)  # fmt: skip
def test_only_a_tested_release_is_taken_for_one(version, is_tested, publish, caplog):
    publish(version=version).activate()
    warning = f"slotmap has been tested with Toy 2.1.0, not Toy {version}."
    assert caplog.messages == [warning] * (not is_tested)


def test_the_user_may_allow_changed_code(publish, monkeypatch, caplog):
    monkeypatch.setenv("SLOTMAP_ALLOW_UNTESTED", "1")
    publish(edit=("constants", "UNIT = 1", "UNIT = 2")).activate()
    assert scale(3) == -6
    assert "on code that has changed: toy.constants.UNIT." in caplog.text


@pytest.mark.parametrize(("edit", "expected"), [(None, -6), (("kernels", "+ bias", "- bias"), 6)])
def test_a_row_can_be_for_known_code_alone(edit, expected, publish, monkeypatch):
    monkeypatch.setenv("SLOTMAP_ALLOW_UNTESTED", "1")
    assert publish({"scale": Around(WRAPPED["scale"].wrapper, True)}, "2.2", edit).activate()
    assert scale(3) == expected


def test_allowed_code_must_still_fit(publish, monkeypatch):
    monkeypatch.setenv("SLOTMAP_ALLOW_UNTESTED", "1")
    with pytest.raises(RuntimeError, match=r"toy\.kernels\.scale takes \(x, factor=4"):
        publish(edit=("kernels", "factor=2", "factor=4")).activate()
    assert scale(3) == 12


@pytest.mark.parametrize("name", ["SLOTMAP_ALLOW_UNTESTED", "SLOTMAP_VERIFY", "SLOTMAP_TOY"])
def test_an_unknown_value_of_a_setting_is_refused(name, publish, monkeypatch):
    engine = publish()
    monkeypatch.setenv(name, "yes")
    with pytest.raises(ValueError, match=f"{name} must be 1, 0.* got 'yes'"):
        engine.activate()


def test_a_digest_is_the_same_on_every_python(publish, tmp_path):
    """The value is that of Python 3.10 to 3.14, whose trees differ in fields and in f-strings."""
    publish()
    found = _source.Source("toy", tmp_path / "toy").digests(["toy.kernels.scale"], lambda *_: False)
    assert found == {"toy.kernels.scale": "dfdf838e39a4"}


def report(*args):
    command = [sys.executable, "-m", "slotmap.integrations", *map(str, args)]
    return subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True, check=False)


@pytest.mark.parametrize(("release", "status"), [("0.34.0", 1), ("0.35.0", 0), ("0.36.0", 0)])
def test_the_command_judges_vllms_published_releases(release, status):
    source = Path(os.environ.get("SLOTMAP_VLLM_SOURCE", "unset"))
    if not (folder := source.with_name(f"vllm-{release}")).is_dir():
        pytest.skip("needs the sources that fetch_sources.sh unpacks")
    result = report("vllm", folder)
    rows = re.findall(r"^(\S+) = [0-9a-f]{12}$", result.stdout, re.MULTILINE)
    assert (result.returncode, result.stdout.split()[0]) == (status, f"[{release}]")
    assert any(name.endswith(".compute_mhc_pre_num_splits") for name in rows) == status
    assert bool(rows) == status
