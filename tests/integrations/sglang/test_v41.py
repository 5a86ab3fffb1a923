"""What stays SGLang's in V4.1: its side stream, and the kernels that do other work as well."""

import dataclasses
import importlib
import sys

import pytest
import torch

from benchmarks.models.sglang_source import BLACKWELL, HOPPER, SGLANG, on_one_rank
from benchmarks.models.stand_ins import Settings
from slotmap import mhc, reference
from slotmap.integrations.sglang import _mhc_v41
from slotmap.integrations.sglang._plugin import register
from tests.integrations.sglang import layers, source
from tests.integrations.sglang.source import kernels, model
from tests.support.decoder import assert_near, record_calls
from tests.support.late_streams import late_streams

HIDDEN = 5120  # the only width that SGLang fuses


@pytest.mark.parametrize(
    ("mode", "tokens", "forks"),
    [("DECODE", 5, 4), ("DECODE", 65, 0), ("TARGET_VERIFY", 1, 4), ("EXTEND", 5, 0)],
)
def test_the_mixes_take_the_side_stream_when_sglang_has_one(
    mode, tokens, forks, device, monkeypatch
):
    x = torch.randn(tokens, 256, device=device).bfloat16()
    with source.with_plugin():
        v41 = layers.DeepSeekV41(256, device)
        expected, graphs = v41(x, mode), late_streams(device, monkeypatch)
        side = torch.cuda.Stream()
        for layer in v41.layers:
            layer.hc_stats_stream = side
        assert torch.equal(graphs.capture(lambda: v41(x, mode)), expected)
    assert graphs.forks == [side] * forks


@pytest.fixture
def layer():
    with source.with_plugin(BLACKWELL), torch.no_grad():
        yield layers.DeepSeekV41(HIDDEN).layers[0]


@pytest.fixture
def inputs():
    return torch.randn(5, HIDDEN).bfloat16(), torch.randn(5, 4, HIDDEN).bfloat16()


def run_post(layer, out, residual, **next_takes):
    v41 = model("deepseek_v4_mhc")
    options = {"accepts_mxfp8": False, "hc": layer.ffn_hc, "extend": True} | next_takes
    boundary = v41.make_boundary(layer.post_attention_layernorm, **options)
    return v41.run_attn_post(
        layer.attn_hc, out, residual, stats_stream=None, next=boundary, world_size=2
    )


def test_a_fused_all_reduce_stays_and_gets_our_mixes(layer, inputs):
    def all_reduce(world_size, partial, residual, post, comb, pre, norm_weight, eps):
        options = {"norm_weight": norm_weight, "config": mhc.Config(norm_eps=eps)}
        total = world_size * partial
        return total, *reference.post_collapse(total, residual, post, comb, pre, **options)[:2]

    v41, (x, residual) = model("deepseek_v4_mhc"), inputs
    v41.ar_fusion = Settings(all_reduce_mhc_post_combine_norm=all_reduce)
    got, expected = run_post(layer, v41.AttnOutput(x / 2), residual), run_post(layer, x, residual)
    assert_near(got.residual, expected.residual, 1e-3)
    assert_near(got.input.rows, expected.input.rows, 1e-3)


@pytest.mark.parametrize(
    ("next_takes", "kernel", "argument"),
    [
        ({"accepts_mxfp8": True}, "mhc_post_combine_norm_decode", "quant"),
        ({"mega_moe_input": lambda y: Settings()}, "mhc_post_combine_norm_decode", "moe_input"),
        ({"accepts_mxfp8_deepgemm": True}, "mhc_mega_boundary", "y_fp8"),
    ],
    ids=["FlashInfer", "Mega MoE", "DeepGEMM"],
)
def test_a_quantizer_fused_into_the_post_step_stays(
    next_takes, kernel, argument, layer, inputs, monkeypatch
):
    v41, is_mega, seen = model("deepseek_v4_mhc"), kernel == "mhc_mega_boundary", []
    monkeypatch.setenv("SGLANG_OPT_DSV41_MEGA_MHC_PREFILL", str(int(is_mega)))

    def record(*args, **kwargs):
        seen.append(kwargs[argument])
        return ["theirs"] * (3 if is_mega else 4)

    setattr(v41, kernel, record)
    assert run_post(layer, *inputs, **next_takes).streams == "theirs"
    assert [value is not None and value is not False for value in seen] == [True]


def test_a_quantizer_fused_into_the_collapse_stays(layer, inputs, monkeypatch):
    v41, quantized = model("deepseek_v4_mhc"), []
    v41.Mxfp8SwizzledInput = lambda *pair: pair
    kernels("hc_combine_norm").hc_combine_norm_mxfp8 = lambda *args: ("rows", "fp8", "scales")
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    assert v41.combine(layer.attn_hc, v41.HcState(inputs[1], torch.rand(5, 4)), quantized) == "rows"
    assert quantized == [("fp8", "scales")]


