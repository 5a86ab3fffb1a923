"""The FP8 copy between V4's published layer and vLLM's published quantizer, and in the engine."""

import importlib
import logging
import re
from types import SimpleNamespace

import pytest
import torch

from slotmap import mhc
from slotmap.integrations._patching import Rebinder
from slotmap.integrations._verify import Mismatch, Verifier
from slotmap.integrations.vllm import _fp8
from tests.integrations.vllm import layers
from tests.integrations.vllm import source as vllm_source
from tests.integrations.vllm.engines import Case, on_workers, running
from tests.integrations.vllm.source import TARGETS
from tests.mhc.cases import assert_same_bits
from tests.mhc.test_fp8 import assert_is_copy, quantized

FP8_UTILS = "vllm.model_executor.layers.quantization.utils.fp8_utils"
LINEAR = {"column_major_scales": True, "tma_aligned_scales": True, "use_ue8m0": True}


class Projection(torch.nn.Module):
    """Quantizes as vLLM's linears and experts do, and checks what it gets against what it gave."""

    __module__ = "vllm.linear"

    def __init__(self, **options):
        super().__init__()
        self.options = {"group_size": 128} | options

    def forward(self, x):
        quantize = importlib.import_module(FP8_UTILS).per_token_group_quant_fp8
        values, scales = quantize(x.view(-1, x.shape[-1]), **self.options)
        if _fp8.verifier is None:
            assert_is_copy((values, scales), x)
        self.strides = scales.stride()
        return (values.float() * scales.repeat_interleave(self.options["group_size"], 1)).to(x)


class Sublayer(torch.nn.Module):
    __module__ = "vllm.sublayer"

    def __init__(self, name, projection):
        super().__init__()
        self.add_module(name, projection)
        self.run = lambda x: getattr(self, name)(x)

    def forward(self, *args):
        return self.run(args[1] if hasattr(self, "fused_wqa_wkv") else args[0])


@pytest.fixture
def model(monkeypatch, caplog):
    """One layer. `step()` runs it, and returns how often vLLM's kernel ran."""

    def kernel(x, values, scales, group, *rest):
        launches.append(x.shape)
        for given, made in zip((values, scales), quantized(x, group, torch.float32), strict=True):
            given.copy_(made)

    def step(tokens=5, x=None):
        launches.clear()
        with torch.inference_mode():
            x = layers.activations("cpu", tokens) if x is None else x
            made.result = layers.run_v4([layer], x)
        return len(launches)

    launches = []
    with vllm_source.imported("mhc"):
        vars(importlib.import_module(FP8_UTILS)).update(
            current_platform=SimpleNamespace(
                is_cuda_alike=lambda: True, fp8_dtype=lambda: torch.float8_e4m3fn
            ),
            get_fp8_min_max=lambda: (-448, 448),
            get_tma_aligned_size=lambda size, element: size + -size % (16 // element),
        )
        importlib.import_module("vllm.utils.deep_gemm").is_deep_gemm_e8m0_used = lambda: True
        monkeypatch.setattr(torch.ops._C, "per_token_group_fp8_quant", kernel, raising=False)
        monkeypatch.setattr("slotmap.integrations._fp8.is_on_hopper", lambda tensor: True)
        _fp8.tell.cache_clear()
        layer = layers.v4_layer(layers.HIDDEN, "cpu", layers.ODD_CONFIG)
        attn, ffn = (
            Sublayer("fused_wqa_wkv", Projection(**LINEAR)),
            Sublayer("experts", Projection()),
        )
        vars(layer).update(attn=attn, ffn=ffn)
        made = SimpleNamespace(step=step, attn=attn, ffn=ffn, log=lambda: caplog.messages)
        yield made


def left(reason, sublayer="attention"):
    return f"slotmap leaves the input of V4's {sublayer} to vLLM, since {reason}"


def assert_left_once(model, reason):
    assert [model.step() for _ in range(4)] == [2, 1, 1, 1]
    [line] = (line for line in model.log() if "attention" in line)
    assert line.startswith(left(reason))


@pytest.mark.parametrize("streams", [(), (4,)], ids=["from an embedding", "from streams"])
def test_after_the_first_step_no_quantizer_runs_and_no_bit_changes(streams, model):
    x = layers.activations("cpu", 5, *streams)
    assert model.step(x=x) == 2
    expected = model.result
    assert model.step(x=x) == 0
    assert_same_bits(model.result, expected)
    assert model.log() == [
        f"slotmap writes the FP8 input of V4's {name}." for name in ("attention", "experts")
    ]


@pytest.mark.parametrize("tokens", [1, 5, 8])
@pytest.mark.parametrize(
    "options", [LINEAR, {"column_major_scales": True}, {"group_size": 32}], ids=str
)
def test_the_scales_have_the_strides_that_vllm_gives_them(options, tokens, model):
    linear = model.attn.fused_wqa_wkv = Projection(**options)
    model.step(tokens)
    theirs = linear.strides
    assert (model.step(tokens), linear.strides) == (0, theirs)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"use_ue8m0": False}, "its scales are not powers of two"),
        ({"group_size": 64}, "its groups have 64 columns"),
        ({"eps": 1e-4}, "it is given an eps"),
    ],
)
def test_a_quantizer_with_other_bits_runs_as_before(options, reason, model):
    model.attn.fused_wqa_wkv = Projection(**options)
    assert_left_once(model, reason)


