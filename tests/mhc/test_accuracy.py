"""Every op against fp64, and small examples whose results are known."""

import itertools

import pytest
import torch

from slotmap import mhc, reference
from tests.mhc import scalar
from tests.mhc.calls import FORMS, make_call
from tests.mhc.cases import (
    COEFFICIENT_TOLERANCE,
    DTYPES,
    PRE_MIXES,
    assert_activations_close,
    assert_coefficients_close,
    assert_pre_close,
    assert_same_bits,
    capture,
    check_post_pre,
    exact,
    make_case,
    small,
)
from tests.support.gpu import GPU

emulate = pytest.mark.emulate


def check_family(case):
    for form in PRE_MIXES:
        check_post_pre(case, form)
        options = {"pre_mix": case.mix(form), "norm_weight": case.gain}
        assert_pre_close(case.pre(form), exact("pre", case.residual, *case.weights, **options))
    check_post_pre(case, norm_weight=None)
    assert_coefficients_close(
        mhc.coefficients(case.residual, *case.weights),
        exact("coefficients", case.residual, *case.weights),
    )
    for gain in (None, case.gain):
        for op, args in [("head", case.head_weights), ("collapse", [case.pre_mix])]:
            assert_activations_close(
                getattr(mhc, op)(case.residual, *args, norm_weight=gain),
                exact(op, case.residual, *args, norm_weight=gain),
            )


def test_the_cpu_passes_every_argument_to_the_reference():
    """test_reference.py checks the maths."""
    case = make_case(9, 77, 3, device="cpu", weight_dtype=torch.float16)
    check_family(case)
    check_family(case.without_comb())
    for form in FORMS:
        op, arguments = make_call(form, "cpu")
        got, expected = (getattr(module, op)(**arguments) for module in (mhc, reference))
        assert_same_bits(got, expected)


@pytest.fixture
def poisoned_outputs(monkeypatch):
    """Runs each op twice, and fills the first results with NaN: the second get their memory."""

    def poisoning(op):
        def poison(results):
            for result in [results] if isinstance(results, torch.Tensor) else results:
                if result is not None:
                    result.fill_(torch.nan)

        return lambda *args, **options: poison(op(*args, **options)) or op(*args, **options)

    for name in reference.__all__:
        monkeypatch.setattr(mhc, name, poisoning(getattr(mhc, name)))


@pytest.mark.parametrize("hidden", [8, 1000, 2048, 3072, 4096, 5120, 7168, 16392])
@pytest.mark.parametrize("tokens", [1, 33, 512, 4097])
def test_widths_and_token_counts(mhc_gpu, poisoned_outputs, tokens, hidden):
    check_family(make_case(tokens, hidden))


@pytest.mark.parametrize(
    "hidden", [64, 1024, 1152, small(1280), 1536, 2816, 3584, 6144, 7936, 8192, 65536]
)
def test_other_widths(mhc_gpu, hidden):
    check_family(make_case(43, hidden))


@pytest.mark.gpu
@emulate
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("n", range(1, 9))
def test_stream_counts_and_dtypes(n, dtype):
    for hidden in (77, 1032):
        check_family(make_case(9, hidden, n, dtype, GPU))


@pytest.mark.gpu
@pytest.mark.parametrize("hidden", [small(1), small(3), 65535])
def test_extreme_widths(hidden):
    case = make_case(3, hidden, 8, torch.float32, GPU)
    case.residual.abs_()  # a relative error means nothing where a one-column sum cancels
    case.x.abs_()
    check_family(case)


@pytest.mark.parametrize("weight_dtype", DTYPES)
@pytest.mark.parametrize("hidden", [small(100), small(256), 4096])
def test_weight_dtypes(mhc_gpu, weight_dtype, hidden):
    case = make_case(9, hidden, device=mhc_gpu, weight_dtype=weight_dtype)
    case.gain = case.gain.to(weight_dtype)
    check_family(case)


@pytest.mark.gpu
@pytest.mark.parametrize("gain_dtype", DTYPES)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("tokens", "hidden"), [small(5, 3072), (5, 9216), small(5, 2312), (400, 3072)]
)
def test_post_and_collapse_in_every_dtype(poisoned_outputs, tokens, hidden, dtype, gain_dtype):
    case = make_case(tokens, hidden, dtype=dtype)
    residual = mhc.post(*case.post_args)
    assert_activations_close(residual, exact("post", *case.post_args))
    broadcast = case.x.unsqueeze(1).expand(-1, 4, -1)
    for mix, gain in itertools.product([case.pre_mix, "first"], [None, case.gain.to(gain_dtype)]):
        fused = mhc.post_collapse(*case.post_args, mix, norm_weight=gain, stream_mean=True)
        assert_same_bits(fused[:2], (residual, mhc.collapse(residual, mix, norm_weight=gain)))
        assert_activations_close(fused.stream_mean, residual.double().mean(-2))
        for streams in (residual, broadcast):
            assert_activations_close(
                mhc.collapse(streams, mix, norm_weight=gain),
                exact("collapse", streams, mix, norm_weight=gain),
            )


