"""Several ranks of the real engine, and `SLOTMAP_VERIFY=1` there. A case takes a minute or more."""

import re

import pytest
import torch

from benchmarks.models.engine_process import EngineFailed, read_tally
from tests.integrations.vllm.engines import Case, on_workers, running, serve

pytestmark = pytest.mark.gpu

CASES = [
    Case(model, **layout)
    for model, draft in (("v4", "mtp"), ("v41", "dspark"))
    for layout in ({"tp": 2, "draft": draft}, {"pp": 2}, {"dp": 2})
]


def worst(reports):
    """The largest error in an activation and in a mix, and the fewest tokens of any layer."""
    tallies = [tally for report in reports for tally in report["layers"].values()]
    activations, mixes, tokens = zip(*tallies, strict=True)
    assert all(error >= 0 for error in activations + mixes), tallies  # and so not NaN
    return max(activations), max(mixes), min(tokens)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_each_layer_of_each_rank_agrees_with_torch(case, tmp_path):
    with running(case, tmp_path, TEST_ORACLE="1") as engines:
        on_workers(engines, "watch")
        hits = serve(engines)
        reports = on_workers(engines, "report")
        on_workers(engines, "transpose_one_comb", 0)
        serve(engines)
        spoiled = on_workers(engines, "report")

    activation, mix, tokens = worst(reports)
    print(f"{case}: {activation:.1e} in an activation, {mix:.1e} in a mix, {tokens:.0f} tokens")
    assert activation < 1e-2 and mix < 1e-3 and tokens > 32
    assert all(hits) or case.draft  # a draft gives up a prefix's last block
    assert worst(spoiled)[1] > 0.05
    layers = {name for one in reports for name in one["layers"]}
    assert len(layers) >= case.config()["num_hidden_layers"] + bool(case.draft)
    assert all(one["has_our_tables"] for one in reports)
    if case.tp > 1:
        assert reports[0]["hidden"] == reports[1]["hidden"] is not None
    logs = "".join(log.read_text() for log in tmp_path.glob("*.log"))
    live = re.findall(r"slotmap is live .*: block_tables, mhc \(rank (\d), cuda:0, NVIDIA", logs)
    assert sorted(live) == ["0", "1"]


def test_one_rank_without_the_plugin_stops_the_start(tmp_path):
    with (
        running(Case("v4", tp=2), tmp_path, plugin=False, TEST_PLUGIN_ON_RANK="1") as engines,
        pytest.raises(EngineFailed, match="an engine failed"),
    ):
        serve(engines)
    log = (tmp_path / "0.log").read_text()
    assert re.search(r"no plugin on rank 0; block_tables,mhc of build \S+ on rank 1", log)


@pytest.mark.parametrize(
    ("case", "bug", "message"),
    [
        (Case("v4", draft="mtp"), "move_one_slot", r"BlockTables.compute_slot_mappings: entry"),
        (Case("v41", tp=2, draft="dspark"), "transpose_one_comb", r"mhc_\w+: result 2 is off by"),
    ],
    ids=["a wrong slot", "a transposed comb on a rank that is not waited for"],
)
def test_verifying_passes_a_healthy_model_and_stops_a_wrong_one(case, bug, message, tmp_path):
    log = tmp_path / "0.log"
    with running(case, tmp_path, SLOTMAP_VERIFY="1") as engines:
        serve(engines)
        engines[0].call("idle")
        tally = read_tally(log.read_text())
        on_workers(engines, bug, case.tp - 1)
        with pytest.raises(EngineFailed, match="an engine failed"):
            serve(engines)
    print(f"{case}: {tally}")
    assert tally["calls"]["BlockTables.gather_block_tables"] >= 3 * 2
    assert any("post_pre" in name for name in tally["calls"])
    if case.model == "v4" and torch.cuda.get_device_capability() == (9, 0):
        assert tally["calls"]["per_token_group_quant_fp8"] > 0
    assert "the model runs without CUDA graphs" in log.read_text()
    assert re.search(f"slotmap differs from vLLM in {message}", log.read_text())
