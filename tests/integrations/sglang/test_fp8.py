"""The FP8 copy between DeepSeek's published layers and SGLang's published FP8 linear."""

import dataclasses
import importlib
import logging
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from benchmarks.models.sglang_source import HOPPER, SGLANG, on_one_rank
from benchmarks.models.stand_ins import Settings, Sublayer
from slotmap import mhc
from slotmap.integrations import _fp8 as shared
from slotmap.integrations._verify import Mismatch, Verifier
from slotmap.integrations.sglang import _fp8
from slotmap.integrations.sglang._plugin import register
from tests.integrations.sglang import layers
from tests.integrations.sglang.source import model as module_of
from tests.mhc.test_fp8 import quantized

HIDDEN = 256
FP8, UTILS = (f"sglang.srt.layers.quantization.{name}" for name in ("fp8", "fp8_utils"))
SOURCE = dataclasses.replace(SGLANG, real=SGLANG.real | {FP8, UTILS})
FORMS = {"V4": layers.DeepSeekV4, "V4, fused": layers.DeepSeekV4, "V4.1": layers.DeepSeekV41}


class Linear(torch.nn.Module):
    __module__ = "sglang.linear"
    small_m_w8a16 = False

    def __init__(self, group):
        super().__init__()
        self.weight = torch.eye(HIDDEN).roll(1, 0).to(torch.float8_e4m3fn)
        self.weight_scale_inv = torch.ones(HIDDEN // group, HIDDEN // group)
        method = importlib.import_module(FP8).Fp8LinearMethod
        self.quant_method = object.__new__(method)
        vars(self.quant_method).update(
            dict.fromkeys(("use_marlin", "use_mxfp8", "use_npu_block_fp8", "block_fp8_as_mxfp8")),
            block_quant=True,
            weight_block_size=[group, group],
            w8a8_block_fp8_linear=gemm(_fp8.DEEPGEMM),
        )

    def forward(self, x):
        return self.quant_method.apply(self, x)


class MQALayer(Sublayer):
    __module__ = "sglang.attention"
    fuse_wqa_wkv = True

    def forward(self, x, x_quant, **_):
        return self.wqkv_a(x if x_quant is None else x_quant)


def gemm(name):
    return partial(getattr(importlib.import_module(UTILS), name), act_scale_ue8m0=True)


@pytest.fixture
def engine(monkeypatch):
    """`make()` gives a model, and `step()` its result and how often SGLang's quantizer ran."""

    def quantize(x, group, scale_ue8m0):
        launches.append(group)
        return quantized(x, group, torch.float32)

    def matmul(values, weight, scales, weight_scales, block, output_dtype, output=None):
        made.strides = scales.stride()
        x = values.float() * scales.repeat_interleave(block[1], 1)
        return (x @ weight.float().T).to(output_dtype)

    def make(form="V4, fused", group=128):
        fusing = module_of("deepseek_common.amd.deepseek_v4_fused_mhc")
        fusing._is_fused_mhc_post_pre_enabled = lambda: form == "V4, fused"
        model = FORMS[form](HIDDEN)
        for layer in model.layers:
            assert form == "V4.1" or bool(layer.use_fused_mhc_post_pre) == (form == "V4, fused")
            layer.self_attn = MQALayer()
            layer.self_attn.wqkv_a = Linear(group)
        return model

    def step(model):
        launches.clear()
        return model(x), len(launches)

    launches, x = [], torch.randn(5, HIDDEN).bfloat16()
    made = SimpleNamespace(make=make, step=step)
    values = {
        "sglang.kernels.ops.quantization.fp8_kernel": {_fp8.QUANTIZER: quantize},
        "sglang.srt.layers.quantization.kvfp4_tensor": {"E2M1_VALUES": []},
    }
    monkeypatch.setenv("SLOTMAP_SGLANG", "1")
    monkeypatch.setattr(shared, "is_on_hopper", lambda tensor: True)
    shared.tell.cache_clear()
    with on_one_rank(HOPPER, SOURCE, values):
        register()
        vars(importlib.import_module(UTILS)).update(
            w8a8_block_fp8_matmul_deepgemm=matmul, w8a8_block_fp8_matmul_triton=matmul
        )
        vars(importlib.import_module(FP8)).update(
            Mxfp8SwizzledInput=type("Swizzled", (), {}), use_intel_amx_backend=lambda layer: False
        )
        yield made


@pytest.mark.parametrize("group", [128, 32])
@pytest.mark.parametrize("form", FORMS)
def test_attention_takes_the_copy_and_gives_the_same_bits(engine, form, group, monkeypatch, caplog):
    model = engine.make(form, group)
    got, launches = engine.step(model)
    assert launches == 0
    assert engine.strides == ((1, 8) if group == 128 else (HIDDEN // group, 1))
    assert caplog.messages == ["slotmap writes the FP8 input of DeepSeek's attention."]
    monkeypatch.setattr(_fp8, "prepare", lambda residual, gain: None)
    expected, launches = engine.step(model)
    assert launches == layers.DEPTH
    assert torch.equal(got, expected)


def test_a_gemv_gets_rows_of_scales(engine, monkeypatch):
    monkeypatch.setenv("SGLANG_ENABLE_FP8_BLOCK_GEMV", "1")
    assert engine.step(engine.make())[1] == 0
    assert engine.strides == (HIDDEN // 128, 1)


def keep_a_bf16_weight(attention):
    attention.wqkv_a._block_fp8_bf16_weight = attention.wqkv_a.weight.bfloat16()
    attention.wqkv_a.quant_method.w8a8_block_fp8_linear = gemm(_fp8.TRITON)


def take_any_scale(attention):
    method = attention.wqkv_a.quant_method
    method.w8a8_block_fp8_linear = lambda gemm=method.w8a8_block_fp8_linear, **named: gemm(**named)


def become(value, name, module):
    value.__class__ = type(name, (type(value),), {"__module__": module})


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda a: a.register_forward_pre_hook(lambda *_: None), "it has a hook"),
        (lambda a: a.wqkv_a.register_forward_pre_hook(lambda *_: None), "it has a hook"),
        (lambda a: become(a.wqkv_a, "Linear", "sglang.srt.lora.layers"), "it has LoRA"),
        (lambda a: become(a.wqkv_a, "Linear", "mine"), "mine.Linear is not SGLang's own"),
        (lambda a: become(a, "Draft", "sglang.draft"), "Draft takes no quantized input"),
        (lambda a: setattr(a, "fuse_wqa_wkv", False), "its first projections are not fused"),
        (
            lambda a: become(a.wqkv_a.quant_method, "Other", FP8),
            "its weights are not FP8 in blocks",
        ),
        (take_any_scale, "its scales are not powers of two"),
        (keep_a_bf16_weight, "a quantized input would take another GEMM"),
    ],
)
def test_any_other_linear_quantizes_for_itself(engine, change, reason, caplog):
    model = engine.make()
    change(model.layers[1].self_attn)
    assert [engine.step(model)[1] for _ in range(2)] == [1, 1]
    assert caplog.messages[1:] == [
        f"slotmap leaves the input of DeepSeek's attention to SGLang, since {reason}."
    ]


def test_a_read_that_changes_our_layer_input_gets_no_copy(engine):
    def read(call, residual, gain):
        copy = _fp8.prepare(residual, gain)
        assert copy is not None
        x = _fp8.offer(mhc.collapse(residual, "first", norm_weight=gain, fp8_out=copy))
        return 2 * x, SimpleNamespace(quantized=None)

    call = Settings(attention=True, layer=engine.make().layers[0])
    residual = torch.randn(5, 4, HIDDEN).bfloat16()
    assert _fp8.read_with_copy(read, call, residual, residual[0, 0])[1].quantized is None


@pytest.mark.parametrize("part", ["values", "scales"])
def test_verifying_holds_the_copy_against_sglangs(engine, part, monkeypatch, caplog):
    verifier, model = Verifier("SGLang", logging.getLogger("sglang.slotmap")), engine.make("V4")
    monkeypatch.setattr(_fp8, "verifier", verifier)
    with verifier.step():
        engine.step(model)
    assert f"({_fp8.QUANTIZER} {layers.DEPTH})" in caplog.text

    def spoiled(*args, fp8_out, right=mhc.pre, **kwargs):
        results = right(*args, fp8_out=fp8_out, **kwargs)
        if fp8_out is not None:
            fp8_out[part == "scales"][3, 1] = 0.625
        return results

    monkeypatch.setattr(mhc, "pre", spoiled)
    with pytest.raises(Mismatch, match=rf"{part}: entry \[3, 1\]"), verifier.step():
        engine.step(model)
