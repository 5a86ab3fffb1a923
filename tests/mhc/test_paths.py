"""One small call down every kernel and dispatch path, for compute-sanitizer to watch."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from slotmap import _C, mhc
from tests.mhc import cases
from tests.mhc.cases import (
    DTYPES,
    PRE_MIXES,
    assert_activations_close,
    assert_coefficients_close,
    assert_pre_close,
    assert_same_bits,
    exact,
    make_case,
)
from tests.support.gpu import GPU

pytestmark = [pytest.mark.gpu, pytest.mark.sanitize, pytest.mark.emulate]


def run(op, *args, **options):
    """The op on the GPU and the reference on the CPU, so that few kernels but ours are watched."""

    def to_gpu(value):
        return value.to(GPU) if isinstance(value, torch.Tensor) else value

    results = getattr(mhc, op)(*map(to_gpu, args), **{k: to_gpu(v) for k, v in options.items()})
    if isinstance(results, torch.Tensor):
        return results.cpu()
    return results._make(None if result is None else result.cpu() for result in results)


def check_post_pre(plan, case, form, **options):
    cases.check_post_pre(case, form, partial(run, "post_pre"), **options)
    assert _C.mhc_last_plan() == plan


def check_streams(case):
    assert_activations_close(run("post", *case.post_args), exact("post", *case.post_args))
    for gain in (None, case.gain):
        result = run("post_collapse", *case.post_args, case.pre_mix, norm_weight=gain)
        expected = exact("collapse", result.residual, case.pre_mix, norm_weight=gain)
        assert_activations_close(result.layer_input, expected)
        alone = run("collapse", result.residual, case.pre_mix, norm_weight=gain)
        assert_activations_close(alone, expected)


@pytest.mark.parametrize(
    ("short", "dtype"),
    [(0, torch.bfloat16), (704, torch.bfloat16), (64, torch.float32)],
    ids=["full", "ragged", "fp32"],
)
@pytest.mark.parametrize("hidden", range(1024, 8193, 1024))
def test_each_sm90_fused_width(force_plan, hidden, short, dtype):
    force_plan("sm90_fused")
    check_post_pre("sm90_fused", make_case(6, hidden - short, dtype=dtype, device="cpu"), "own")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("hidden", [2624, 3072, 3520, 4096])
def test_two_slices_a_cta_keep_the_bits(force_plan, hidden, dtype):
    case = make_case(6 if hidden < 4096 else 141, hidden, dtype=dtype, device="cpu")
    call = partial(run, "post_pre", *case.post_args, *case.weights, norm_weight=case.gain)
    force_plan("splitk")
    expected = call()
    force_plan("sm90_fused", max_clusters=1)  # so that every ring goes round
    assert_same_bits(call(config=mhc.Config(shares_gpu=True)), expected)
    assert _C.mhc_last_plan() == "sm90_fused"


@pytest.mark.parametrize("form", PRE_MIXES)
@pytest.mark.parametrize("plan", ["sm90_fused", "splitk"])
def test_each_form(force_plan, plan, form):
    force_plan(plan)
    case = make_case(3, 1024, device="cpu", weight_dtype=torch.bfloat16)
    config = mhc.Config(static_weights=True)
    check_post_pre(plan, case.without_comb(), form, norm_weight=None, config=config)
    options = {"pre_mix": case.mix(form), "norm_weight": case.gain}
    args = case.residual, *case.weights
    assert_pre_close(run("pre", *args, **options), exact("pre", *args, **options))
    args = case.residual, *case.head_weights
    assert_activations_close(run("head", *args), exact("head", *args))


@pytest.mark.parametrize(("tiles", "hidden"), [(5, 8192), (17, 3072), (19, 2048), (35, 1024)])
def test_the_sm90_pipeline_wraps(force_plan, tiles, hidden):
    """One cluster takes them all: past its shortest ring, of 4 stages, and its longest, of 16."""
    force_plan("sm90_fused", max_clusters=1)
    check_post_pre("sm90_fused", make_case(8 * tiles - 5, hidden, device="cpu"), "own")


def test_coefficients_on_two_clusters(force_plan):
    force_plan("sm90_fused")
    case = make_case(11, 1024, device="cpu")
    args = case.residual, *case.weights
    assert_coefficients_close(run("coefficients", *args), exact("coefficients", *args))


@pytest.mark.parametrize(
    ("tokens", "hidden"), [(9, 64), (3, 2816), (2, 8192), (45, 2048), (45, 3072), (45, 6208)]
)
def test_each_reduce_collapse_kernel(tokens, hidden):
    check_post_pre("splitk", make_case(tokens, hidden, device="cpu"), "own")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("hidden", [1152, 5120, 8128])
def test_each_gemm_kernel(force_plan, hidden, dtype):
    force_plan("splitk")
    case = make_case(10, hidden, dtype=dtype, device="cpu", weight_dtype=dtype)
    check_post_pre("splitk", case, "own")


def test_three_tiles_leave_a_fourth_share_idle():
    check_post_pre("splitk", make_case(17, 1024, device="cpu"), "own")


@pytest.mark.parametrize(
    ("tokens", "hidden", "dtype"),
    [(780, 1024, torch.bfloat16), (400, 2816, torch.bfloat16), (100, 8192, torch.float32)],
    ids=["the longest ring", "two passes", "the shortest ring"],
)
def test_the_gemm_kernels_pipeline_wraps(force_plan, tokens, hidden, dtype):
    force_plan("splitk")
    check_post_pre("splitk", make_case(tokens, hidden, dtype=dtype, device="cpu"), "own")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("n", "hidden"), [(4, 520), (1, 516), (2, 1302), (3, 2564), (4, 131), (5, 68), (7, 259)]
)
def test_each_generic_kernel(n, hidden, dtype):
    case = make_case(10, hidden, n, dtype, "cpu", weight_dtype=dtype)
    check_post_pre("splitk", case, "own")
    check_streams(case)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("hidden", [1024, 8192])
def test_a_vector_a_thread_with_a_norm(hidden, dtype):
    check_streams(make_case(2, hidden, dtype=dtype, device="cpu"))


@pytest.mark.parametrize(
    ("tokens", "hidden"),
    [(2, 2056), (400, 2056), (200, 24584)],
    ids=["cluster", "loop", "held in the output"],
)
def test_each_split_of_a_row(tokens, hidden):
    case = make_case(tokens, hidden, device="cpu")
    assert_activations_close(
        run("collapse", case.residual, "first", norm_weight=case.gain),
        exact("collapse", case.residual, "first", norm_weight=case.gain),
    )


@pytest.mark.parametrize(
    ("tokens", "n", "hidden"),
    [(2, 2, 24580), (2, 3, 24581), (420, 2, 4100)],
    ids=["collapsed twice", "collapsed twice, in scalars", "several K tiles without a norm"],
)
def test_the_generic_kernels_long_rows(tokens, n, hidden):
    check_streams(make_case(tokens, hidden, n, device="cpu"))


def test_two_passes_over_the_workspace():
    case = make_case(3100, 2, n=8, device="cpu")
    args = case.residual, *case.weights
    assert_coefficients_close(run("coefficients", *args), exact("coefficients", *args))


def test_two_passes_over_the_layer_inputs_memory():
    check_post_pre("splitk", make_case(541, 1024, n=8, device="cpu"), "own")


def test_broadcast_residual():
    case = make_case(3, 1024, device="cpu")
    weights = case.fn[:, :1024] * 2, case.scale, case.base
    x = case.x.to(GPU)
    result = run("pre", x.unsqueeze(1).expand(-1, 4, -1), *weights, projection_input=x)
    residual = case.x.unsqueeze(1).expand(-1, 4, -1)
    assert_pre_close(result, exact("pre", residual, *weights, projection_input=case.x))


@pytest.mark.parametrize("plan", ["sm90_fused", "splitk"])
@pytest.mark.parametrize(
    ("n", "hidden", "dtype"),
    [(4, 1216, torch.bfloat16), (4, 4096, torch.float32), (3, 130, torch.float16)],
)
def test_post_reads_a_broadcast_residual_where_it_lies(
    n, hidden, dtype, plan, force_plan, monkeypatch
):
    force_plan(plan)
    case = make_case(11, hidden, n, dtype)
    case.residual = case.residual[:, :1].clone().expand_as(case.residual)
    packed = replace(case, residual=case.residual.contiguous())

    def every_op(case):
        split = mhc.post_collapse(*case.post_args, case.pre_mix, norm_weight=case.gain)
        return mhc.post(*case.post_args), *split, *case.post_pre()

    expected = every_op(packed)
    monkeypatch.setattr(torch.Tensor, "copy_", lambda *_: pytest.fail("it was copied"))
    assert_same_bits(every_op(case), expected)


def test_post_on_a_broadcast_residual_in_two_passes():
    case = make_case(3100, 4, n=8)
    case.residual = case.residual[:, :1].clone().expand_as(case.residual)
    assert_same_bits(case.post_pre(), replace(case, residual=case.residual.contiguous()).post_pre())
