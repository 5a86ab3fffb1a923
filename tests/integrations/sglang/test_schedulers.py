"""The ranks' meeting and `SLOTMAP_VERIFY=1`, on SGLang's layers under a stand-in scheduler."""

import contextlib
import importlib
import logging
import os
import re
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from benchmarks.models.engine_process import read_tally
from benchmarks.models.sglang_source import SGLANG, on_one_rank
from benchmarks.models.stand_ins import Settings
from slotmap import mhc
from slotmap.integrations import _ranks
from slotmap.integrations._verify import Mismatch
from slotmap.integrations.sglang._mhc_hy import flash_boundary
from slotmap.integrations.sglang._plugin import register
from slotmap.integrations.sglang._targets import OVERRIDDEN_SETTINGS
from tests.integrations.sglang import layers, source
from tests.integrations.sglang.test_kernels import draw
from tests.support.gloo import run_on_two_processes

HIDDEN = 256


def provide(name, **values):
    """Gives a stubbed module these values. The plugin wraps those that it finds as it starts."""
    module = importlib.import_module(f"sglang.srt.{name}")
    vars(module).update(values)
    return module


def start_rank(plugin=True, **place):
    with on_one_rank(), mock.patch.dict(os.environ, SLOTMAP_SGLANG=str(int(plugin))):
        vars(provide("runtime_context").get_parallel()).update(place)
        bootstrap = provide("distributed.bootstrap", init_parallel_runtime=lambda: None)
        register()
        bootstrap.init_parallel_runtime()


def meet(mesh):
    rank = dist.get_rank()
    start_rank(tp_size=2, tp_rank=rank)
    dist.barrier()
    dist.group.WORLD.get_group_store().delete_key(f"slotmap/{rank}")
    dist.barrier()
    _ranks.PATIENCE_S = 0.2
    if rank:
        with pytest.raises(RuntimeError, match=r"no plugin on rank 0; mhc of build \S+ on rank 1"):
            start_rank(pp_size=2, pp_rank=1)
    else:
        start_rank(plugin=False, pp_size=2)


def test_every_rank_has_the_plugin_or_the_start_fails():
    assert SGLANG.folder  # or the test is skipped
    run_on_two_processes(meet)


def test_a_rank_waits_for_those_launched_with_it(monkeypatch):
    monkeypatch.setattr(dist, "get_rank", lambda: 13)
    with mock.patch.object(_ranks, "join") as join:
        start_rank(tp_size=4, tp_rank=1, pp_size=2, pp_rank=1)
    assert join.call_args.args[1] == range(8, 16)


@pytest.mark.parametrize("setting", [None, *OVERRIDDEN_SETTINGS])
def test_a_rank_says_that_it_is_live_and_what_it_overrides(setting, monkeypatch, caplog):
    monkeypatch.setattr(dist, "get_rank", lambda: 0)
    if setting:
        monkeypatch.setenv(setting, "1")
    logging.getLogger("sglang.slotmap").setLevel(logging.NOTSET)
    monkeypatch.setattr(logging.getLogger(), "level", logging.ERROR)  # as `sglang.Engine` has it
    start_rank()
    live, *others = caplog.messages
    assert live.startswith("slotmap is live in SGLang 1.0.1: mhc (rank 0, ")
    assert others == [f"slotmap's kernels run in place of those chosen by {setting}."] * bool(
        setting
    )


def test_no_setting_of_sglangs_for_mhc_is_overlooked():
    settings = re.findall(
        r"(SGLANG_OPT\w*_M?HC_?\w*) =", SGLANG.path("sglang.srt.environ").read_text()
    )
    honoured = "SGLANG_OPT_DSV41_MEGA_MHC_PREFILL", "SGLANG_OPT_FUSE_MHC_POST_PRE"
    assert sorted(settings) == sorted([*OVERRIDDEN_SETTINGS, *honoured])


@pytest.fixture
def scheduler(monkeypatch):
    """Its batch is a function. SGLang's side of each comparison is its own torch code."""

    class Tail:
        maybe_create = classmethod(lambda cls, model: cls())

    class Scheduler:
        def init_model_worker(self):
            return "loaded"

        def run_batch(self, batch):
            return batch()

        def on_idle(self):
            pass

    monkeypatch.setenv("SLOTMAP_SGLANG", "1")
    monkeypatch.setenv("SLOTMAP_VERIFY", "1")
    with source.in_plain_torch():
        provide("managers.scheduler", Scheduler=Scheduler)
        provide("arg_groups.cuda_graph_hook", parse_cuda_graph_config=lambda args: dict(args))
        provide("runtime_context", get_forward=lambda: Settings(forward_batch=None))
        provide("models.deepseek_v4_replay_tail", DecoderReplayTail=Tail)
        source.model("glm5_next").is_cross_layer_mhc_fusion_enabled = lambda: True
        register()
        yield Scheduler()


def batch_of(make):
    model, x = make(HIDDEN), torch.randn(33, HIDDEN).bfloat16()
    return lambda: model(x)


def spoil(monkeypatch, function, field, tokens=slice(None)):
    right = getattr(mhc, function)

    def wrong(*args, **kwargs):
        results = right(*args, **kwargs)
        (getattr(results, field) if field else results)[tokens] *= 1.05
        return results

    monkeypatch.setattr(mhc, function, wrong)


