"""Each replaced mHC function against vLLM's own kernel, on the arguments that its layers pass."""

import importlib

import pytest
import torch

from benchmarks.models.stand_ins import Linear, RMSNorm, Settings
from slotmap import mhc
from tests.integrations.vllm import layers
from tests.integrations.vllm.source import TARGETS, V4_MODEL, V41_MODEL, V41_OPS
from tests.support.decoder import assert_near, randomize

pytestmark = pytest.mark.gpu

OURS = {name: ours for names in TARGETS.values() for name, ours in names.items()}
TOKENS = 33


@pytest.fixture
def compare(monkeypatch):
    """Has the named functions run ours too, and demands that each is called and that they agree."""
    pytest.importorskip("vllm")
    expected, called = set(), set()

    def both(name, theirs):
        def call(*args, **kwargs):
            # Copies, for the form that overwrites its residual.
            got = OURS[name](*[a.clone() if torch.is_tensor(a) else a for a in args], **kwargs)
            results = theirs(*args, **kwargs)
            torch.cuda.synchronize()
            for mine, result in zip(*map(as_tuple, (got, results)), strict=True):
                assert mine.is_contiguous()
                # vLLM projects in TF32.
                assert_near(mine, result, 3e-3 if mine.dtype == torch.float32 else 8e-3)
            called.add(name)
            return results

        return call

    def compare(module, *names):
        for name in names:
            owner, _, attribute = name.rpartition(".")
            scope = importlib.import_module(module)
            if owner:
                scope = getattr(scope, owner)
                wrapper = staticmethod(both(name, scope.__new__(scope).forward_cuda))
            else:
                wrapper = both(name, getattr(scope, name))
            monkeypatch.setattr(scope, attribute, wrapper)
        expected.update(names)

    with torch.inference_mode():
        yield compare
    assert called == expected


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def activations(*shape):
    return torch.randn(TOKENS, *shape, device="cuda", dtype=torch.bfloat16)


def test_v4_first_stage(compare):
    compare(
        V4_MODEL,
        "mhc_pre_broadcast_tilelang",
        "mhc_fused_post_pre_tilelang_reuse_residual",
        "mhc_post_tilelang",
    )
    layers.run_v4([layers.v4_layer(4096, "cuda", mhc.Config())], activations(4096), True)


def test_v4_later_stage(compare):
    compare(V4_MODEL, "mhc_pre_tilelang", "mhc_fused_post_pre_tilelang")
    layers.run_v4([layers.v4_layer(7168, "cuda", mhc.Config())], activations(4, 7168))


def test_v4_head(compare):
    compare(V4_MODEL, "hc_head_fused_kernel_tilelang")
    fn, scale, base = (torch.randn(shape, device="cuda") for shape in ((4, 4 * 4096), 1, 4))
    head = importlib.import_module(V4_MODEL).hc_head_fused_kernel_tilelang
    head(activations(4, 4096), fn / 128, scale, base, 1e-6, 1e-6)


def test_glm(compare):
    ops = ("MHCPreOp", "MHCFusedPostPreOp", "MHCPostOp")
    compare("vllm.model_executor.layers.mhc", *(f"{op}.forward_cuda" for op in ops))
    config = mhc.Config(rms_eps=1e-5, norm_eps=1e-5)
    layers.run_glm([layers.glm_layer(4096, "cuda", config, i) for i in range(2)], activations(4096))


def test_hy():
    """The two kernels round the collapse at different points, within the tolerance."""
    pytest.importorskip("vllm")
    hc = importlib.import_module("vllm.models.hy_v4.nvidia.hc")
    gates = Settings(
        hc_fn=randomize(Linear(4 * 2816, 8, False, torch.float32, "")).cuda(),
        hc_scale=torch.rand(2, device="cuda") + 0.5,
        hc_base=torch.randn(8, device="cuda"),
        magnitude=2.0,
        hc_eps=1e-2,
        layernorm_epsilon=1e-5,
    )
    boundary = hc.IHCBoundary(gates, randomize(RMSNorm(2816, 1e-5)).cuda())
    inputs = activations(4, 2816), activations(2816), torch.rand(TOKENS, 4, device="cuda")
    with torch.inference_mode():
        for count in (1, 3):
            got = OURS["IHCBoundary.forward"](boundary, *inputs[:count])
            for mine, result in zip(got, boundary(*inputs[:count]), strict=True):
                assert_near(mine, result, 3e-3 if mine.dtype == torch.float32 else 8e-3)


V41_CONFIG = mhc.Config(rms_eps=1e-20, norm_eps=1e-20)


@pytest.fixture
def without_cute(compare, monkeypatch):
    """Sends V4.1's small batches to the TileLang kernels, as its large ones go."""
    monkeypatch.setattr(importlib.import_module(V41_OPS), "ampere_mhc_max_tokens", lambda: 0)


def test_v41(compare, without_cute):
    compare(V41_MODEL, "mhc_pre_delayed_ampere")
    compare(V41_OPS, "mhc_pre_delayed_tilelang", "mhc_fused_post_pre_delayed_tilelang")
    stack = [layers.v41_layer(5120, "cuda", V41_CONFIG, ampere_mhc=True) for _ in range(2)]
    layers.run_v41(stack, activations(5120))


def test_v41_on_a_side_stream(compare, without_cute):
    compare(V41_OPS, "mhc_pre_delayed_overlap")
    layer = layers.v41_layer(5120, "cuda", V41_CONFIG)
    weights = layer.hc_ffn_fn, layer.hc_ffn_scale, layer.hc_ffn_base
    post, comb, pre = (torch.rand(TOKENS, 4, *tail, device="cuda") for tail in ((1,), (4,), ()))
    importlib.import_module(V41_OPS).mhc_shifted_post_pre(
        activations(5120), activations(4, 5120), post, comb, *weights, 1e-20, 1e-6, 1e-6, 2.0, 20,
        pre_mix=pre, norm_weight=layer.ffn_norm.weight, norm_eps=1e-20, stream=torch.cuda.Stream(),
    )  # fmt: skip