@pytest.mark.parametrize(
    ("module", "reason"),
    [("vllm.lora.layers", "it has LoRA"), ("mine", "mine.Other is not vLLM's")],
)
def test_only_vllms_own_linear_gets_a_copy(module, reason, model):
    model.attn.fused_wqa_wkv = type("Other", (Projection,), {"__module__": module})(**LINEAR)
    assert_left_once(model, reason)


@pytest.mark.parametrize(
    "other",
    [torch.clone, lambda x: x[:4], lambda x: x.view(torch.float16)],
    ids=["a clone", "a slice", "another dtype"],
)
def test_another_tensor_gets_no_copy(other, model):
    model.attn.run = lambda x: (model.attn.fused_wqa_wkv(other(x)), x)[1]
    assert_left_once(model, "per_token_group_quant_fp8 was not called on the layer input itself")


def test_a_change_in_place_is_seen_whenever_it_starts(model):
    assert [model.step(), model.step()] == [2, 0]
    model.attn.run = lambda x: (x[2:3].mul_(8), model.attn.fused_wqa_wkv(x))[1]
    assert [model.step(), model.step()] == [1, 1]
    assert model.log()[2:] == [left("the layer input is changed in place on its way there.")]


def test_a_hook_gets_no_copy_while_it_is_there(model):
    assert [model.step(), model.step()] == [2, 0]
    linear = model.attn.fused_wqa_wkv
    with linear.register_forward_pre_hook(lambda _, args: (args[0].data.mul_(8), None)[1]):
        assert model.step() == 1
    assert (model.step(), model.log()[2:]) == (0, [left("it has a hook.")])


def test_a_copy_is_handed_over_once_and_never_after_its_sublayer(model):
    linear, seen = model.attn.fused_wqa_wkv, []
    model.attn.run = lambda x: (seen.append(x), linear(x), linear(x))[2]
    model.ffn.run = lambda x: (linear(seen[-1]), x)[1]
    assert [model.step(), model.step()] == [3, 2]

    def fail(x):
        seen.append(x)
        raise KeyError

    model.attn.run = fail
    with pytest.raises(KeyError):
        model.step()
    seen[-1].data.mul_(8)  # which nothing counts
    linear(seen[-1])


def test_another_stream_gets_no_copy(model, monkeypatch):
    """As the shared experts of a small batch are on. Those of a large one only ask first."""
    shared, stream = Projection(**LINEAR), ["main"]
    monkeypatch.setattr(_fp8, "_place", lambda tensor: stream[0])

    def run(x):
        stream[0] = "aux" if len(x) < 8 else "main"
        shared(x)
        stream[0] = "main"
        return model.ffn.experts(x)

    model.ffn.run = run
    assert [model.step(tokens) for tokens in (9, 9, 3, 3)] == [3, 1, 1, 1]
    shared.options = model.ffn.experts.options
    model.ffn.experts.forward = lambda x: x
    assert model.step(3) == 1


