"""The plugin against vLLM's published source, which needs neither a GPU nor vLLM's dependencies."""

import importlib
import re
import sys

import pytest

from slotmap.integrations._patching import find_mismatches
from slotmap.integrations._source import Source
from slotmap.integrations.vllm import BlockTables, _mhc_v4
from slotmap.integrations.vllm._plugin import register
from tests.integrations.vllm import source as vllm_source
from tests.integrations.vllm.source import REPLACED, TARGETS, VLLM
from tests.support.published_source import assert_swapped, copy_with_edit

TABLES = "vllm.v1.worker.gpu.block_table"
OPS = "vllm.model_executor.layers.mhc"


@pytest.fixture
def switch(monkeypatch):
    """Sets SLOTMAP_VLLM and calls the entry point, over a vLLM that is not yet imported."""

    def switch(setting):
        monkeypatch.setenv("SLOTMAP_VLLM", setting)
        register()

    monkeypatch.delenv("SLOTMAP_ALLOW_UNTESTED", raising=False)
    monkeypatch.setenv("VLLM_RAY_EXTRA_ENV_VARS_TO_COPY", "")  # so that it is put back
    with VLLM.imported():
        yield switch


def live_parts():
    tables = importlib.import_module(TABLES).BlockTables is BlockTables
    mhc = importlib.import_module(vllm_source.V4_MODEL).mhc_pre_tilelang is _mhc_v4.pre
    return ["block_tables"] * tables + ["mhc"] * mhc


def test_an_unknown_setting_is_refused(monkeypatch):
    monkeypatch.setenv("SLOTMAP_VLLM", "yes")
    with pytest.raises(ValueError, match=r"SLOTMAP_VLLM must be 1, .* block_tables,mhc, got 'yes'"):
        register()


def test_every_replaced_name_and_signature_is_in_the_published_source():
    assert list(find_mismatches(Source("vllm", VLLM.folder), TARGETS)) == []


def test_no_model_with_these_hyper_connections_is_missed():
    uses = re.compile(rb"kernels\.mhc|layers\.mhc|ihc_boundary|IHCCarry")
    found = {
        file.relative_to(folder).parts[0]
        for folder in (VLLM.folder / "models", VLLM.folder / "model_executor/models")
        for file in folder.rglob("*.py")
        if uses.search(file.read_bytes())
    }
    assert found == {"deepseek_v4", "deepseek_v41", "glm5next", "hy_v4", "hy_v4_flash"}


def test_every_mhc_warmup_that_the_models_register_is_stopped():
    registered = set()
    for model in (vllm_source.V4_MODEL, vllm_source.V41_MODEL, vllm_source.GLM_MODEL):
        source = VLLM.path(model).read_text()
        registered.update(re.findall(r"\w*HC_\w+\.register_warmup", source))
    stopped = {name for names in TARGETS.values() for name in names if "register_warmup" in name}
    assert registered == stopped | {"MEGA_MHC_KERNEL.register_warmup"}  # Blackwell's, which stays


@pytest.mark.parametrize(
    ("setting", "parts", "imported_first"),
    [
        ("0", [], False),
        ("1", ["block_tables", "mhc"], True),
        ("block_tables", ["block_tables"], True),
        ("mhc", ["mhc"], False),
        ("block_tables,mhc", ["block_tables", "mhc"], False),
    ],
)
def test_a_setting_swaps_its_parts(setting, parts, imported_first, switch):
    if imported_first:
        assert live_parts() == []
    switch(setting)
    switch(setting)
    assert live_parts() == parts


def test_every_target_is_swapped_and_none_is_imported_early(switch):
    switch("1")
    assert not TARGETS.keys() & sys.modules.keys()
    assert_swapped(REPLACED)


def test_rays_data_parallel_actors_get_the_settings(switch, monkeypatch):
    monkeypatch.setenv("VLLM_RAY_EXTRA_ENV_VARS_TO_COPY", "THE_USERS_OWN")
    switch("mhc")
    copied = importlib.import_module(vllm_source.RAY_ENV).get_env_vars_to_copy()
    assert copied >= {"SLOTMAP_VLLM", "SLOTMAP_ALLOW_UNTESTED", "SLOTMAP_VERIFY", "THE_USERS_OWN"}


def test_a_nightly_with_the_same_code_is_accepted(switch):
    importlib.import_module("vllm").__version__ = "0.37.1rc1.dev412+g0123abc"
    switch("1")
    assert live_parts() == ["block_tables", "mhc"]


def test_a_changed_kernel_stops_its_part_alone(switch, tmp_path, monkeypatch):
    kernels = "vllm.model_executor.kernels.mhc.tilelang_kernels"
    copy_with_edit(
        VLLM, tmp_path, kernels, "T.serial(sinkhorn_repeat - 1)", "T.serial(sinkhorn_repeat - 2)"
    )
    message = rf"changed: {kernels}\.mhc_pre_big_fuse.* SLOTMAP_VLLM=block_tables would still work"
    with pytest.raises(RuntimeError, match=message):
        switch("1")
    assert live_parts() == []
    monkeypatch.setenv("SLOTMAP_ALLOW_UNTESTED", "1")
    switch("1")
    assert live_parts() == ["block_tables", "mhc"]
    layer = importlib.import_module(vllm_source.V4_MODEL).DeepseekV4DecoderLayer
    assert not hasattr(layer.forward, "__wrapped__")  # so it starts no side stream


@pytest.mark.parametrize(
    ("module", "old", "new", "message"),
    [
        (TABLES, "cp_rank: int", "rank: int", r"BlockTables.__init__ takes \(self, block_sizes"),
        (TABLES, "def get_dummy_slot", "def idle_slot", "BlockTables.idle_slot_mappings is new"),
        (TABLES, "slot_ids, PAD_ID)", "slot_ids, 0)", "_compute_slot_mappings_kernel.*=mhc would"),
        (vllm_source.V4_MODEL, "n_splits=1,", "n_splits=2,", "DeepseekV4DecoderLayer.forward"),
        (
            vllm_source.V41_OPS,
            "def _split_projection",
            "def _split",
            "_split_projection is missing",
        ),
        (vllm_source.V41_OPS, "    *,", "    *, reduce=True,", "mhc_pre_delayed_ampere takes"),
        (OPS, "tile_n: int", "tile: int", "forward_cuda takes"),
        (OPS, "norm_eps: float = 0.0", "norm_eps: float = 1e-6", "MHCPreOp.forward_cuda takes"),
        ("vllm.model_executor.kernels.mhc.warmup", "MHC_PRE_NORM", "NORM", "KERNEL.* is missing"),
    ],
)
def test_a_changed_source_is_refused_and_nothing_is_swapped(
    module, old, new, message, switch, tmp_path
):
    copy_with_edit(VLLM, tmp_path, module, old, new)
    with pytest.raises(RuntimeError, match=message):
        switch("1")
    assert live_parts() == []
