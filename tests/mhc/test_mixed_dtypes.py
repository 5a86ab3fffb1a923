"""fp32 streams around a narrower sublayer have the bits of a cast on either side of the call."""

import pytest
import torch
from torch.overrides import BaseTorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from slotmap import _C, mhc
from tests.mhc.calls import FORMS, gradients, make_call, need_gradients
from tests.mhc.cases import assert_same_bits, make_case
from tests.mhc.test_bad_input import routes
from tests.support.gpu import GPU

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
every_form = pytest.mark.parametrize("form", [form for form in FORMS if form != "coefficients"])
pairs = pytest.mark.parametrize("dtypes", [(BF16, FP16), (FP16, BF16)], ids=["bf-fp", "fp-bf"])


def narrowed(op, arguments, x_dtype, layer_input_dtype):
    arguments = arguments | ({"x": arguments["x"].to(x_dtype)} if "x" in arguments else {})
    return arguments | ({} if op == "post" else {"layer_input_dtype": layer_input_dtype})


def between_casts(op, layer_input_dtype=None, **arguments):
    if "x" in arguments:
        arguments["x"] = arguments["x"].float()
    results = getattr(mhc, op)(**arguments)
    if isinstance(results, torch.Tensor):
        return results.to(layer_input_dtype or FP32)
    return results._replace(layer_input=results.layer_input.to(layer_input_dtype))


def check(form, device, dtypes, tokens, n, hidden, **options):
    op, arguments = make_call(form, device, (tokens,), n, hidden)
    arguments = narrowed(op, arguments | options, *dtypes)
    assert_same_bits(getattr(mhc, op)(**arguments), between_casts(op, **arguments))


@pytest.mark.emulate
@every_form
@pytest.mark.parametrize("dtypes", [(BF16, BF16), (FP16, FP32), (FP32, FP16)], ids=str)
def test_every_form(form, dtypes, mhc_device):
    check(form, mhc_device, dtypes, 7, 4, 1024)


@pytest.mark.gpu
@pytest.mark.sanitize
@pytest.mark.emulate
@pairs
@pytest.mark.parametrize("plan", ["sm90_fused", "splitk"])
@pytest.mark.parametrize("hidden", [64, 1216, 2560, 4096, 6144, 7104, 8192])
def test_each_fusable_width(hidden, plan, dtypes, force_plan):
    force_plan(plan)
    check("post_pre-carried", GPU, dtypes, 6, 4, hidden)
    assert _C.mhc_last_plan() == plan


@pytest.mark.gpu
@pytest.mark.emulate
@pytest.mark.parametrize("plan", ["sm90_fused", "splitk"])
@pytest.mark.parametrize("form", ["post_pre", "post_pre-carried"])
def test_the_pipelines_wrap(form, plan, force_plan):
    force_plan(plan, max_clusters=1)
    check(form, GPU, (BF16, BF16), 75 if plan == "sm90_fused" else 780, 4, 1024)


@pytest.mark.gpu
@pytest.mark.sanitize
@pytest.mark.emulate
@pairs
@pytest.mark.parametrize(
    ("tokens", "n", "hidden"),
    [(2, 4, 4096), (2, 4, 2056), (3, 2, 516), (3, 7, 259), (2, 3, 12100)],
    ids=["a vector a thread", "loop", "generic", "scalar", "too wide to hold"],
)
def test_each_kernel_without_a_projection(tokens, n, hidden, dtypes):
    gain = torch.rand(hidden, device=GPU)
    check("post_collapse", GPU, dtypes, tokens, n, hidden, norm_weight=gain)
    check("post_collapse", GPU, dtypes, tokens, n, hidden)
    check("collapse", GPU, dtypes, tokens, n, hidden)


@pytest.mark.gpu
@pytest.mark.emulate
def test_a_large_batch_of_rows_that_only_the_layer_input_could_hold():
    residual, gain = torch.randn(200, 4, 12104, device=GPU), torch.rand(12104, device=GPU)
    got = mhc.collapse(residual, "first", norm_weight=gain, layer_input_dtype=BF16)
    assert_same_bits(got, mhc.collapse(residual, "first", norm_weight=gain).to(BF16))


@pytest.mark.gpu
@pytest.mark.emulate
def test_two_passes_over_the_workspace():
    check("post_pre", GPU, (BF16, FP16), 3100, 8, 4)