@pytest.mark.parametrize(
    "config",
    [
        mhc.Config(sinkhorn_iters=1),
        mhc.Config(sinkhorn_iters=2, sinkhorn_eps=0.1, pre_eps=0.25),
        mhc.Config(sinkhorn_iters=33, sinkhorn_eps=0.0),
        mhc.Config(sinkhorn_iters=200, sinkhorn_eps=2.0),
        mhc.Config(rms_eps=0.5, norm_eps=3.0, post_multiplier=-1.0, static_weights=True),
        mhc.Config(rms_eps=0.5, rms_eps_outside=True),
        mhc.Config(post_eps=0.25, transpose_comb=True, sinkhorn_iters=1),
        mhc.Config(softmax_eps=0.1, comb_min=-0.5, sinkhorn_iters=2),
        mhc.Config(softmax_eps=0.0, sinkhorn_eps=0.1, comb_max=0.25, sinkhorn_iters=2),
    ],
)
@pytest.mark.parametrize("n", [3, 4, 5])
@emulate
def test_config_values(mhc_gpu, n, config):
    case = make_case(9, 128, n, device=mhc_gpu)
    if mhc_gpu.type == "cuda":  # and not the emulator
        torch.cuda.synchronize()  # the promise of static_weights
    check_post_pre(case, config=config)


@emulate
def test_sinkhorn_without_a_fixed_point_stays_finite(mhc_device):
    """Three rows share one column, so the row and column factors grow without end."""
    case = make_case(2, 1024, device=mhc_device)
    case.fn.zero_()
    case.base[8:] = torch.tensor([0.0, -1000, -1000, -1000] * 3 + [0.0] * 4)
    config = mhc.Config(sinkhorn_iters=100, sinkhorn_eps=0.0)
    expected = torch.tensor([[1 / 3, 0, 0, 0]] * 3 + [[0, 1.0, 1, 1]], device=mhc_device)
    torch.testing.assert_close(case.pre(config=config).comb_mix[0], expected)


@emulate
@pytest.mark.parametrize("n", [3, 4, 5])
@pytest.mark.parametrize(
    ("depth", "config"),
    [
        (90, mhc.Config(sinkhorn_eps=0.0)),
        (120, mhc.Config(sinkhorn_eps=0.0)),
        (1e4, mhc.Config(sinkhorn_eps=0.0, sinkhorn_iters=1)),
        (120, mhc.Config(sinkhorn_eps=1e-44)),
        (120, mhc.Config(sinkhorn_eps=1e-15)),
        (120, mhc.Config(softmax_eps=0.0)),
    ],
)
def test_a_column_that_underflows_is_not_taken_for_zero(mhc_device, n, depth, config):
    case = make_case(2, 128, n, device=mhc_device)
    case.fn.zero_()
    case.base[2 * n :] = torch.tensor([0.0, -depth, -60, 0, 0][:n] * n)
    comb = case.pre(config=config).comb_mix
    torch.testing.assert_close(comb, torch.full_like(comb, 1 / n), rtol=0, atol=1e-5)


@emulate
@pytest.mark.parametrize(
    "config",
    [
        mhc.Config(transpose_comb=True, softmax_eps=0.0, comb_min=-30.0, comb_max=30.0),
        mhc.Config(sinkhorn_eps=0.01, softmax_eps=0.2, comb_min=-1.0, comb_max=3.0),
        mhc.Config(sinkhorn_eps=0.0, softmax_eps=1e-12, comb_min=-80.0, comb_max=80.0),
    ],
    ids=["Xing", "narrow", "wide"],
)
def test_the_clamp_and_the_softmaxs_epsilon_are_those_worked_by_hand(mhc_device, config):
    case = make_case(1, 128, device=mhc_device)
    case.fn.zero_()
    for spread in (5, 5, 20, 20):
        logits = case.base[8:].normal_(std=spread).view(4, 4).tolist()
        expected = torch.tensor(scalar.comb(logits, config))
        got = case.pre(config=config).comb_mix[0].cpu()
        torch.testing.assert_close(got, expected, rtol=0, atol=COEFFICIENT_TOLERANCE)


@emulate
@pytest.mark.parametrize("size", [1, 30, 1000])
def test_the_error_of_a_mix_grows_no_faster_than_its_weights(mhc_gpu, size):
    """Equal streams, as in a first layer, and weights that cancel across them."""
    case = make_case(9, 1024, device=mhc_gpu)
    case.residual = case.x.unsqueeze(1).repeat(1, 4, 1)
    large = torch.randn(24, 2, 1024, device=mhc_gpu) * size / 64
    case.fn += torch.cat([large, -large], 1).flatten(1)
    bound = COEFFICIENT_TOLERANCE * max(1, case.scale.abs().max() * case.fn.norm(dim=1).max())
    got = mhc.coefficients(case.residual, *case.weights)
    for mix, expected in zip(got, exact("coefficients", case.residual, *case.weights), strict=True):
        assert (mix - expected).abs().max() <= bound


