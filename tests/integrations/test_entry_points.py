"""Each engine calls its entry point wherever slotmap is installed, asked for or not."""

import importlib.metadata
import subprocess
import sys

import pytest

import _slotmap_plugins
from tests.support.child_process import ENVIRONMENT

pytestmark = pytest.mark.parametrize(
    ("engine", "group"), [("vllm", "vllm.general_plugins"), ("sglang", "sglang.srt.plugins")]
)


def call(engine, setting, before="", after=""):
    """As an engine does, but that only the call may fail."""
    code = f"import sys, _slotmap_plugins as p; {before}\np.register_{engine}(); {after}"
    settings = ENVIRONMENT | {f"SLOTMAP_{engine.upper()}": setting}
    return subprocess.run(
        [sys.executable, "-c", code], env=settings, capture_output=True, text=True
    )


def test_it_is_declared(engine, group):
    installed = importlib.metadata.distributions(name="slotmap")
    if not (distribution := next(iter(installed), None)):
        pytest.skip("slotmap is not installed")
    [entry] = distribution.entry_points.select(group=group)
    assert entry.load() is getattr(_slotmap_plugins, f"register_{engine}")


@pytest.mark.parametrize("setting", ["", "0"])
def test_it_loads_nothing_while_it_is_off(engine, group, setting):
    result = call(engine, setting, after="print({'slotmap', 'torch'} & sys.modules.keys())")
    assert (result.returncode, result.stdout) == (0, "set()\n")


def test_an_extension_that_cannot_load_stops_the_engine_with_the_cause(engine, group):
    result = call(engine, "1", before="sys.modules['slotmap._C'] = None")
    assert result.returncode == 1
    assert "slotmap's extension is not built" in result.stderr
    assert ("Traceback" in result.stderr) == (engine == "vllm")  # SGLang would catch an Exception
