"""`slotmap.reference`, the truth of every other test, against plain scalar loops."""

import struct
from dataclasses import fields, replace

import pytest
import torch

from slotmap import mhc, reference
from tests.mhc import scalar
from tests.mhc.calls import CONFIG, FORMS, gradients, make_call, need_gradients, tensors_of

TOKENS = 3
WEIGHTS = ("fn", "scale", "base", "norm_weight")
# For each field, values that must change the results that CONFIG gives.
OTHER_VALUES = {
    "rms_eps": [0.0, 0.9],
    "pre_eps": [0.0, 0.3],
    "sinkhorn_eps": [0.0, 0.2],
    "post_multiplier": [-0.5],
    "sinkhorn_iters": [1, 3, 20],
    "norm_eps": [0.0, 2.0],
    "rms_eps_outside": [True],
    "post_eps": [0.0, 0.4],
    "transpose_comb": [True],
    "softmax_eps": [None, 0.0, 0.3],
    "comb_min": [None, -0.5],
    "comb_max": [None, 0.5],
}
# And values that choose among kernels, and must change nothing.
HINTS = {"static_weights": [True], "shares_gpu": [False, True], "static_inputs": [True]}


def cases(values):
    return [(name, value) for name in values for value in values[name]]


def small_call(form, dtype=torch.float64, hidden=6, **changes):
    """Three streams, and logits wide enough for the clamp and for Sinkhorn's later rounds."""
    op, arguments = make_call(form, "cpu", (TOKENS,), 3, hidden, dtype)
    for name, value in arguments.items():
        if torch.is_tensor(value) and dtype == torch.float64:
            arguments[name] = value.double() * (2 if name in ("scale", "base") else 1)
    return op, arguments | changes


def with_a_norm(form, **config):
    op, arguments = small_call(form, config=replace(CONFIG, **config))
    return op, arguments | {"norm_weight": torch.linspace(0.5, 1.5, 6, dtype=torch.float64)}


def by_loops(op, arguments):
    """The results, as fp64 tensors or None."""

    def of_token(token):
        return {
            name: (value if name in WEIGHTS else value[token]).tolist()
            if torch.is_tensor(value)
            else value
            for name, value in arguments.items()
        }

    tokens = [getattr(scalar, op)(**of_token(token)) for token in range(TOKENS)]
    return {
        name: value and torch.tensor([token[name] for token in tokens], dtype=torch.float64)
        for name, value in tokens[0].items()
    }


def check(op, arguments):
    got, expected = getattr(reference, op)(**arguments), by_loops(op, arguments)
    got = dict.fromkeys(expected, got) if torch.is_tensor(got) else got._asdict()
    torch.testing.assert_close(got, expected, rtol=1e-10, atol=1e-14)


def change(form, name, value):
    """The most by which a field's value moves any of the loops' results."""
    op, arguments = with_a_norm(form)
    other = arguments | {"config": replace(CONFIG, **{name: value})}
    check(op, other)
    pairs = zip(tensors_of(by_loops(op, arguments)), tensors_of(by_loops(op, other)), strict=True)
    return max((before - after).abs().max() for before, after in pairs)


def test_every_field_is_checked():
    assert {name for name, _ in cases(OTHER_VALUES | HINTS)} == {f.name for f in fields(mhc.Config)}


@pytest.mark.parametrize(("name", "value"), cases(OTHER_VALUES))
def test_a_field_changes_the_results_as_in_the_loops(name, value):
    assert change("post_pre", name, value) > 1e-4
    check(*with_a_norm("head", **{name: value}))


@pytest.mark.parametrize(("name", "value"), cases(HINTS))
def test_a_hint_changes_nothing(name, value):
    assert change("post_pre", name, value) == 0


@pytest.mark.parametrize("form", FORMS)
def test_every_form(form):
    check(*small_call(form))


@pytest.mark.parametrize("form", ["pre-first", "post_pre-carried", "post_collapse", "collapse"])
def test_every_form_with_a_norm(form):
    check(*with_a_norm(form))


def test_the_mean_is_none_unless_it_is_asked_for():
    check(*small_call("post_collapse", stream_mean=False))


def test_a_mix_with_an_unknown_name_is_refused():
    with pytest.raises(ValueError, match="must be 'first' or a tensor, got 'own'"):
        reference.collapse(torch.ones(1, 4, 8), "own")


