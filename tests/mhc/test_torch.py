"""The mHC functions inside torch's machinery: autograd, compilers, modes and subclasses."""

import io
import subprocess
import sys

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from slotmap import mhc, reference
from tests.mhc.calls import (
    FORMS,
    assert_same_bits,
    gradients,
    make_call,
    need_gradients,
    tensors_of,
)
from tests.support.child_process import ENVIRONMENT

every_form = pytest.mark.parametrize("form", FORMS)
one_form_an_op = pytest.mark.parametrize("form", [form for form in FORMS if "-" not in form])


@pytest.fixture(autouse=True)
def _a_recompile_is_an_error():
    torch.compiler.reset()
    with torch._dynamo.config.patch(error_on_recompile=True):
        yield


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.calls.append((function, args))
        return function(*args, **(kwargs or {}))


@pytest.mark.emulate
@one_form_an_op
def test_opcheck(form, device):
    op, arguments = make_call(form, device)
    need_gradients(arguments)
    with Recorder() as recorder:
        getattr(mhc, op)(**arguments)
    [(overload, op_arguments)] = recorder.calls
    assert overload is getattr(torch.ops.slotmap, f"mhc_{op}").default
    assert set(torch.library.opcheck(overload, op_arguments).values()) == {"SUCCESS"}


@every_form
def test_compiles_whole_and_once_for_all_token_counts(form, device):
    function = getattr(mhc, FORMS[form][0])
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)
    for tokens in (7, 2, 33):
        _, arguments = make_call(form, device, (tokens,), dtype=torch.bfloat16)
        got, expected = compiled(**arguments), function(**arguments)
        assert type(got) is type(expected)
        assert_same_bits(got, expected)


def test_an_unbacked_token_count_serves_0_and_1_too(device):
    compiled = torch.compile(mhc.pre, backend="aot_eager", fullgraph=True)
    for tokens in (7, 1, 0):
        _, arguments = make_call("pre", device, (tokens,))
        torch._dynamo.decorators.mark_unbacked(arguments["residual"], 0)
        assert_same_bits(compiled(**arguments), mhc.pre(**arguments))


def two_sublayers(residual, fn, scale, base):
    config = mhc.Config(sinkhorn_iters=2)
    first = mhc.pre(residual, fn, scale, base, config=config)
    mixes = first.post_mix, first.comb_mix
    second = mhc.post_pre(-first.layer_input, residual, *mixes, fn, scale, base, config=config)
    mixes = second.post_mix, second.comb_mix
    return mhc.post(second.layer_input, second.residual, *mixes, out=residual)


def test_inductor(device):
    mode = "reduce-overhead" if device.type == "cuda" else None
    compiled = torch.compile(two_sublayers, fullgraph=True, dynamic=True, mode=mode)
    for tokens in (6, 6, 6, 9):  # CUDA graphs warm up, record, then replay
        _, arguments = make_call("coefficients", device, (tokens,), dtype=torch.bfloat16)
        residual, *weights = tensors_of(arguments)
        expected = two_sublayers(residual.clone(), *weights)
        assert_same_bits([compiled(residual, *weights), residual], [expected, expected])


@pytest.mark.parametrize("strict", [False, True])
def test_export_saves_and_loads(strict, device):
    class Model(torch.nn.Module):
        def __init__(self, *weights):
            super().__init__()
            self.fn, self.scale, self.base = map(torch.nn.Parameter, weights)

        def forward(self, residual):
            return two_sublayers(residual.clone(), self.fn, self.scale, self.base)

    residual, *weights = tensors_of(make_call("coefficients", device)[1])
    model = Model(*weights).requires_grad_(False)
    shapes = [{0: torch.export.Dim("tokens")}]
    program = torch.export.export(model, (residual,), dynamic_shapes=shapes, strict=strict)
    assert "slotmap.mhc_post_pre" in str(program.graph)
    torch.export.save(program, file := io.BytesIO())
    longer = torch.randn(11, *residual.shape[1:], device=device)
    assert_same_bits(torch.export.load(file).module()(longer), model(longer))


@one_form_an_op
def test_every_op_exports(form, device):
    op, arguments = make_call(form, device)

    class Model(torch.nn.Module):
        def forward(self, tensors):
            return tensors_of(getattr(mhc, op)(**arguments | tensors))

    tensors = {name: value for name, value in arguments.items() if torch.is_tensor(value)}
    program = torch.export.export(Model(), (tensors,))
    assert_same_bits(program.module()(tensors), Model()(tensors))


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_a_compiled_call_takes_a_strided_out_unless_it_overlaps_itself(backend, device):
    _, arguments = make_call("post", device)
    expected, post = mhc.post(**arguments), torch.compile(mhc.post, backend=backend, fullgraph=True)
    memory = expected.new_zeros(2 * expected.numel())
    with pytest.raises(ValueError, match=r"mhc\.post: out must not overlap itself"):
        post(**arguments, out=memory.as_strided(expected.shape, (64, 32, 1)))
    assert not memory.any()
    torch.compiler.reset()
    post(**arguments, out=memory[::2].view_as(expected))
    assert_same_bits(memory[::2], expected.flatten())