@pytest.mark.parametrize(("n", "hidden"), [small(4, 128), small(4, 40), small(3, 77), (4, 2816)])
def test_a_model_without_a_comb(mhc_gpu, n, hidden):
    case = make_case(9, hidden, n, device=mhc_gpu).without_comb()
    check_family(case)
    assert case.post_pre().comb_mix is None
    case.post_mix.zero_()
    assert_same_bits(mhc.post(*case.post_args), case.residual)


@pytest.mark.parametrize("form", ["broadcast", "first", "carried"])
def test_first_layer_forms_eagerly_and_in_a_graph(mhc_gpu, form):
    case = make_case(33, 5120)
    fn = case.fn.unflatten(1, (4, -1)).sum(1) if form == "broadcast" else case.fn

    def arguments(case):
        if form != "broadcast":
            return case.residual, {"pre_mix": case.mix(form), "norm_weight": case.gain}
        options = {"projection_input": case.x, "norm_weight": case.gain}
        return case.x.unsqueeze(-2).expand_as(case.residual), options

    def run(case):
        residual, options = arguments(case)
        return mhc.pre(residual, fn, case.scale, case.base, **options)

    graph, replayed = capture(lambda: run(case))
    case.x.normal_()
    case.residual.normal_()
    graph.replay()
    residual, options = arguments(case)
    assert_pre_close(replayed, exact("pre", residual, fn, case.scale, case.base, **options))
    assert_same_bits(run(case), replayed)
    for row in (0, 17, 32):
        assert_same_bits(run(case.rows(row)), [result[row] for result in replayed])


@pytest.mark.parametrize("size", [1, 50, 3000])
@emulate
def test_projection_input_of_any_size(mhc_gpu, size):
    case = make_case(5, 64, device=mhc_gpu)
    source = torch.randn(5, size, device=mhc_gpu).bfloat16()
    args = (
        case.residual,
        torch.randn(24, size, device=mhc_gpu) / size**0.5,
        case.scale,
        case.base,
    )
    assert_pre_close(
        mhc.pre(*args, projection_input=source), exact("pre", *args, projection_input=source)
    )


@emulate
def test_comb_sends_row_i_to_column_j(mhc_device):
    case = make_case(1, 1024, device=mhc_device)
    case.residual[0] = torch.tensor([1, 2, 3, 4])[:, None]
    case.post_mix.zero_()
    case.comb_mix[0] = torch.eye(4).roll(1, 1)
    expected = [[[value] * 1024 for value in (4, 1, 2, 3)]]
    assert mhc.post(*case.post_args).tolist() == expected
    assert case.post_pre().residual.tolist() == expected
    assert mhc.post_collapse(*case.post_args, "first").residual.tolist() == expected


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("hidden", [small(10), 4096])
def test_norm_weight_is_applied(mhc_device, dtype, hidden):
    case = make_case(2, hidden, dtype=dtype, device=mhc_device)
    case.residual.fill_(1)
    case.fn.zero_()
    case.base.zero_()
    case.gain.fill_(3)
    for gain, expected in [(None, 2.0), (case.gain, 3.0)]:
        for result in (
            case.pre(norm_weight=gain).layer_input,
            mhc.head(case.residual, *case.head_weights, norm_weight=gain),
            mhc.collapse(case.residual, torch.full_like(case.pre_mix, 0.5), norm_weight=gain),
        ):
            assert (result.float() - expected).abs().max() <= 1e-5


@pytest.mark.parametrize("rms_eps", [1e-6, 1e-20, 1e-44, 0.0])
@pytest.mark.parametrize("is_outside", [False, True])
@emulate
def test_a_zero_row_stays_finite(mhc_device, rms_eps, is_outside):
    case = make_case(3, 5120, device=mhc_device)
    case.x[1] = case.residual[1] = 0
    config = mhc.Config(rms_eps=rms_eps, norm_eps=rms_eps, rms_eps_outside=is_outside)
    for results in (case.pre(config=config), case.post_pre(config=config, stream_mean=True)):
        assert all(result.isfinite().all() for result in results)
        assert not results.layer_input[1].any()
    for streams in (case.residual, case.residual[:, :3]):
        collapsed = mhc.collapse(streams, "first", norm_weight=case.gain, config=config)
        assert not collapsed[1].any()


@emulate
def test_first_reads_no_other_stream(mhc_device):
    case = make_case(3, 1024, device=mhc_device)
    case.residual[:, 1:] = torch.nan
    assert_same_bits(case.pre("first", norm_weight=None).layer_input, case.residual[:, 0])
    assert_same_bits(mhc.collapse(case.residual, "first"), case.residual[:, 0])
