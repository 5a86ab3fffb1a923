"""Whatever an mHC function is handed, it gives the right result or an error that names the cause.

Each property holds on both routes: straight to the extension, and through the torch op.
"""

import contextlib
import dataclasses
import math

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.overrides import BaseTorchFunctionMode

from slotmap import _C, mhc
from tests.mhc.calls import FORMS, assert_same_bits, make_call, tensors_of

pytestmark = pytest.mark.filterwarnings("ignore:.*(nested tensors|quantiz)")

routes = pytest.mark.parametrize(
    "route", [contextlib.nullcontext, BaseTorchFunctionMode], ids=["direct", "op"]
)
writers = [form for form, (op, _) in FORMS.items() if op.startswith("post")]


@st.composite
def calls(draw, device, forms=tuple(FORMS)):
    torch.manual_seed(draw(st.integers(0, 9)))
    # The first shape is served by the tuned kernels.
    n, hidden = draw(st.sampled_from([(4, 1024), (4, 32), (2, 7), (3, 8)]))
    dtype = draw(st.sampled_from([torch.bfloat16, torch.float16, torch.float32]))
    tokens = draw(st.sampled_from([(5,), (2, 3), (1,), ()]))
    op, arguments = make_call(draw(st.sampled_from(forms)), device, tokens, n, hidden, dtype)
    return getattr(mhc, op), arguments


def tensor_names(arguments):
    return st.sampled_from([name for name, value in arguments.items() if torch.is_tensor(value)])


def without_memory(tensor):
    tensor = tensor.clone()
    tensor.untyped_storage().resize_(0)
    return tensor


def on_another_device(tensor):
    return tensor.cpu() if tensor.is_cuda else tensor.to("meta")


SPOILERS = {
    "a list": (TypeError, lambda t: t.tolist()),
    "a number": (TypeError, lambda t: 1.0),
    "a bool": (TypeError, lambda t: True),
    "an object": (TypeError, lambda t: object()),
    "a numpy array": (TypeError, lambda t: np.zeros(t.shape, np.float32)),
    "a word": ((TypeError, ValueError), lambda t: "last"),
    "float64": (TypeError, lambda t: t.double()),
    "int32": (TypeError, lambda t: t.int()),
    "bool": (TypeError, lambda t: t.bool()),
    "float8": (TypeError, lambda t: t.to(torch.float8_e4m3fn)),
    "conjugated": (TypeError, lambda t: t.to(torch.complex64).conj()),
    "quantized": (TypeError, lambda t: torch.quantize_per_tensor(t.float(), 1, 0, torch.qint8)),
    "sparse": (TypeError, lambda t: t.to_sparse()),
    "nested": (TypeError, lambda t: torch.nested.nested_tensor([t, t])),
    "freed": (TypeError, without_memory),
    "meta": (ValueError, lambda t: t.to("meta")),
    "another device": (ValueError, on_another_device),
    "a scalar": (ValueError, lambda t: t.flatten()[0]),
    "two more dimensions": (ValueError, lambda t: t[..., None, None]),
    "longer": (ValueError, lambda t: torch.cat([t, t], -1)),
    "shorter": (ValueError, lambda t: t[..., :0]),
}


@routes
@pytest.mark.parametrize("spoiler", SPOILERS)
@settings(max_examples=12)
@given(data=st.data())
def test_a_bad_argument_is_refused_by_name_and_nothing_changes(spoiler, route, device, data):
    function, arguments = data.draw(calls(device))
    if "x" in arguments:
        arguments["out"] = torch.zeros_like(arguments["residual"])
    before = [tensor.clone() for tensor in tensors_of(arguments)]
    name = data.draw(tensor_names(arguments))
    error, spoil = SPOILERS[spoiler]
    spoiled = arguments | {name: spoil(arguments[name])}
    # These two set the sizes and the device, so the argument that disagrees may take the blame.
    blamed = r"\w+" if error is ValueError and name in ("residual", "projection_input") else name
    with route(), pytest.raises(error, match=rf"^mhc\.{function.__name__}: {blamed} must .*got "):
        function(**spoiled)
    assert_same_bits(arguments, before)
    assert all(result.isfinite().all() for result in tensors_of(function(**arguments)))


@routes
@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        *[(name, None, TypeError) for name in ("x", "residual", "comb_mix", "fn", "base")],
        *[("pre_mix", word, ValueError) for word in ("", "First", "own\0")],
        *[("stream_mean", value, TypeError) for value in (1, None, torch.tensor(True))],
        *[("config", value, TypeError) for value in (None, {}, mhc.Config)],
        ("pre_mix", None, TypeError),
        ("pre_mix", b"own", TypeError),
    ],
)
def test_a_missing_argument_or_bad_option_is_refused(name, value, error, route, device):
    _, arguments = make_call("post_pre", device)
    with route(), pytest.raises(error, match=f"^mhc.post_pre: {name} must"):
        mhc.post_pre(**arguments | {name: value})


@routes
def test_a_collapse_has_no_mix_of_its_own(route, device):
    with route(), pytest.raises(ValueError, match="pre_mix must be 'first' or a tensor"):
        mhc.collapse(torch.ones(2, 4, 8, device=device), "own")