@pytest.mark.parametrize("name", ["x", "out"])
def test_out_is_refused_when_a_gradient_is_needed(name, device):
    _, arguments = make_call("post", device)
    expected = mhc.post(**arguments)
    out = arguments["out"] = torch.zeros_like(expected)
    arguments[name].requires_grad_()
    with pytest.raises(ValueError, match="out must be None when a gradient is needed"):
        mhc.post(**arguments)
    assert not out.any()
    with torch.no_grad():
        assert mhc.post(**arguments) is out
    assert_same_bits(out, expected)


def test_autograd_notices_a_write_to_a_tensor_that_it_saved(device):
    _, arguments = make_call("post", device)
    loss = (torch.ones((), device=device, requires_grad=True) * arguments["residual"]).sum()
    mhc.post(**arguments, out=arguments["residual"])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.emulate
@every_form
def test_inference_mode_and_autocast_change_no_bit(form, device):
    op, arguments = make_call(form, device)
    function = getattr(mhc, op)
    expected = function(**arguments)
    inputs = need_gradients(arguments)
    with torch.inference_mode():
        assert_same_bits(function(**arguments), expected)
    expected_gradients = gradients(function(**arguments), inputs)
    with torch.autocast(device.type, torch.bfloat16):
        results = function(**arguments)
        assert_same_bits(results, expected)
        assert_same_bits(gradients(results, inputs), expected_gradients)


def test_autocast_widens_a_sublayers_output_to_the_residual(device):
    _, arguments = make_call("post", device)
    narrow = arguments.pop("x").bfloat16()
    expected = mhc.post(narrow.float(), **arguments)
    for post in (mhc.post, torch.compile(mhc.post, backend="aot_eager", fullgraph=True)):
        with torch.autocast(device.type, torch.bfloat16):
            assert_same_bits(post(narrow, **arguments), expected)


def test_an_inference_tensor_takes_a_result_in_inference_mode_alone(device):
    _, arguments = make_call("post", device)
    with torch.inference_mode():
        out = torch.zeros_like(arguments["residual"])
    with pytest.raises(ValueError, match="out must be writable outside inference mode"):
        mhc.post(**arguments, out=out)
    assert not out.any()
    with torch.inference_mode():
        mhc.post(**arguments, out=out)
    assert_same_bits(out, mhc.post(**arguments))


def test_forward_mode_is_refused_rather_than_dropped(device):
    x, *rest = tensors_of(make_call("post", device)[1])
    for post in (mhc.post, torch.ops.slotmap.mhc_post):
        with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
            post(forward_ad.make_dual(x, x), *rest)


@pytest.mark.parametrize("transform", ["vmap", "grad", "jacfwd", "functionalize"])
def test_function_transforms_are_refused(transform, device):
    transformed = getattr(torch.func, transform)(lambda r: mhc.collapse(r, "first").sum())
    with pytest.raises(NotImplementedError, match=r"slotmap\.reference\.collapse does"):
        transformed(torch.randn(2, 4, 8, device=device))


@pytest.mark.emulate
@every_form
def test_fake_tensors_get_the_real_results_layout(form, device):
    op, arguments = make_call(form, device, (2, 3), dtype=torch.float16)
    mode = FakeTensorMode()
    fakes = {k: mode.from_tensor(v) if torch.is_tensor(v) else v for k, v in arguments.items()}
    got, expected = (
        [(t.shape, t.stride(), t.dtype, t.device) for t in tensors_of(getattr(mhc, op)(**given))]
        for given in (fakes, arguments)
    )
    assert got == expected


def test_subclasses_see_the_op(device):
    class Tagged(torch.Tensor):
        pass

    x, *rest = tensors_of(make_call("post", device)[1])
    tagged = mhc.post(x.as_subclass(Tagged), *rest)
    assert type(tagged) is Tagged and torch.equal(tagged, mhc.post(x, *rest))
    pair = mhc.post(TwoTensor(x, -x), *rest)
    assert_same_bits([pair.a, pair.b], [mhc.post(x, *rest), mhc.post(-x, *rest)])


def test_function_modes_see_the_op(device):
    seen = []

    class Mode(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **(kwargs or {}))

    _, arguments = make_call("post", device)
    with Mode():
        mhc.post(**arguments)
    assert torch.ops.slotmap.mhc_post.default in seen