COMPARED = {
    layers.DeepSeekV4: {
        "DeepseekV4DecoderLayerBase.hc_pre": 4, "post": 4, "fused_hc_head": 1,
        "DeepseekV4ModelNextN.hc_head": 1, "hc_head_torch": 1,
    },
    layers.DeepSeekV41: {
        "_combine": 1, "_mix_stats_impl": 1, "_post_fusion": 3, "post": 1, "mhc_combine": 1,
    },
    layers.Glm: {
        "_mhc_pre_dispatch": 2, "Glm5NextDecoderLayer.hc_ffn_post_pre": 2, "_mhc_post_dispatch": 2,
    },
    layers.Xing: {"mHCModule.hc_pre": 4, "_mhc_post_dispatch": 4},
    layers.Hy: {
        "HYV4HCLayer.pre": 2, "HYV4HCLayer.post_pre": 2, "HYV4HCLayer.post": 2,
        "HYV4HCHeadLayer.forward": 1,
    },
}  # fmt: skip


@pytest.mark.parametrize("make", COMPARED, ids=lambda make: make.__name__)
def test_each_call_of_a_batch_is_compared_and_none_of_a_warm_up(make, scheduler, caplog):
    batch = batch_of(make)
    unchecked = batch()
    for _ in range(2):  # the second is reported only once the scheduler is idle
        assert torch.equal(scheduler.run_batch(batch), unchecked)
    scheduler.on_idle()
    assert read_tally(caplog.text)["calls"] == {name: 2 * n for name, n in COMPARED[make].items()}


@pytest.mark.parametrize(
    ("make", "function", "field", "message"),
    [
        (layers.DeepSeekV4, "pre", "layer_input", "DeepseekV4DecoderLayerBase.hc_pre: result 0"),
        (layers.DeepSeekV41, "collapse", None, "_combine: result 0"),
        (layers.DeepSeekV41, "post_pre", "residual", "_post_fusion: result 0"),
        (layers.DeepSeekV41, "post_pre", "layer_input", "_post_fusion: result 2"),
        (layers.DeepSeekV41, "post_pre", "comb_mix", "_post_fusion: result 5"),
        (layers.Glm, "pre", "layer_input", "_mhc_pre_dispatch: result 2"),
        (layers.Glm, "post_pre", "comb_mix", "Glm5NextDecoderLayer.hc_ffn_post_pre: result 2"),
        (layers.Xing, "pre", "post_mix", "mHCModule.hc_pre: result 2"),
        (layers.Hy, "head", None, "HYV4HCHeadLayer.forward: result 0"),
    ],
)
def test_a_wrong_result_stops_the_batch(make, function, field, message, scheduler, monkeypatch):
    spoil(monkeypatch, function, field)
    with pytest.raises(Mismatch, match=f"slotmap differs from SGLang in {message} is off"):
        scheduler.run_batch(batch_of(make))


@pytest.mark.parametrize("norms_output", [False, True])
def test_flashs_boundary_is_compared_unless_it_was_sglangs(norms_output, scheduler):
    kernels, a = source.kernels("hy4_ihc"), draw("cpu", 3, HIDDEN, rows=8, scales=2)
    arguments = {
        "output": a.x, "residual": a.residual, "post": a.post,
        **dict(zip(("hc_fn", "hc_scale", "hc_base"), a.weights, strict=True)),
        "magnitude": 2.0, "norm_eps": 1e-6, "hc_eps": 1e-6,
        "rms_weight": a.norm.weight, "rms_eps": 1e-6,
        "out_norm_weight": a.norm.weight if norms_output else None, "out_norm_eps": 1e-6,
        "single_pass": True,
    }  # fmt: skip
    kernels.hy4_ihc_single_pass = lambda **given: flash_boundary(
        **given | {"magnitude": 1.9, "single_pass": True}
    )
    differs = pytest.raises(Mismatch, match="post_pre_norm_triton: result 2 is off")
    with contextlib.nullcontext() if norms_output else differs:
        results = scheduler.run_batch(lambda: kernels.hy4_ihc_post_pre_norm(**arguments))
        assert torch.equal(results[2], kernels.hy4_ihc_single_pass(**arguments)[2])


def test_only_padding_is_ignored(scheduler, monkeypatch):
    padded = Settings(positions=torch.arange(33), _original_num_tokens=30)
    provide("runtime_context", get_forward=lambda: Settings(forward_batch=padded))
    spoil(monkeypatch, "post", None, slice(30, None))
    scheduler.run_batch(batch_of(layers.Xing))
    padded._original_num_tokens = 31
    with pytest.raises(Mismatch, match="in token 30"):
        scheduler.run_batch(batch_of(layers.Xing))


def test_graphs_are_turned_off_aloud_and_a_choice_of_them_is_refused(scheduler, caplog):
    provide("arg_groups.overrides", declare_resolution=lambda args, _, **new: args.update(new))
    parsed = provide("arg_groups.cuda_graph_hook").parse_cuda_graph_config({})
    assert parsed == {"disable_cuda_graph": True}
    assert "the model runs without CUDA graphs" in caplog.text
    assert provide("models.deepseek_v4_replay_tail").DecoderReplayTail.maybe_create(None) is None
    provide("model_executor.cuda_graph_config", cuda_graph_fully_disabled=lambda: True)
    assert scheduler.init_model_worker() == "loaded"
    provide("model_executor.cuda_graph_config", cuda_graph_fully_disabled=lambda: False)
    with pytest.raises(RuntimeError, match="cannot check CUDA graphs"):
        scheduler.init_model_worker()