@routes
@pytest.mark.parametrize("shape", [(8,), (2, 0, 8), (2, 9, 8), (2, 4, 0), (1, 1, 65537)])
def test_a_residual_past_the_limits_is_refused(shape, route, device):
    with route(), pytest.raises(ValueError, match="residual must have shape"):
        mhc.collapse(torch.ones(shape, device=device), "first")


def test_a_meta_argument_never_makes_an_op_return_garbage(device):
    x, *rest = tensors_of(make_call("post", device)[1])
    with pytest.raises(ValueError, match="x must be on"):
        torch.ops.slotmap.mhc_post(x.to("meta"), *rest)


def misaligned(tensor):
    return tensor.new_empty(tensor.numel() + 1)[1:].view_as(tensor).copy_(tensor)


def with_gaps(tensor):
    return torch.stack([tensor, torch.full_like(tensor, math.nan)], -1)[..., 0]


def transposed(tensor):
    return tensor.transpose(0, -1).contiguous().transpose(0, -1)


def negated(tensor):
    return torch._neg_view(-tensor)


def expanded(tensor):
    return tensor[:1].expand_as(tensor)


def overlapping(tensor):
    return tensor.contiguous().as_strided(tensor.shape, [1] * tensor.dim())


@routes
@pytest.mark.parametrize(
    "layout", [misaligned, with_gaps, transposed, negated, expanded, overlapping]
)
@settings(max_examples=20)
@given(data=st.data())
def test_any_layout_gives_the_bits_of_a_packed_copy(layout, route, device, data):
    function, arguments = data.draw(calls(device))
    packed = dict(arguments)
    for name in data.draw(st.lists(tensor_names(arguments), min_size=1, unique=True)):
        arguments[name] = layout(arguments[name])
        packed[name] = torch.empty_like(packed[name]).copy_(arguments[name])
    with route():
        got = function(**arguments)
    assert_same_bits(got, function(**packed))


@routes
@pytest.mark.parametrize("layout", [misaligned, with_gaps, transposed])
@settings(max_examples=10)
@given(data=st.data())
def test_out_may_have_any_layout_that_holds_it(layout, route, device, data):
    function, arguments = data.draw(calls(device, writers))
    expected = function(**arguments)
    out = layout(arguments["residual"])
    if data.draw(st.booleans()):
        arguments["residual"] = out
    with route():
        got = function(**arguments, out=out)
    assert tensors_of(got)[0] is out
    assert_same_bits(got, expected)


@routes
@pytest.mark.parametrize("layout", [negated, expanded, overlapping])
def test_an_out_that_cannot_hold_the_result_is_refused(layout, route, device):
    _, arguments = make_call("post", device)
    out = layout(torch.zeros_like(arguments["residual"]))
    with route(), pytest.raises(ValueError, match=r"^mhc\.post: out must"):
        mhc.post(**arguments, out=out)
    assert not out.any()


@pytest.mark.emulate
@routes
@settings(max_examples=60)
@given(data=st.data())
def test_out_may_share_memory_with_any_input(route, device, data):
    function, arguments = data.draw(calls(device, writers))
    expected = function(**arguments)
    name = data.draw(tensor_names(arguments))
    memory = torch.zeros(2**20, dtype=torch.uint8, device=device)

    def place(like):
        start = data.draw(st.sampled_from([0, 4, 16, 64]))
        return memory[start : start + like.nbytes].view(like.dtype).view_as(like)

    arguments[name] = place(arguments[name]).copy_(arguments[name])
    out = place(arguments["residual"])
    with route():
        got = function(**arguments, out=out)
    assert_same_bits(got, expected)


@settings(max_examples=300)
@example(name="pre_eps", value=3e38)
@given(
    name=st.sampled_from([field.name for field in dataclasses.fields(mhc.Config)]),
    value=st.one_of(
        st.floats(),
        st.integers(-2, 30),
        st.sampled_from([2**31, 10**400, None, True, "1", 1j, [1], np.float64(1), np.int64(1)]),
        st.just(torch.ones(())),
    ),
)
def test_a_config_is_refused_or_runs(name, value):
    try:
        config = mhc.Config(**{name: value})
    except (TypeError, ValueError) as error:
        assert str(error).startswith(f"mhc.Config: {name} must")
        return
    assert getattr(mhc.Config(), name) is None if value is None else math.isfinite(value)
    _, arguments = make_call("pre", "cpu")
    direct = mhc.pre(**arguments | {"config": config})
    with BaseTorchFunctionMode():
        through_op = mhc.pre(**arguments | {"config": config})
    # A pre_eps near fp32's largest number overflows the collapse, alike on both routes.
    torch.testing.assert_close(through_op, direct, rtol=0, atol=0, equal_nan=True)


def test_a_native_object_that_was_never_initialized_is_refused_every_time():
    op = _C.MhcOp.__new__(_C.MhcOp)
    for _ in range(2):
        with pytest.raises(TypeError, match="the object is not initialized"):
            op.forward((), b"", None, None, False, None)
