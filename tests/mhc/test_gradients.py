"""Each gradient against the reference in fp64, to the bounds that docs/torch.md states."""

import itertools
from dataclasses import replace

import pytest
import torch

from slotmap import mhc, reference
from tests.mhc.calls import CONFIG, FORMS, assert_same_bits, gradients, make_call, tensors_of
from tests.mhc.cases import DTYPES, capture, make_case, small
from tests.support.gpu import GPU

emulate = pytest.mark.emulate
# In relative L2 norm: of each row for the activations, and of the whole tensor for the rest.
TOLERANCE = {torch.bfloat16: 1.5e-2, torch.float16: 2e-3, torch.float32: 1e-4}
ACTIVATIONS = ("x", "residual", "projection_input")


def differentiate(function, arguments, result_grads, wanted):
    """The gradient of each wanted argument by name, or None."""
    inputs = {name: arguments[name].detach().requires_grad_() for name in wanted}
    results = tensors_of(function(**arguments | inputs))
    pairs = [
        (result, grad.to(result))
        for result, grad in zip(results, result_grads, strict=True)
        if grad is not None and result.requires_grad
    ]
    outputs, grads = zip(*pairs, strict=True)
    found = torch.autograd.grad(outputs, list(inputs.values()), grads, allow_unused=True)
    return dict(zip(wanted, found, strict=True))


def check(op, arguments, wanted=None, used=None):
    """`wanted` names arguments, and `used` numbers the results that have a gradient."""
    tensors = {name: value for name, value in arguments.items() if torch.is_tensor(value)}
    results = tensors_of(getattr(mhc, op)(**arguments))
    result_grads = [
        torch.randn(result.shape).to(result) if used is None or index in used else None
        for index, result in enumerate(results)
    ]
    wanted = wanted or list(tensors)
    got = differentiate(getattr(mhc, op), arguments, result_grads, wanted)
    wide = arguments | {name: tensor.cpu().double() for name, tensor in tensors.items()}
    expected = differentiate(getattr(reference, op), wide, result_grads, list(tensors))

    for name in wanted:
        want = expected[name]
        if want is None:
            assert got[name] is None, name
            continue
        assert (got[name].shape, got[name].dtype) == (want.shape, tensors[name].dtype), name
        dim = -1 if name in ACTIVATIONS else None
        error, size = (got[name].cpu() - want).norm(dim=dim), want.norm(dim=dim)
        if name in ("scale", "base"):  # their sums over tokens may cancel, but not all of fn's
            size = size.clamp(min=3 * expected["fn"].norm(dim=0).mean())
        tolerance = max(TOLERANCE[arguments["residual"].dtype], TOLERANCE[got[name].dtype])
        assert (error <= tolerance * size).all(), f"{name} is off by {(error / size).max()}"


def test_the_cpu_routes_each_gradient_of_the_reference_to_its_input():
    """test_reference.py checks the maths."""
    for form in FORMS:
        op, arguments = make_call(form, "cpu", dtype=torch.bfloat16)
        check(op, arguments)
        check(op, arguments, wanted=["residual"], used=[0])
        check(*make_call(form, "cpu", (0,)))
    check(*make_call("post_pre-carried", "cpu"), used=[1])  # the weights get None


@pytest.mark.gpu
@emulate
@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("form", FORMS)
def test_every_form(form, dtype):
    check(*make_call(form, GPU, (3, 7), hidden=136, dtype=dtype))


@pytest.mark.gpu
@emulate
@pytest.mark.sanitize
@pytest.mark.parametrize("form", ["post_pre", "post_pre-carried", "pre-first", "head"])
@pytest.mark.parametrize(
    ("n", "hidden", "dtype"),
    [
        (1, 50, torch.float32),
        (2, 64, torch.bfloat16),
        (3, 37, torch.float16),
        (4, 35, torch.float32),
        (5, 24, torch.bfloat16),
        (7, 35, torch.bfloat16),
        (8, 33, torch.float32),
    ],
)
def test_other_shapes(n, hidden, dtype, form):
    check(*make_call(form, GPU, (35,), n, hidden, dtype))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(
    ("tokens", "hidden"),
    [small(43, 8200), (1, 4096), (1000, 2816), (515, 5120), (300, 7168), (9, 65536), (70001, 64)],
)
def test_large_calls(tokens, hidden, dtype):
    op, arguments = make_call("post_pre-carried", GPU, (tokens,), hidden=hidden, dtype=dtype)
    check(op, arguments | {"pre_mix": "own", "config": mhc.Config()})


