import sys
from unittest import mock

import pytest

from slotmap.integrations import _source
from slotmap.integrations._digests import Digests, Part
from slotmap.integrations._engine import Engine
from slotmap.integrations._source import Source
from tests.integrations import toy
from tests.support.calls import record_calls


@pytest.fixture(scope="package", autouse=True)
def _parse_each_text_once():
    """Each test activates a plugin anew, and would spend most of its time parsing the engine."""
    parse, modules = _source.Module, {}

    def module(name, file):
        if (key := (name, file.name, file.read_bytes())) not in modules:
            modules[key] = parse(name, file)
        return modules[key]

    with mock.patch.object(_source, "Module", module):
        yield


@pytest.fixture
def calls():
    with record_calls() as calls:
        yield calls


@pytest.fixture
def lines(caplog):
    """Returns what slotmap has logged so far."""
    return lambda: [r.getMessage() for r in caplog.records if r.name.startswith("slotmap")]


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Writes the package `toy` and records it as release 2.1.0. Returns its engine, switched on.

    `edit` is then made to the package: a file, some text in it, and what takes that text's place.
    """

    def publish(rows=toy.ROWS, version="2.1.0", edit=None, **more_parts):
        (folder := tmp_path / "toy").mkdir()
        for name, text in (toy.FILES | {"__init__": f"__version__ = {version!r}"}).items():
            (folder / f"{name}.py").write_text(text)
        parts = {name: Part({"toy.kernels": r}) for name, r in ({"all": rows} | more_parts).items()}
        (file := tmp_path / "digests.ini").touch()
        recorded = {}
        for part in parts.values():
            recorded |= Digests(file, ()).changes(Source("toy", folder), part, in_full=True)
        file.write_text("[2.1.0]\n" + "".join(f"{k} = {v}\n" for k, v in recorded.items()))
        if edit:
            name, old, new = edit
            assert old in toy.FILES.get(name, "")
            (folder / f"{name}.py").write_text(toy.FILES.get(name, "").replace(old, new))
        monkeypatch.syspath_prepend(tmp_path)
        return Engine("Toy", "toy", "SLOTMAP_TOY", parts, Digests(file, ("toy.settings",)))

    monkeypatch.setenv("SLOTMAP_TOY", "1")
    for name in "SLOTMAP_ALLOW_UNTESTED", "SLOTMAP_VERIFY":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(sys, "meta_path", sys.meta_path[:])
    yield publish
    for name in [name for name in sys.modules if name.partition(".")[0] == "toy"]:
        del sys.modules[name]