@pytest.mark.gpu
@pytest.mark.sanitize
def test_two_passes_over_a_narrow_layer_inputs_memory():
    check("post_pre", GPU, (BF16, FP16), 601, 8, 1024)


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["own", "carried"])
@pytest.mark.parametrize("static_inputs", [False, True])
def test_with_a_side_stream(form, static_inputs):
    case, side = make_case(9, 1024, dtype=FP32), torch.cuda.Stream()
    case.x = case.x.to(BF16)
    config = mhc.Config(static_inputs=static_inputs)
    got = case.post_pre(form, layer_input_dtype=BF16, side_stream=side, config=config)
    assert "forked" in _C.mhc_last_plan()
    torch.cuda.current_stream().wait_stream(side)
    assert_same_bits(got, case.post_pre(form, layer_input_dtype=BF16))


@pytest.mark.emulate
@every_form
@pairs
@pytest.mark.parametrize(("n", "hidden"), [(4, 1024), (3, 37)])
def test_gradients(form, dtypes, n, hidden, device):
    op, arguments = make_call(form, device, (9,), n, hidden)
    arguments = narrowed(op, arguments, *dtypes)
    inputs = need_gradients(arguments)
    got = gradients(getattr(mhc, op)(**arguments), inputs)
    expected = gradients(between_casts(op, **arguments), inputs)
    for a, b in zip(got, expected, strict=True):
        assert a.dtype == b.dtype
        assert (a - b).float().norm() <= (1e-4 if a.dtype == FP32 else 2e-3) * b.float().norm()


@every_form
def test_through_the_op_compiled_and_on_the_meta_device(form, device):
    op, arguments = make_call(form, device)
    function, arguments = getattr(mhc, op), narrowed(op, arguments, BF16, FP16)
    inputs = need_gradients(arguments)
    expected = function(**arguments)
    with BaseTorchFunctionMode():
        assert_same_bits(function(**arguments), expected)
    torch.compiler.reset()
    got = torch.compile(function, backend="aot_eager", fullgraph=True)(**arguments)
    assert_same_bits(got, expected)
    assert_same_bits(gradients(got, inputs), gradients(expected, inputs))
    meta = function(**{k: v.to("meta") if torch.is_tensor(v) else v for k, v in arguments.items()})
    assert getattr(meta, "layer_input", meta).dtype == (FP32 if op == "post" else FP16)


class Casts(TorchDispatchMode):
    """Records the shape of each tensor that is converted."""

    def __init__(self):
        super().__init__()
        self.shapes = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is torch.ops.aten._to_copy.default:
            self.shapes.append(args[0].shape)
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("pre_mix", ["own", "carried"])
def test_under_autocast_no_activation_is_cast_beside_the_modules(pre_mix, device):
    with device:
        connection, head = (
            cls(64, pre_mix=pre_mix) for cls in (mhc.HyperConnection, mhc.HyperHead)
        )
        linear, state = torch.nn.Linear(64, 64), (torch.randn(5, 64),)
    with torch.autocast(device.type, BF16), Casts() as casts:
        for _ in range(2):
            x, *streams = connection(*state, layer_input_dtype=BF16)
            state = linear(x), *streams
        hidden = head(*state, layer_input_dtype=BF16)
    assert (hidden.dtype, streams[0].dtype) == (BF16, FP32)
    assert casts.shapes and x.shape not in casts.shapes


def test_autocast_casts_an_x_that_the_residual_does_not_take(device):
    _, arguments = make_call("post", device, dtype=BF16)
    with torch.autocast(device.type, BF16):
        got = mhc.post(**arguments | {"x": arguments["x"].float()})
    assert_same_bits(got, mhc.post(**arguments))


@routes
@pytest.mark.parametrize(
    ("dtype", "name", "value", "message"),
    [
        (BF16, "x", FP16, "have dtype torch.bfloat16, got torch.float16"),
        (FP16, "x", FP32, "have dtype torch.float16, got torch.float32"),
        (BF16, "layer_input_dtype", FP32, "be torch.bfloat16, got torch.float32"),
        (FP32, "layer_input_dtype", torch.float64, "be .* or torch.float32, got torch.float64"),
        (FP32, "layer_input_dtype", "bfloat16", "be .*, got 'bfloat16'"),
        (FP32, "layer_input_dtype", True, "be .*, got True"),
    ],
)
def test_any_other_dtype_is_refused(dtype, name, value, message, route, device):
    _, arguments = make_call("post_pre", device, dtype=dtype)
    arguments[name] = arguments["x"].to(value) if name == "x" else value
    with route(), pytest.raises(TypeError, match=rf"^mhc\.post_pre: {name} must {message}"):
        mhc.post_pre(**arguments)