@pytest.mark.gpu
@emulate
@pytest.mark.sanitize
def test_a_cta_takes_more_tiles_than_it_has_buffers():
    """A row has a part for each of 132 SMs, so the tokens are not split."""
    op, arguments = make_call("post_pre", GPU, (83,), 1, 132 * 64 - 1, torch.bfloat16)
    check(op, arguments)


@pytest.mark.gpu
@emulate
def test_streams_that_the_collapse_skips_may_hold_anything():
    _, arguments = make_call("collapse", GPU)
    residual, gain = arguments["residual"], arguments["norm_weight"]
    residual[:, 1:] = torch.nan
    grad = torch.randn_like(residual[:, 0])
    got, expected = (
        differentiate(
            module.collapse,
            {"residual": residual, "pre_mix": "first", "norm_weight": gain},
            [grad],
            ["residual", "norm_weight"],
        )
        for module in (mhc, reference)
    )
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.gpu
@emulate
@pytest.mark.parametrize("form", ["post_pre", "head"])
@pytest.mark.parametrize(
    "config",
    [
        mhc.Config(),
        mhc.Config(sinkhorn_iters=1),
        mhc.Config(sinkhorn_iters=47, sinkhorn_eps=0.0),
        mhc.Config(sinkhorn_iters=21, sinkhorn_eps=0.01),
        mhc.Config(softmax_eps=0.0, comb_min=-3.0, comb_max=2.0),
        mhc.Config(softmax_eps=1e-12, sinkhorn_eps=0.1, sinkhorn_iters=23),
        replace(CONFIG, rms_eps_outside=True, transpose_comb=True),
    ],
)
def test_config_values(config, form):
    op, arguments = make_call(form, GPU)
    arguments["scale"] *= 4  # so that the last rounds still matter
    check(op, arguments | {"config": config})


@pytest.mark.gpu
@emulate
@pytest.mark.parametrize(("n", "hidden"), [(4, 64), (3, 20)])
def test_a_model_without_a_comb(n, hidden):
    op, arguments = make_call("post_pre", GPU, n=n, hidden=hidden)
    for name, rows in [("fn", 2 * n), ("base", 2 * n), ("scale", 2)]:
        arguments[name] = arguments[name][:rows]
    check(op, arguments | {"comb_mix": None})


@pytest.mark.gpu
@emulate
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_narrow_weights_and_other_layouts(dtype):
    op, arguments = make_call("post_pre-carried", GPU, hidden=64)
    for name in ("fn", "scale", "base", "norm_weight"):
        arguments[name] = arguments[name].to(dtype)
    arguments["residual"] = arguments["residual"][:, :1].expand(-1, 4, -1)
    arguments["post_mix"] = arguments["post_mix"].unsqueeze(-1)
    arguments["fn"] = arguments["fn"].T.contiguous().T
    check(op, arguments | {"comb_mix": arguments["comb_mix"].mT})


@pytest.mark.gpu
@emulate
@pytest.mark.parametrize("form", ["post_pre", "post_pre-carried", "pre-first"])
def test_each_input_alone(form):
    op, arguments = make_call(form, GPU, (11,), dtype=torch.bfloat16)
    for name, value in arguments.items():
        if torch.is_tensor(value):
            check(op, arguments, wanted=[name])


@pytest.mark.gpu
@emulate
@pytest.mark.parametrize("form", ["pre", "post_pre", "post_pre-carried", "pre-first"])
def test_each_result_alone(form):
    """What a result does not depend on gets None, and not zeros, which an optimizer would decay."""
    op, arguments = make_call(form, GPU)
    for index in range(len(tensors_of(getattr(mhc, op)(**arguments)))):
        check(op, arguments, used=[index])


@pytest.mark.gpu
@emulate
def test_an_input_that_the_call_does_not_read():
    _, arguments = make_call("pre-first", GPU)
    del arguments["pre_mix"]
    check("coefficients", arguments)


