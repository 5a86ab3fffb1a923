"""V4.1's side stream, fused all-reduce and fused quantizers, which all stay SGLang's."""

import pytest
import torch

from benchmarks.models.sglang_source import BLACKWELL
from benchmarks.models.stand_ins import Settings
from slotmap import mhc, reference
from slotmap.integrations.sglang import _mhc_v41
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
