"""What the engine benchmarks do around an engine: their processes, their checks and their sums."""

import importlib
import json
import os
import time
from types import SimpleNamespace

import pytest
import torch

from benchmarks.integrations import deepseek_pairs, step_trace
from benchmarks.integrations.vllm_deepseek import VLLM
from benchmarks.models.deepseek import BATCHES, MODELS, randomize, save_tokenizer
from benchmarks.models.engine_process import EngineFailed, EngineProcess
from tests.integrations.vllm import source as vllm_source

TALLY = (
    "slotmap agrees with vLLM in 15 calls of real requests (BlockTables.compute_slot_mappings 3, "
    "mhc_fused_post_pre_tilelang 12). The worst error is 1.0e-03 in a mix and 4.0e-03 in an "
    "activation."
)


class Toy:
    def setting(self, name):
        return os.environ[name]

    def hang(self):
        time.sleep(60)


def test_a_process_has_its_settings_and_reports_its_failure(tmp_path):
    engine = EngineProcess(Toy, True, {"MORE": "yes"}, log := tmp_path / "log")
    names = "SLOTMAP_VLLM", "VLLM_HOST_IP", "VLLM_NO_USAGE_STATS", "MORE"
    assert [engine.call("setting", name) for name in names] == ["1", "127.0.0.1", "1", "yes"]
    for _ in range(2):
        with pytest.raises(EngineFailed, match=f"its traceback is in {log}"):
            engine.call("setting", "NO_SUCH_SETTING")
    assert "KeyError: 'NO_SUCH_SETTING'" in log.read_text()


def test_a_process_that_hangs_is_ended():
    engine = EngineProcess(Toy, False)
    engine.ask("hang")
    with pytest.raises(EngineFailed, match=r"no answer in 0\.1 s"):
        engine.answer(0.1)
    with pytest.raises(EngineFailed, match="an engine failed"):
        engine.call("hang")


def test_mixes_beside_a_matmul_cost_a_step_nothing():
    spans = {"mhc_post": (100, 4), "mhc_mixes": (104, 8), "gemm": (105, 5), "attention": (114, 6)}
    step = [{"name": name, "ts": ts, "dur": dur} for name, (ts, dur) in spans.items()]
    assert step_trace.split_time(step) == {"mhc_alone": 7, "others": 11, "idle": 2}
    assert step_trace.by_name(step * 2)[0] == {"name": "mhc_mixes", "calls": 2, "us": 16}


def test_a_weight_depends_on_its_name_alone():
    weights = [torch.empty(24, 4096) for _ in range(3)]
    for name, weight in zip(("0.hc_fn", "1.hc_fn", "0.hc_fn"), weights, strict=True):
        randomize(name, weight)
    assert torch.equal(weights[0], weights[2])
    assert not torch.equal(weights[0], weights[1])
    assert weights[0].std().item() == pytest.approx(1 / 64, rel=0.02)


def test_fp4_experts_keep_activations_near_unit_size():
    packed, scales = (torch.empty(2, 64, 5120 // each, dtype=torch.uint8) for each in (2, 32))
    randomize("ffn.experts.w13_weight", packed)
    randomize("ffn.experts.w13_weight_scale", scales)
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[
        torch.stack([packed, packed >> 4], -1).long() & 7
    ]
    rows = sizes.view(2, 64, -1, 32) * scales.view(torch.float8_e8m0fnu).float()[..., None]
    assert 0.7 < rows.flatten(2).norm(dim=-1).mean() < 1.42


def test_engrams_tables_and_tokenizer_are_as_vllm_needs_them(tmp_path):
    config = MODELS["v41-engram"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    save_tokenizer(tmp_path)
    tokenizer = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(tmp_path)
    with vllm_source.imported("mhc"):
        engram = importlib.import_module("vllm.models.deepseek_v41.common.engram")
        layout = engram.EngramLayout(SimpleNamespace(**config))
        assert engram.build_compressed_token_map(tokenizer)[1] == layout.compressed_vocab_size
    for primes, rows in zip(layout.primes, layout.num_embeddings, strict=True):
        assert sum(map(sum, primes)) <= rows


def run_deepseek(monkeypatch, tmp_path, **changes):
    """With processes that answer from a table, which `changes` edits for the plugin's side."""

    class Canned:
        def __init__(self, make, plugin, settings, log):
            side = "slotmap" if plugin else "vllm"
            answers = {"tables_from": side, "kernel": f"{side}::mhc::boundary", "log": TALLY}
            self.answers, self.step_us = answers | (changes if plugin else {}), 110 - 10 * plugin
            log.write_text(self.answers["log"] if "SLOTMAP_VERIFY" in settings else "")
            self.batches = map(str, BATCHES)
            self.ask = self.close = lambda *args: None

        def answer(self, patience_s):
            if "error" in self.answers:
                raise EngineFailed(self.answers["error"])
            return self.answers | {"start_s": 9}

        def call(self, method, *args):
            batches = [str(batch) for batch in BATCHES]
            if method == "next_batch":
                return next(self.batches, None)
            if method == "step_us":
                return 1.0, self.step_us, self.answers.get("tiny_kernel_us", 1.0)
            if method == "prefill_us":
                return self.step_us
            return {
                "parts_us": {batch: {"idle": 5} for batch in batches},
                "kernels": {batch: [{"name": self.answers["kernel"]}] for batch in batches},
            }

    monkeypatch.setattr(deepseek_pairs, "EngineProcess", Canned)
    return deepseek_pairs.run(VLLM, ["v4"], tmp_path, 1)


def test_a_model_that_agrees_gets_its_figures(monkeypatch, tmp_path):
    results, faults = run_deepseek(monkeypatch, tmp_path)
    lines = list(deepseek_pairs.tabulate(VLLM, results))
    assert faults == []
    assert lines[2] == "| v4 | step" + " | 110 → 100 (1.100)" * 5 + " |"
    assert lines[-2] == (
        "v4: 15 calls agree with vLLM's, to 1.0e-03 in a mix and 4.0e-03 in an activation."
    )
    assert lines[-1] == "v4: the first token came after 9 → 9 s."


def test_a_round_counts_only_if_both_sides_launch_kernels_equally_fast():
    def engine(readings):
        return SimpleNamespace(call=lambda method: readings.pop(0))

    stock = engine([(1.2, 115, 1.2)] * 20 + [(1.0, 100 + i, 1.0) for i in range(9)])
    ours = engine([(1.0, 100, 1.0)] * 29)
    chosen = deepseek_pairs.time_step({"stock": stock, "slotmap": ours})
    assert chosen == {"stock": 104, "slotmap": 100, "tiny_kernel": 1.0}


@pytest.mark.parametrize(
    ("changes", "fault"),
    [
        ({"log": ""}, "slots and mHC were verified"),
        ({"log": TALLY.replace("post_pre", "post")}, "slots and mHC were verified"),
        ({"tables_from": "vllm"}, "each class of block tables is live"),
        ({"kernel": "mhc_tilelang"}, "slotmap's mHC kernels run"),
        ({"tiny_kernel_us": 1.2}, "held steady in only 0 of 90 rounds"),
        ({"error": "it fell over"}, "v4: it fell over"),
    ],
)
def test_a_model_that_does_not_gets_none(changes, fault, monkeypatch, tmp_path):
    results, [found] = run_deepseek(monkeypatch, tmp_path, **changes)
    assert results == {}
    assert fault in found
