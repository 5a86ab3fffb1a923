"""SGLang's own decoder layers with the plugin, against themselves in SGLang's torch code."""

import contextlib
import importlib

import pytest
import torch

from benchmarks.models.sglang_source import ALLOCATOR
from slotmap.integrations.sglang import _mhc_hy
from tests.integrations.sglang import layers, source
from tests.integrations.sglang.source import kernels, model
from tests.support.decoder import assert_near, record_calls

pytestmark = pytest.mark.emulate

HIDDEN = 256
TOLERANCE = 1.5e-2  # for four boundaries and a head, each of which rounds to bf16 on both sides

CALLS = {
    layers.DeepSeekV4: "pre post_pre post_pre post_pre post head head head",
    layers.DeepSeekV41: "collapse coefficients post_pre post_pre post_pre post collapse",
    layers.Glm: "pre post_pre post pre post_pre post",
    layers.Xing: "pre post pre post pre post pre post",
    layers.Ernie: "pre post pre post pre post pre post head",
    layers.Hy: "pre post_pre post pre post_pre post head",
    layers.HyFlash: "pre post_pre post_pre post_pre post head",
}
each_model = pytest.mark.parametrize("make", CALLS, ids=lambda make: make.__name__)


def embedding(tokens=33):
    return torch.randn(tokens, HIDDEN).bfloat16()


def inside_eps(x, rms_eps):
    """ERNIE's `sqrt(s) + eps` is `sqrt(s + e)` for this `e`, which has one value for each token."""
    mean_square = x.flatten(1).float().square().mean(-1, keepdim=True)
    return (mean_square.sqrt() + rms_eps).square() - mean_square


def give_ernie_torch_code():
    """SGLang has ERNIE's epsilon in kernels alone, so V4's torch code is given an equal one."""

    def pre(*, residual, rms_eps, eps_outside_sqrt, norm_weight, norm_eps, **rest):
        assert eps_outside_sqrt
        *mixes, x = kernels()._mhc_pre_torch(
            residual, rms_eps=inside_eps(residual, rms_eps), **rest
        )
        return *mixes, torch.rms_norm(x, x.shape[-1:], norm_weight, norm_eps)

    def head(x, *weights, norm_eps, hc_eps, eps_outside_sqrt):
        assert eps_outside_sqrt
        eps = inside_eps(x, norm_eps)
        return model("deepseek_v4").hc_head_torch(x, *weights, norm_eps=eps, hc_eps=hc_eps)

    ernie = model("ernie55")
    ernie.mhc_pre, ernie.mhc_post, ernie.fused_hc_head = pre, kernels()._mhc_post_torch, head


def give_flash_torch_code():
    """Flash calls kernels alone, for the maths that HY-V4's modules have in torch."""

    def boundary(hc_layer, norm, residual, output=None, post=None, out_norm=None, **kernel_choice):
        if output is not None:
            residual = hc_layer.post(out_norm(output) if out_norm else output, residual, post)
        layer_input, post, _ = hc_layer.pre(residual, norm)
        return residual, layer_input, post

    flash, hc_layer = model("hunyuan_v4_flash"), model("hunyuan_v4").HYV4HCLayer
    flash.HYV4FlashDecoderLayer._ihc_pre = staticmethod(boundary)
    flash.fused_hy4_ihc_post = lambda *arguments: hc_layer.post(None, *arguments)


def run_in_torch(make, x):
    with source.in_plain_torch():
        give_ernie_torch_code()
        give_flash_torch_code()
        return make(HIDDEN)(x)


@each_model
def test_a_model_runs_on_slotmap_alone_and_agrees(make, device, monkeypatch):
    monkeypatch.setattr(_mhc_hy, "FEWEST_TOKENS_WITH_OUTPUT_NORM", 0)
    x, calls = embedding(), record_calls(monkeypatch)
    expected = run_in_torch(make, x)
    assert not calls
    with source.with_plugin():
        assert_near(make(HIDDEN, device)(x.to(device)), expected, TOLERANCE)
    assert calls == CALLS[make].split()


@each_model
def test_an_idle_rank(make, device):
    with source.with_plugin():
        result = make(HIDDEN, device)(embedding(0).to(device), "IDLE")
    assert (len(result), result.shape[-1]) == (0, HIDDEN)