@pytest.mark.parametrize("place", ["cpu", "meta"])
def test_results_are_packed_and_are_no_views_of_the_residual(place):
    _, arguments = make_call("pre-first", place)
    results = reference.pre(**arguments | {"config": mhc.Config(transpose_comb=True)})
    assert all(result.is_contiguous() for result in results)


def test_a_model_without_a_comb():
    op, arguments = small_call("post_pre", comb_mix=None)
    for name, length in [("fn", 6), ("base", 6), ("scale", 2)]:
        arguments[name] = arguments[name][:length]
    check(op, arguments)
    op, arguments = small_call("post", torch.bfloat16, comb_mix=None)
    expected = by_loops(op, arguments)["residual"].bfloat16()
    torch.testing.assert_close(reference.post(**arguments), expected)


def with_a_deep_column(depth, config):
    """One column of comb's softmax is about exp(-depth)."""
    op, arguments = small_call("coefficients", config=config)
    arguments["base"][7::3] = -depth
    return op, arguments


TINY_EPSILONS = [
    (30, mhc.Config(softmax_eps=1e-13, sinkhorn_eps=1e-12, sinkhorn_iters=2)),
    (30, mhc.Config(sinkhorn_eps=1e-13, sinkhorn_iters=1, transpose_comb=True)),
    (120, mhc.Config(sinkhorn_eps=0.0, sinkhorn_iters=3)),
    (120, mhc.Config(softmax_eps=0.0)),
]


@pytest.mark.parametrize(("depth", "config"), TINY_EPSILONS)
def test_epsilons_so_small_that_sinkhorn_runs_in_logarithms(depth, config):
    op, arguments = with_a_deep_column(depth, config)
    check(op, arguments)
    in_fp32 = {name: arguments[name].float() for name in ("residual", "fn", "scale", "base")}
    got = reference.coefficients(**in_fp32, config=config).comb_mix
    torch.testing.assert_close(got.double(), by_loops(op, arguments)["comb_mix"], rtol=0, atol=2e-5)


def test_activations_are_rounded_once_and_before_they_are_read():
    """An element may fall on the other side of a tie, since the loops work in fp64."""

    def to_fp16(value):
        return struct.unpack("e", struct.pack("e", value))[0]

    gain = torch.linspace(0.5, 1.5, 200).half()
    op, arguments = small_call("post_collapse", torch.float16, 200, norm_weight=gain)
    expected = by_loops(op, arguments | {"narrow": to_fp16})
    for name, got in reference.post_collapse(**arguments)._asdict().items():
        assert got.dtype == torch.float16
        assert (got != expected[name]).double().mean() < 0.01, name


def test_mixes_are_made_in_fp32_even_under_autocast():
    op, arguments = small_call("coefficients", torch.bfloat16)
    arguments["fn"] = arguments["fn"].bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        got = reference.coefficients(**arguments)._asdict()
    expected = {name: mix.float() for name, mix in by_loops(op, arguments).items()}
    torch.testing.assert_close(got, expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize("is_outside", [False, True])
@pytest.mark.parametrize("eps", [0.0, 0.1])
def test_a_token_of_zeros_gets_the_mixes_of_base_and_finite_gradients(eps, is_outside):
    op, arguments = with_a_norm("pre", rms_eps=eps, norm_eps=eps, rms_eps_outside=is_outside)
    expected = by_loops(op, arguments | {"fn": 0 * arguments["fn"]})
    expected["layer_input"].zero_()
    arguments["residual"].zero_()
    inputs = need_gradients(arguments)
    got = reference.pre(**arguments)
    torch.testing.assert_close(got._asdict(), expected)
    assert all(gradient.isfinite().all() for gradient in gradients(got, inputs))


@pytest.mark.parametrize(("depth", "config"), [(0, CONFIG), *TINY_EPSILONS])
def test_gradients_are_the_finite_differences(depth, config):
    op, arguments = with_a_norm("post_pre")
    arguments |= {"base": with_a_deep_column(depth, config)[1]["base"], "config": config}
    names = [name for name, value in arguments.items() if torch.is_tensor(value)]

    def call(*tensors):
        inputs = dict(zip(names, tensors, strict=True))
        return tuple(tensors_of(getattr(reference, op)(**arguments | inputs, stream_mean=True)))

    assert torch.autograd.gradcheck(call, need_gradients(arguments), fast_mode=True)
