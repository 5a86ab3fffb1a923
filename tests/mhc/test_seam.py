"""The `pre` that hands its residual on, against `pre` and autograd's own sum."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from slotmap import mhc, reference
from slotmap.mhc._seam import pre_with_residual
from tests.mhc.calls import assert_same_bits, gradients, make_call, need_gradients
from tests.support.gpu import GPU

pytestmark = pytest.mark.emulate


def sublayer(**arguments):
    residual, step = pre_with_residual(**arguments)
    return mhc.post(step.layer_input.sin(), residual, step.post_mix, step.comb_mix)


def reference_sublayer(**arguments):
    step = reference.pre(**arguments)
    return reference.post(step.layer_input.sin(), arguments["residual"], *step[1:3])


def assert_close(got, expected):
    torch.testing.assert_close(got, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("n", [3, 4])
@pytest.mark.parametrize("form", ["pre", "pre-carried"])
def test_both_gradients_of_the_residual_arrive(form, n, device):
    _, arguments = make_call(form, device, n=n)
    inputs = need_gradients(arguments)
    got, expected = (gradients(run(**arguments), inputs) for run in (sublayer, reference_sublayer))
    assert_close(got, expected)


@pytest.mark.gpu
def test_the_kernel_adds_them():
    _, arguments = make_call("pre", GPU, dtype=torch.bfloat16)
    inputs = need_gradients(arguments)
    residual, step = pre_with_residual(**arguments)
    results = residual, *step
    given = list(map(torch.randn_like, results))
    with torch.autograd.profiler.profile() as profile:
        got = torch.autograd.grad(results, inputs[0], given)[0]
    assert not [event for event in profile.function_events if event.name.startswith("aten::add")]
    alone = torch.autograd.grad(mhc.pre(**arguments), inputs[0], given[1:])[0]
    torch.testing.assert_close(got, alone + given[0], rtol=0.02, atol=0.05)


def test_the_results_are_those_of_pre_and_nothing_is_copied(device):
    _, arguments = make_call("pre", device)
    need_gradients(arguments)
    residual, step = pre_with_residual(**arguments)
    assert residual.grad_fn is step.layer_input.grad_fn
    assert residual.data_ptr() == arguments["residual"].data_ptr()
    assert_same_bits(step, mhc.pre(**arguments))
    with pytest.raises(RuntimeError, match="is a view and is being modified inplace"):
        residual.mul_(2)


def test_the_residual_alone_reaches_no_weight(device):
    _, arguments = make_call("pre", device)
    inputs = need_gradients(arguments)
    got, *weights = gradients(pre_with_residual(**arguments)[0], inputs, allow_unused=True)
    assert_same_bits(got, gradients(inputs[0], inputs[0]))
    assert weights == [None] * 4


@pytest.mark.parametrize("trained", [(), ("fn",)])
def test_a_residual_that_needs_no_gradient_is_returned_itself(trained, device):
    _, arguments = make_call("pre", device)
    inputs = [arguments[name].requires_grad_() for name in trained]
    assert pre_with_residual(**arguments)[0] is arguments["residual"]
    if inputs:
        assert_close(*(gradients(f(**arguments), inputs) for f in (sublayer, reference_sublayer)))


def test_second_derivatives(device):
    _, arguments = make_call("pre", device)
    inputs = need_gradients(arguments)
    got, expected = (
        gradients(gradients(run(**arguments), inputs, create_graph=True), inputs)
        for run in (sublayer, reference_sublayer)
    )
    assert_close(got, expected)


@pytest.mark.parametrize("how", ["compile", "checkpoint", "compiled autograd"])
def test_inside_torchs_machinery(how, device):
    torch.compiler.reset()
    _, arguments = make_call("pre", device)
    inputs = need_gradients(arguments)
    compiler = torch.compile(backend="aot_eager", fullgraph=how == "compile")
    if how == "compile":
        compiler(sublayer)(**arguments).cos().sum().backward()
    elif how == "checkpoint":
        checkpoint(lambda: sublayer(**arguments), use_reentrant=False).cos().sum().backward()
    else:
        loss = sublayer(**arguments).cos().sum()
        with torch._dynamo.compiled_autograd._enable(compiler):
            loss.backward()
    expected = torch.autograd.grad(reference_sublayer(**arguments).cos().sum(), inputs)
    assert_close([tensor.grad for tensor in inputs], list(expected))
