"""The plugin against SGLang's published source and under its own loader. Needs no GPU."""

import importlib
import re
import sys

import pytest

from benchmarks.models.sglang_source import (
    KERNELS,
    LOADER,
    MODELS,
    REPLACED,
    SGLANG,
    TARGETS,
    on_one_rank,
)
from slotmap.integrations._patching import find_mismatches
from slotmap.integrations._source import Source
from slotmap.integrations.sglang import _mhc_v4
from tests.integrations.sglang import source
from tests.support.published_source import assert_swapped, copy_with_edit


@pytest.fixture
def load_plugins(monkeypatch):
    """Sets SLOTMAP_SGLANG, and has SGLang find the installed entry point and call it."""

    def load_plugins(setting="1"):
        monkeypatch.setenv("SLOTMAP_SGLANG", setting)
        loader._plugins_loaded = False
        loader.load_plugins()

    monkeypatch.delenv("SLOTMAP_ALLOW_UNTESTED", raising=False)
    with on_one_rank():
        loader = importlib.import_module(LOADER)
        yield load_plugins


def is_live():
    return source.model("ernie55").mhc_pre is _mhc_v4.pre


def test_every_replaced_name_and_signature_is_in_the_published_source():
    assert list(find_mismatches(Source("sglang", SGLANG.folder), TARGETS)) == []


def test_no_model_with_these_hyper_connections_is_missed():
    uses = re.compile(r"layernorm\.(mhc|hy4_ihc)|[MI]HCState")
    found = {p.stem for p in SGLANG.path(MODELS).parent.glob("*.py") if uses.search(p.read_text())}
    assert {name for name in found if not name.startswith("deepseek_v4")} == {
        "ernie55", "glm5_next", "hunyuan_v4", "hunyuan_v4_flash", "xing4_0",
    }  # fmt: skip


@pytest.mark.parametrize("imported_first", [False, True])
@pytest.mark.parametrize("setting", ["0", "1"])
def test_the_setting_swaps(setting, imported_first, load_plugins, caplog):
    if imported_first:
        assert not is_live()
    load_plugins(setting)
    load_plugins(setting)
    assert is_live() == (setting == "1")
    assert not caplog.messages  # only a process that runs the model says that it is live


def test_every_target_is_swapped_and_none_is_imported_early(load_plugins):
    load_plugins()
    assert not REPLACED.keys() & sys.modules.keys()
    assert_swapped(REPLACED)


def test_another_plugins_hook_wraps_our_replacement(load_plugins, monkeypatch):
    ours = _mhc_v4.post
    monkeypatch.setattr(_mhc_v4, "post", ours)  # SGLang puts a hook in every module, ours too
    hooks = importlib.import_module(f"{LOADER}.hook_registry")
    hooks.HookRegistry.register(
        f"{KERNELS}.mhc.mhc_post", lambda inner: inner, hooks.HookType.AROUND
    )
    load_plugins()
    assert source.kernels().mhc_post() is ours


def test_an_unknown_setting_stops_sglang(load_plugins):
    with pytest.raises(
        SystemExit, match="SLOTMAP_SGLANG must be 1, 0, unset or any of mhc, got 'yes'"
    ):
        load_plugins("yes")


def test_another_version_with_the_same_code_is_accepted(load_plugins):
    importlib.import_module("sglang").__version__ = "1.1.0.dev7"
    load_plugins()
    assert is_live()


@pytest.mark.parametrize(
    ("module", "old", "new", "message"),
    [
        (f"{KERNELS}.mhc", "def prewarm_mhc_pre", "def prewarm", "prewarm_mhc_pre is missing"),
        (
            f"{MODELS}.deepseek_v4_mhc",
            "VALUE = 2.0",
            "VALUE = 1.0",
            "changed: .*MHC_POST_MULT_VALUE",
        ),
        (f"{KERNELS}.mhc_head", "sqrt: bool = False", "sqrt: bool = True", "fused_hc_head takes"),
        (f"{MODELS}.deepseek_v4_mhc", "    extend: bool", "    fp4: bool", "HcNextBoundary takes"),
        (f"{MODELS}.deepseek_v4_mhc", "world_size: int", "ranks: int", "run_attn_post takes"),
        (f"{MODELS}.hunyuan_v4", "def post_pre(self,", "def post_pre(self, q,", "post_pre takes"),
        (
            "sglang.srt.distributed.bootstrap",
            "def init_parallel_runtime",
            "def init_runtime",
            "cannot follow the workers: .*init_parallel_runtime is missing",
        ),
    ],
)
def test_a_changed_source_stops_sglang_and_nothing_is_swapped(
    module, old, new, message, load_plugins, tmp_path
):
    copy_with_edit(SGLANG, tmp_path, module, old, new)
    with pytest.raises(SystemExit, match=message):
        load_plugins()
    assert source.kernels().mhc_post is not _mhc_v4.post
