"""The replaced functions against SGLang's own kernels, which run from its published source.

With TRITON_INTERPRET=1 the Triton kernels also run on the CPU. The TileLang ones need a GPU.
"""

import os
from types import SimpleNamespace

import pytest
import torch

from benchmarks.models.sglang_source import REPLACED, with_real_kernels, with_triton
from benchmarks.models.stand_ins import RMSNorm
from slotmap.integrations.sglang import _mhc_hy
from tests.integrations.sglang.source import kernels, model
from tests.support.decoder import assert_near, randomize

OURS = {name: row for rows in REPLACED.values() for name, row in rows.items()}
OURS["_hy4_ihc_post_pre_norm_triton"] = _mhc_hy.flash_boundary
# Large and unlike, so that one in the wrong place shows.
RMS_EPS, PRE_EPS, SINKHORN_EPS, MULTIPLIER, ROUNDS, NORM_EPS = 0.3, 0.05, 0.02, 1.5, 3, 0.7
CONSTANTS = RMS_EPS, PRE_EPS, SINKHORN_EPS, MULTIPLIER, ROUNDS


@pytest.fixture
def triton_device(device):
    if (device.type == "cpu") != (os.environ.get("TRITON_INTERPRET") == "1"):
        pytest.skip("Triton runs on the CPU with TRITON_INTERPRET=1, and on a GPU without")
    pytest.importorskip("triton")
    with with_triton(), torch.inference_mode():
        yield device


@pytest.fixture(params=[pytest.param("cuda", marks=pytest.mark.gpu)])
def gpu(request):
    pytest.importorskip("tilelang")
    with with_real_kernels(), torch.inference_mode():
        yield torch.device(request.param)


def draw(device, tokens, hidden, rows=24, scales=3):
    def normal(*shape):
        return torch.randn(shape, device=device)

    fn = normal(rows, 4 * hidden) / (4 * hidden) ** 0.5
    return SimpleNamespace(
        x=normal(tokens, hidden).bfloat16(),
        residual=normal(tokens, 4, hidden).bfloat16(),
        pre=normal(tokens, 4).sigmoid(),
        post=normal(tokens, 4).sigmoid(),
        comb=normal(tokens, 4, 4).softmax(-1),
        weights=(fn, 1 + 0.3 * normal(scales), normal(rows)),
        norm=randomize(RMSNorm(hidden, NORM_EPS)).to(device),
    )


def assert_same(got, expected):
    for mine, theirs in zip(
        *(r if type(r) is tuple else (r,) for r in (got, expected)), strict=True
    ):
        if torch.is_tensor(theirs):
            assert mine.is_contiguous()
            # SGLang projects in TF32, and Triton's interpreter truncates to bf16.
            assert_near(mine, theirs, 3e-3 if mine.dtype == torch.float32 else 1e-2)
        else:
            assert mine is theirs


def compare(module, name, *args, **kwargs):
    assert_same(OURS[name](*args, **kwargs), getattr(module, name)(*args, **kwargs))


@pytest.mark.parametrize(
    ("hidden", "has_norm", "is_ernie"),
    [(4096, True, False), (3584, False, True), (4096, True, True)],
)
def test_pre(hidden, has_norm, is_ernie, gpu):
    a = draw(gpu, 33, hidden)
    arguments = a.residual, *a.weights, *CONSTANTS
    norm = {"norm_weight": a.norm.weight, "norm_eps": NORM_EPS} if has_norm else {}
    compare(kernels(), "mhc_pre", *arguments, **norm, eps_outside_sqrt=is_ernie)
    compare(kernels(), "_mhc_pre_dispatch", *arguments, **norm)


@pytest.mark.parametrize("name", ["mhc_post", "_mhc_post_dispatch"])
def test_post(name, gpu):
    a = draw(gpu, 33, 4096)
    compare(kernels(), name, a.x, a.residual, a.post[..., None], a.comb)


