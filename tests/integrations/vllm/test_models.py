"""vLLM's own decoder layers, run through the plugin, against the reference."""

import importlib
from functools import partial

import pytest
import torch

from slotmap import reference
from slotmap.integrations.vllm import _mhc_v4
from tests.integrations.vllm import layers
from tests.integrations.vllm import source as vllm_source
from tests.integrations.vllm.layers import HIDDEN, ODD_CONFIG, TOLERANCE, activations
from tests.mhc.cases import assert_same_bits, capture, make_case
from tests.support.decoder import assert_near

pytestmark = pytest.mark.emulate


@pytest.fixture(scope="module", autouse=True)
def _plugin():
    with vllm_source.imported("mhc"):
        yield


@pytest.mark.parametrize("reuse_residual", [False, True])
@pytest.mark.parametrize("shape", [(5,), (5, 4), (0,)], ids=["embedding", "later stage", "idle"])
def test_v4(shape, reuse_residual, device):
    stack = [layers.v4_layer(HIDDEN, device, ODD_CONFIG) for _ in range(2)]
    x = activations(device, *shape)
    before = x.clone()
    assert_near(
        layers.run_v4(stack, x, reuse_residual), layers.run_reference(stack, x)[0], TOLERANCE
    )
    assert torch.equal(x, before)


@pytest.mark.parametrize("tokens", [5, 9], ids=["kept mixes", "fresh mixes"])
def test_v4s_first_boundary_has_the_bits_of_copies_of_the_embedding(tokens, device, monkeypatch):
    monkeypatch.setattr(_mhc_v4, "_KEPT_TOKENS", 8)
    monkeypatch.setattr(_mhc_v4, "_kept_mixes", {})
    case, constants = make_case(tokens, HIDDEN, device=device), (1e-6, 1e-6, 1e-6, 2.0, 20)
    copies = torch.stack([case.x] * 4, 1)
    expected = copies, *_mhc_v4.pre(copies, *case.weights, *constants, norm_weight=case.gain)
    got = _mhc_v4.pre_broadcast(case.x, *case.weights, *constants, norm_weight=case.gain)
    assert_same_bits(got, expected)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a real GPU")
def test_v4s_first_boundary_keeps_no_mixes_that_only_a_replay_would_fill(monkeypatch):
    monkeypatch.setattr(_mhc_v4, "_kept_mixes", {})
    case = make_case(5, HIDDEN)
    call = partial(_mhc_v4.pre_broadcast, case.x, *case.weights, 1e-6, 1e-6, 1e-6, 2.0, 20)
    graph, captured = capture(call)
    assert not _mhc_v4._kept_mixes
    expected = call()
    graph.replay()
    assert_same_bits(captured, expected)


def test_v4_head(device):
    residual = activations(device, 5, 4)
    weights = [torch.randn(shape, device=device) for shape in ((4, 4 * HIDDEN), 1, 4)]
    weights[0] /= 64
    head = importlib.import_module(vllm_source.V4_MODEL).hc_head_fused_kernel_tilelang
    got = head(residual, *weights, ODD_CONFIG.rms_eps, ODD_CONFIG.pre_eps)
    assert_near(got, reference.head(residual, *weights, config=ODD_CONFIG), TOLERANCE)


def test_glm(device):
    stack = [layers.glm_layer(HIDDEN, device, ODD_CONFIG, index) for index in range(2)]
    x = activations(device, 5)
    assert_near(layers.run_glm(stack, x), layers.run_reference(stack, x)[0].mean(1), TOLERANCE)


@pytest.mark.parametrize("tokens", [0, 5, 49])
def test_v41(tokens, v41_stack, device):
    stack, x = v41_stack(), activations(device, tokens)
    layers.check_v41(layers.run_v41(stack, x), stack, x)


def test_v41_as_a_later_pipeline_stage(v41_stack, device):
    stack, x, pre_mix = v41_stack(), activations(device, 5, 4), torch.rand(5, 4, device=device)
    layers.check_v41(layers.run_v41(stack, x, pre_mix), stack, x, pre_mix)


@pytest.mark.parametrize("tokens", [5, 49])
def test_v41_reduces_each_sublayer_once(tokens, v41_stack, device):
    # Blackwell sends a MoE's open sum down a path that needs CUDA streams even in eager mode.
    defers = v41_stack.is_hopper or device.type == "cuda"
    ranks, x = layers.TwoRanks(), activations(device, tokens)
    stack = v41_stack(ranks, defers)
    layers.check_v41(layers.run_v41(stack, x), stack, x)
    assert ranks.reductions == [
        "plain",
        "moe" if defers and tokens == 5 else "plain",
        "plain",
        "plain",
    ]


@pytest.mark.parametrize("carried", [False, True], ids=["V4 and GLM", "V4.1"])
def test_a_boundary_against_vllms_own_torch_code(carried, device):
    theirs, ours = map(importlib.import_module, (vllm_source.TORCH_CODE, vllm_source.KERNELS))
    layer = layers.v4_layer(HIDDEN, device, ODD_CONFIG)
    x, residual = activations(device, 5), activations(device, 5, 4)
    arguments = [residual, layer.hc_ffn_fn, layer.hc_ffn_scale, layer.hc_ffn_base]
    arguments += [0.3, 0.05, 0.02, 1.5, 3] + [torch.rand(5, 4, device=device)] * carried
    name = "mhc_pre_delayed" if carried else "mhc_pre"
    got = getattr(ours, f"{name}_tilelang")(*arguments)
    expected = getattr(theirs, f"{name}_torch")(*arguments)
    got += (ours.mhc_post_tilelang(x, residual, *got[:2]),)
    expected += (theirs.mhc_post_torch(x, residual, *expected[:2]),)
    for mine, result in zip(got, expected, strict=True):
        assert_near(mine, result, 1e-4 if mine.dtype == torch.float32 else TOLERANCE)