def test_no_copy_is_made_for_a_batch_that_has_had_no_use_for_one(model, monkeypatch):
    """FlashInfer's GEMM quantizes a small batch for itself."""
    linear, post_pre, copies = model.attn.fused_wqa_wkv, mhc.post_pre, []
    model.attn.run = lambda x: linear(x) if len(x) >= 8 else x

    def watched(*args, fp8_out, **options):
        copies.append(fp8_out is not None)
        return post_pre(*args, fp8_out=fp8_out, **options)

    monkeypatch.setattr(mhc, "post_pre", watched)
    for tokens in 9, 9, 4, 4, 2, 8:
        model.step(tokens)
    assert copies[::2] == [False, True, True, False, False, True]


@pytest.mark.parametrize("part", ["values", "scales"])
def test_verifying_stops_a_wrong_copy_of_a_real_token(part, model, monkeypatch):
    verifier, post_pre = Verifier("vLLM", logging.getLogger("toy")), mhc.post_pre
    verifier.padding = lambda: torch.arange(5) == 4
    monkeypatch.setattr(_fp8, "verifier", verifier)

    def wrong(*args, fp8_out, **options):
        results = post_pre(*args, fp8_out=fp8_out, **options)
        fp8_out[part == "scales"][token, 3:4].as_strided((1,), (1,)).view(torch.uint8)[0] ^= 1
        return results

    model.step()
    monkeypatch.setattr(mhc, "post_pre", wrong)
    token = 4
    with verifier.step():
        model.step()
    assert "(per_token_group_quant_fp8 2)" in model.log()[-1]
    token = 2
    with pytest.raises(Mismatch, match=rf"quant_fp8's {part}: entry \[2, 3\]"), verifier.step():
        model.step()


def test_compiled_code_runs_vllms_quantizer(model):
    """Every FP8 model's quantizer is wrapped, and most of those are compiled."""
    utils = importlib.import_module(FP8_UTILS)
    utils.per_token_group_quant_fp8 = lambda x, *options: x + options[0]
    Rebinder("vllm", TARGETS).rebind([utils])
    compiled = torch.compile(
        lambda x: utils.per_token_group_quant_fp8(x, 128), backend="eager", fullgraph=True
    )
    assert compiled(torch.ones(1)) == 129


def quantizers_before_attention(step, num_layers):
    """For each layer, those that start between its first boundary and the next FP8 GEMM."""
    stores_layer_input = re.compile("slotmap::.*(reduce_collapse|fused)_kernel")
    boundaries = [i for i, name in enumerate(step) if stores_layer_input.search(name)]
    assert len(boundaries) >= 2 * num_layers, step
    found = []
    for attention, experts in zip(
        *(boundaries[k : 2 * num_layers : 2] for k in (0, 1)), strict=True
    ):
        gemms = [i for i in range(attention, experts) if "fp8_gemm" in step[i]]
        assert gemms, step[attention:experts]
        found.append(sum("quant" in name.lower() for name in step[attention : gemms[0]]))
    return found


@pytest.mark.gpu
def test_the_engines_trace_has_no_quantizer_between_a_boundary_and_attention(tmp_path):
    """In an eager prefill and a decode graph. With the copies turned off, the prefill has them."""
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    case = Case("v4")
    num_layers = case.config()["num_hidden_layers"]
    with running(case, tmp_path, VLLM_BLOCKSCALE_FP8_GEMM_FLASHINFER="0") as engines:
        prefill, decode = engines[0].call("trace")
        on_workers(engines, "refuse_fp8_copies")
        without, _ = engines[0].call("trace")
    log = (tmp_path / "0.log").read_text()
    print(*re.findall(r"slotmap (?:writes|leaves) .*", log), sep="\n")
    found = [quantizers_before_attention(step, num_layers) for step in (prefill, decode, without)]
    assert found == [[0] * num_layers, [0] * num_layers, [1] * num_layers]
    ours, theirs = (sum("quant" in name.lower() for name in step) for step in (prefill, without))
    assert theirs - ours == 2 * num_layers  # the experts' is gone too