def test_a_norm_with_other_rounding_is_called_and_not_fused(layer, inputs, monkeypatch, caplog):
    _mhc_v41._say.cache_clear()
    norm, normed = layer.post_attention_layernorm, []
    norm.cast_x_before_out_mul = True
    norm.register_forward_hook(lambda module, args, result: normed.append(result))
    calls = record_calls(monkeypatch)
    layer_input = model("deepseek_v4_mhc").combine(layer.ffn_hc, run_post(layer, *inputs))
    assert calls == ["coefficients", "post", "collapse"]
    assert layer_input is normed[0]
    assert (
        "slotmap leaves a collapse to SGLang: its norm is not a plain RMSNorm." in caplog.messages
    )


@pytest.mark.parametrize("extend", [True, False])
def test_mega_mhc_runs_the_prefill_of_a_user_who_asks_for_it(
    extend, layer, inputs, monkeypatch, caplog
):
    _mhc_v41._say.cache_clear()
    monkeypatch.setenv("SGLANG_OPT_DSV41_MEGA_MHC_PREFILL", "1")
    model("deepseek_v4_mhc").mhc_mega_boundary = lambda *args, **kwargs: ["theirs"] * 3
    assert isinstance(run_post(layer, *inputs, extend=extend).streams, str) == extend
    assert ("SGLANG_OPT_DSV41_MEGA_MHC_PREFILL is set" in caplog.text) == extend


@pytest.mark.parametrize("tokens", [5, 4096])
@pytest.mark.parametrize("takes", ["accepts_mxfp8", "accepts_mxfp8_deepgemm"])
def test_in_deterministic_mode_we_norm_every_size_of_batch(takes, tokens, monkeypatch):
    """From 4,096 rows SGLang has a kernel of its own, which is a stub here."""
    mode, ops = {"is_batch_invariant_mode_enabled": lambda: True}, "sglang.srt.batch_invariant_ops"
    values = {ops: mode, f"{ops}.batch_invariant_ops": mode}
    x, residual = (torch.randn(1, *shape, HIDDEN).bfloat16() for shape in ((), (4,)))
    with source.with_plugin(BLACKWELL, values), torch.no_grad():
        v41, layer = model("deepseek_v4_mhc"), layers.DeepSeekV41(HIDDEN).layers[0]
        options = {"accepts_mxfp8": False, takes: True}
        boundary = v41.make_boundary(layer.post_attention_layernorm, **options)

        def norm(rows):
            mixes = torch.ones(1, 4), torch.ones(1, 4), torch.eye(4)[None]
            y, streams, *mixes = (t.repeat_interleave(rows, 0) for t in (x, residual, *mixes))
            return v41._post_fusion(layer.attn_hc, y, streams, mixes, boundary)

        calls = record_calls(monkeypatch)
        alone, state = norm(1), norm(tokens)
        assert torch.equal(state.input.rows[-1], alone.input.rows[0])
        unfused = v41.combine(layer.ffn_hc, alone.with_residual(alone.residual), quantized=[])
        assert torch.equal(unfused, alone.input.rows)
    assert calls == ["post_collapse", "post_collapse", "collapse"]


@pytest.mark.parametrize("platform", [HOPPER, BLACKWELL], ids=["Hopper", "Blackwell"])
def test_no_copy_of_fn_stands_in_the_way_of_a_weight_update(platform, inputs, monkeypatch):
    updater = "sglang.srt.model_executor.model_runner_components.weight_updater"
    published = dataclasses.replace(SGLANG, real=SGLANG.real | {updater})
    values = {"sglang.srt.layers.deep_gemm_wrapper.configurer": {"ENABLE_JIT_DEEPGEMM": True}}
    monkeypatch.setitem(sys.modules, "deep_gemm", Settings(tf32_hc_prenorm_gemm=print))
    monkeypatch.setenv("SLOTMAP_SGLANG", "1")
    with on_one_rank(platform, published, values), torch.no_grad():
        refusal = importlib.import_module(updater)._unsupported_derived_weight_cache_error
        layer = layers.DeepSeekV41(HIDDEN, model_type="deepseek_v41").layers[0]
        layer.self_attn = layer.mlp = None  # as stand-ins they would claim any attribute
        layer.refresh_mhc_norm_weight_cache()
        assert "Online weight updates are not supported" in refusal(layer)
        register()
        layer.refresh_mhc_norm_weight_cache()
        assert refusal(layer) is None
        layer.hc_attn_fn.zero_()
        pre_mix, _, _ = model("deepseek_v4_mhc").mix_stats(layer.attn_hc, inputs[1])
        assert_near(pre_mix, (layer.hc_attn_base[:4].sigmoid() + layer.hc_eps).expand(5, 4), 1e-5)