@pytest.mark.parametrize(
    ("make", "setting", "value"),
    [
        (layers.DeepSeekV4, "USE_FLASHINFER_MHC", "1"),
        (layers.DeepSeekV4, "FUSE_MHC_POST_PRE", "0"),
        (layers.DeepSeekV4, "USE_TILELANG_MHC_PRE", "0"),
        (layers.DeepSeekV41, "USE_TILELANG_MHC_POST", "0"),
        (layers.Glm, "USE_TILELANG_MHC_PRE", "0"),
        (layers.Xing, "USE_TILELANG_MHC_POST", "0"),
        (layers.Ernie, "ERNIE5_5_FUSE_INEXACT", "0"),
    ],
)
def test_no_setting_takes_a_model_off_slotmap(make, setting, value, monkeypatch):
    x = embedding()
    expected, calls = run_in_torch(make, x), record_calls(monkeypatch)
    monkeypatch.setenv(f"SGLANG_OPT_{setting}", value)
    with source.with_plugin():
        assert_near(make(HIDDEN)(x), expected, TOLERANCE)
    assert calls.count("post") + calls.count("post_pre") == 4
    assert calls.count("pre") + calls.count("post_pre") + calls.count("coefficients") == 4


def test_the_layer_input_is_made_in_the_all_reduces_pool(monkeypatch):
    calls = record_calls(monkeypatch)

    @contextlib.contextmanager
    def pool(group_coordinator, disabled):
        calls.append("(")
        yield
        calls.append(")")

    with source.with_plugin():
        importlib.import_module(ALLOCATOR).use_symmetric_memory = pool
        layers.Glm(HIDDEN)(embedding())
    assert " ".join(calls) == "( pre ) ( post_pre ) post ( pre ) ( post_pre ) post"


def test_an_error_in_hy_is_not_swallowed():
    with source.with_plugin(), pytest.raises(TypeError, match="must have dtype"):
        layers.Hy(HIDDEN)(embedding().double())


@pytest.mark.parametrize("make", [layers.Glm, layers.Xing], ids=lambda make: make.__name__)
def test_a_boundary_compiles_whole(make):
    """SGLang's piecewise graphs trace the model with `fullgraph=True`."""
    with source.with_plugin(), torch.no_grad():
        # An older Dynamo cannot negate a stub.
        importlib.import_module("sglang.srt.layers.dp_attention").is_allocation_symmetric = bool
        layer = make(HIDDEN).layers[0]
        state, norm = layer.attn_boundary.declaration.read.state, layer.input_layernorm

        def run(streams):
            x, streams = state.read_attn_input(streams, norm)
            return state.apply_post(*state.update_and_read_ffn_input(x, streams, norm))

        streams = torch.randn(5, 4 * HIDDEN).bfloat16()
        expected = run(streams)
        assert torch.equal(torch.compile(run, fullgraph=True, backend="eager")(streams), expected)


def test_flashs_kernel_with_a_quantizer_stays(monkeypatch):
    calls = record_calls(monkeypatch)
    with source.with_plugin():
        ihc = kernels("hy4_ihc")
        ihc.hy4_ihc_cluster_max_tokens = lambda **shape: 8
        ihc.hy4_ihc_cluster = lambda *, quant, **rest: ("residual", "input", "post", quant)
        layer = layers.HyFlash(HIDDEN).layers[0]
        results = layer._ihc_pre(
            layer.hc_attn_layer,
            layer.input_layernorm,
            torch.ones(8, 4, HIDDEN),
            cluster=True,
            quant=True,
        )
    assert (results, calls) == (("residual", "input", "post", True), [])


@pytest.mark.parametrize("overlaps", [False, True])
def test_only_two_batch_overlap_shares_the_gpu(overlaps, monkeypatch):
    said = record_calls(monkeypatch, lambda name, config, **_: config.shares_gpu)
    with source.with_plugin():
        importlib.import_module("sglang.srt.layers.moe.utils").is_tbo_enabled = lambda: overlaps
        fn, scale, base = map(torch.randn, [(4, 4 * HIDDEN), 1, 4])
        kernels("mhc_head").fused_hc_head(torch.randn(3, 4, HIDDEN), fn, scale, base, 1e-6, 1e-6)
    assert said == [overlaps]


@pytest.mark.parametrize(
    ("tokens", "norms_output", "is_deterministic", "who"),
    [(8, True, False, "SGLang"), (8, False, False, "us"), (8, True, True, "us"),
     (2047, True, False, "SGLang"), (2048, True, False, "us")],
)  # fmt: skip
def test_flash_keeps_its_own_pass_where_that_is_faster(
    tokens, norms_output, is_deterministic, who, monkeypatch
):
    monkeypatch.setattr(_mhc_hy, "flash_boundary", lambda *args, **kwargs: "us")
    monkeypatch.setattr(_mhc_hy, "is_deterministic", lambda: is_deterministic)
    with source.with_plugin():
        kernels("hy4_ihc").hy4_ihc_single_pass = lambda **kwargs: "SGLang"
        gain = torch.ones(8) if norms_output else None
        arguments = None, torch.empty(tokens, 4, 8), *[None] * 9
        boundary = kernels("hy4_ihc").hy4_ihc_post_pre_norm
        assert boundary(*arguments, out_norm_weight=gain, single_pass=True) == who