TRACERS = [lambda f, inputs: make_fx(f)(*inputs)]
if hasattr(torch.jit, "trace"):  # torch 2.16 has none
    TRACERS.append(torch.jit.trace)


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
@pytest.mark.parametrize("trace", TRACERS)
def test_tracers_record_the_op_and_not_its_result(trace, device):
    first, second = (tuple(tensors_of(make_call("post", device)[1])) for _ in range(2))
    traced = trace(lambda x, residual, post, comb: mhc.post(x, residual, post, comb), first)
    assert_same_bits(traced(*second), mhc.post(*second))


def test_plain_calls_skip_the_dispatcher(device, monkeypatch):
    _, arguments = make_call("post_pre", device)
    expected = mhc.post_pre(**arguments)
    monkeypatch.setattr("slotmap.mhc._dispatch.TORCH_OPS", {})
    arguments["fn"] = torch.nn.Parameter(arguments["fn"])
    with torch.no_grad():
        assert_same_bits(mhc.post_pre(**arguments, out=arguments["residual"]), expected)


def layouts(values):
    return [(t.shape, t.stride(), t.dtype) for t in tensors_of(values)]


def on_meta(arguments):
    return {k: v.to("meta") if torch.is_tensor(v) else v for k, v in arguments.items()}


@every_form
def test_meta_tensors_get_the_real_layouts_in_both_passes(form):
    op, real = make_call(form, "cpu", (2, 3), dtype=torch.float16)

    def run(arguments):
        inputs = need_gradients(arguments)
        results = tensors_of(getattr(mhc, op)(**arguments))
        return *results, *gradients(results, inputs)

    got = run(on_meta(real))
    assert all(tensor.is_meta for tensor in got)
    assert layouts(got) == layouts(run(real))


def test_a_meta_call_takes_a_meta_out_and_no_real_one():
    _, real = make_call("post", "cpu")
    meta = on_meta(real)
    assert mhc.post(**meta, out=meta["residual"]) is meta["residual"]
    with pytest.raises(ValueError, match="out must be on meta, got cpu"):
        mhc.post(**meta, out=real["residual"])


def test_a_meta_call_is_checked_as_a_real_one():
    arguments = on_meta(make_call("pre", "cpu")[1])
    with pytest.raises(ValueError, match=r"fn must have shape \[24, 128\] .* got \[24, 64\]"):
        mhc.pre(**arguments | {"fn": arguments["fn"][:, :64]})
    with pytest.raises(TypeError, match="base must have dtype"):
        mhc.pre(**arguments | {"base": arguments["base"].double()})


def count_flops(function, arguments, wanted):
    inputs = [arguments[name].requires_grad_() for name in wanted]
    with FlopCounterMode(display=False) as forward:
        results = [result for result in tensors_of(function(**arguments)) if result.requires_grad]
    with FlopCounterMode(display=False) as backward:
        gradients(results, inputs)
    return forward.get_total_flops(), backward.get_total_flops()


@pytest.mark.emulate
@every_form
def test_flops_are_the_references_in_both_passes(form, device):
    names = [name for name, value in make_call(form, "cpu")[1].items() if torch.is_tensor(value)]
    for wanted in (names, *([name] for name in names)):
        op, arguments = make_call(form, device, (2, 3))
        expected = count_flops(getattr(reference, op), on_meta(arguments), wanted)
        assert count_flops(getattr(mhc, op), on_meta(arguments), wanted) == expected
        assert count_flops(getattr(mhc, op), arguments, wanted) == expected
        assert (expected[0] > 0) == ("fn" in names)


def test_the_flop_counter_is_neither_imported_nor_needed_first():
    code = """
import sys, torch
before = set(sys.modules)
from slotmap import mhc
assert not {"triton", "torch.utils.flop_counter"} & (set(sys.modules) - before)
from torch.utils.flop_counter import FlopCounterMode
with FlopCounterMode(display=False) as counter:
    mhc.HyperConnection(8)(torch.ones(5, 8))
assert counter.get_total_flops() == 2 * 5 * 24 * 32
"""
    subprocess.run([sys.executable, "-c", code], env=ENVIRONMENT, check=True)


@pytest.mark.emulate
@every_form
def test_no_result_or_gradient_shares_memory_even_with_one_stream(form, device):
    op, arguments = make_call(form, device, n=1)
    if op == "post":
        arguments["comb_mix"] = None  # so that the residual's gradient is the result's
    inputs = need_gradients(arguments)
    results = tensors_of(getattr(mhc, op)(**arguments))
    given = [torch.randn_like(result) for result in results]
    tensors = *inputs, *results, *given, *torch.autograd.grad(results, inputs, given)
    assert len({tensor.untyped_storage().data_ptr() for tensor in tensors}) == len(tensors)