@pytest.mark.parametrize("tokens", [5, 33], ids=["FMA", "DeepGEMM"])
def test_post_pre(tokens, gpu):
    a = draw(gpu, tokens, 4096)
    arguments = a.x, a.residual, a.post, a.comb, *a.weights, *CONSTANTS
    compare(
        kernels(), "mhc_fused_post_pre", *arguments, norm_weight=a.norm.weight, norm_eps=NORM_EPS
    )


@pytest.mark.parametrize("tokens", [1, 5, 65])  # each takes other kernels for the mixes
def test_v41(tokens, gpu):
    v41, a = model("deepseek_v4_mhc"), draw(gpu, tokens, 5120)
    config = v41.HcConfig(4, ROUNDS, PRE_EPS, RMS_EPS, 5120, True, False)
    parts = kernels().split_bf16_hc_weight(a.weights[0])
    hc = v41.HcSubLayer(config, *a.weights, a.norm, bf16_parts=parts)
    compare(v41, "post", config, a.x, a.residual, a.post, a.comb)
    compare(v41, "_mix_stats_impl", hc, a.residual)
    for state in (v41.HcState(a.residual), v41.HcState(a.residual, a.pre)):
        assert_same(OURS["_combine"].wrapper(None, hc, state, None), v41._combine(hc, state, None))

    arguments = hc, a.x, a.residual, (a.pre, a.post, a.comb)
    boundary = v41.make_boundary(a.norm, accepts_mxfp8=False, hc=hc)
    ours = OURS["_post_fusion"].wrapper(None, *arguments, boundary)
    theirs = v41._post_fusion(*arguments, boundary)
    assert_same(
        (ours.residual, v41.combine(hc, ours), *ours.stats),
        (theirs.residual, v41.combine(hc, theirs), *v41.mix_stats(hc, theirs.residual)),
    )


@pytest.mark.emulate
def test_combine(triton_device):
    a = draw(triton_device, 5, 5120)
    compare(kernels(), "mhc_combine", a.residual.flatten(1), a.pre, 4, torch.bfloat16)


@pytest.mark.parametrize("is_ernie", [False, True])
@pytest.mark.emulate
def test_head(is_ernie, triton_device):
    a = draw(triton_device, 5, 4096, rows=4, scales=1)
    arguments = a.residual, *a.weights, RMS_EPS, PRE_EPS
    compare(kernels("mhc_head"), "fused_hc_head", *arguments, eps_outside_sqrt=is_ernie)


@pytest.mark.emulate
def test_hy_post(triton_device):
    a = draw(triton_device, 5, 2816)
    compare(kernels("hy4_ihc"), "fused_hy4_ihc_post", a.x, a.residual, a.post)


@pytest.mark.emulate
def test_hy_pre(triton_device):
    a = draw(triton_device, 5, 2816, rows=8, scales=2)
    gates = SimpleNamespace(magnitude=MULTIPLIER, rms_norm_eps=RMS_EPS, hc_eps=PRE_EPS)
    fn, gates.hc_scale, gates.hc_base = a.weights
    gates.hc_fn = SimpleNamespace(weight=fn)
    theirs = kernels("hy4_ihc").fused_hy4_ihc_pre(
        a.residual, *a.weights, MULTIPLIER, RMS_EPS, PRE_EPS, a.norm.weight, NORM_EPS
    )
    ours = OURS["HYV4HCLayer.pre"](SimpleNamespace(hc_pre=gates), a.residual, a.norm)
    assert_same(ours[:2], theirs)


@pytest.mark.parametrize("step", ["pre", "post and pre", "output norm, post and pre"])
@pytest.mark.emulate
def test_flash(step, triton_device):
    a = draw(triton_device, 5, 3072, rows=8, scales=2)
    x, post = (a.x, a.post) if "post" in step else (None, None)
    out_gain = a.norm.weight.flip(0) if "norm" in step else None
    compare(
        kernels("hy4_ihc"),
        "_hy4_ihc_post_pre_norm_triton",
        *(x, a.residual, post, *a.weights, MULTIPLIER, RMS_EPS, PRE_EPS),
        *(a.norm.weight, NORM_EPS, out_gain, 0.2),
        single_pass=False,
    )