@pytest.mark.gpu
@emulate
@pytest.mark.parametrize(
    ("config", "used"),
    [(mhc.Config(rms_eps=0), [0]), (mhc.Config(rms_eps=0.1, rms_eps_outside=True), None)],
    ids=["no epsilon", "a root without a slope"],
)
def test_a_token_of_zeros_has_a_finite_gradient(config, used):
    op, arguments = make_call("pre", GPU)
    arguments["residual"][1] = 0
    check(op, arguments | {"pre_mix": "first", "config": config}, used=used)


@emulate
@pytest.mark.parametrize("form", ["pre", "head", "collapse"])
@pytest.mark.parametrize("is_outside", [False, True])
def test_with_no_epsilon_a_token_of_zeros_passes_on_no_gradient(form, is_outside, device):
    op, arguments = make_call(form, device)
    arguments["residual"][1] = 0
    arguments["config"] = mhc.Config(0, 0, 0, norm_eps=0, rms_eps_outside=is_outside)
    check(op, arguments)
    inputs = [arguments["residual"].requires_grad_()]
    [grad] = gradients(getattr(mhc, op)(**arguments), inputs)
    assert grad[0].any() and not grad[1].any()


@pytest.mark.gpu
@emulate
@pytest.mark.parametrize("n", [3, 4])
@pytest.mark.parametrize(
    ("depth", "config"),
    [
        (90, mhc.Config(sinkhorn_eps=0.0)),
        (120, mhc.Config(sinkhorn_eps=0.0)),
        (120, mhc.Config(sinkhorn_eps=0.0, sinkhorn_iters=1)),
        (30, mhc.Config(sinkhorn_eps=1e-13)),
        (60, mhc.Config(softmax_eps=0.0)),
        (120, mhc.Config(softmax_eps=0.0, sinkhorn_iters=50)),
    ],
)
def test_a_column_that_underflows(n, depth, config):
    op, arguments = make_call("coefficients", GPU, n=n)
    arguments["base"][2 * n + 1 :: n] = -depth
    check(op, arguments | {"config": config})


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_gradient_of_fn_does_not_drift_over_many_tokens(dtype):
    """A batch repeated 256 times has 256 times its gradient, so the exact one is cheap."""
    repeats = 256
    case = make_case(256, 7168, dtype=dtype)
    grad = torch.randn_like(case.post_mix)

    def gradient(module, residual, grad, weights):
        fn = weights[0].detach().requires_grad_()
        post_mix = module.coefficients(residual, fn, *weights[1:]).post_mix
        return torch.autograd.grad(post_mix, fn, grad)[0]

    got = gradient(mhc, case.residual.repeat(repeats, 1, 1), grad.repeat(repeats, 1), case.weights)
    wide = [weight.double() for weight in case.weights]
    expected = repeats * gradient(reference, case.residual.double(), grad.double(), wide)
    assert (got - expected).norm() <= TOLERANCE[torch.float32] * expected.norm()


@pytest.mark.gpu
@emulate
@pytest.mark.parametrize("form", ["post_pre-carried", "pre-first"])
def test_no_tokens_give_the_weights_zeros(form):
    check(*make_call(form, GPU, (0,)))


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "hidden"), [small(50, 256), (4099, 4096)])
def test_gradients_have_the_same_bits_on_every_run(tokens, hidden):
    op, arguments = make_call("post_pre", GPU, (tokens,), hidden=hidden, dtype=torch.bfloat16)
    grads = [torch.randn_like(result) for result in tensors_of(mhc.post_pre(**arguments))]
    wanted = [name for name, value in arguments.items() if torch.is_tensor(value)]
    runs = (differentiate(getattr(mhc, op), arguments, grads, wanted) for _ in range(5))
    for first, second in itertools.pairwise(runs):
        assert_same_bits(first, second)


@pytest.mark.gpu
def test_both_passes_in_a_cuda_graph():
    _, arguments = make_call("post_pre", GPU, (300,), hidden=1024, dtype=torch.bfloat16)
    grads = [torch.randn_like(result) for result in tensors_of(mhc.post_pre(**arguments))]
    wanted = [name for name, value in arguments.items() if torch.is_tensor(value)]
    differentiate(mhc.post_pre, arguments, grads, wanted)  # starts autograd's thread
    graph, replayed = capture(lambda: differentiate(mhc.post_pre, arguments, grads, wanted))
    arguments["residual"].normal_()
    graph.replay()
    assert_same_bits(replayed, differentiate(mhc.post_pre, arguments, grads, wanted))
