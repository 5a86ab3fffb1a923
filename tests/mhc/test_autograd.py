"""The backward pass inside torch's machinery. test_gradients.py has its accuracy."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from slotmap import mhc, reference
from slotmap.mhc._schema import spell
from tests.mhc.calls import (
    FORMS,
    assert_same_bits,
    gradients,
    make_call,
    need_gradients,
    tensors_of,
)
from tests.support.gpu import GPU

pytestmark = pytest.mark.emulate


def assert_close(got, expected):
    torch.testing.assert_close(got, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("form", FORMS)
def test_a_gpu_runs_the_backward_kernels_and_not_the_reference(form, monkeypatch):
    op, arguments = make_call(form, GPU)
    inputs = need_gradients(arguments)
    expected = gradients(getattr(reference, op)(**arguments), inputs)
    monkeypatch.delattr(reference, op)
    assert_close(gradients(getattr(mhc, op)(**arguments), inputs), expected)


def test_an_input_that_derives_from_another_counts_once(device):
    _, arguments = make_call("pre-first", device)
    inputs = [arguments["residual"].requires_grad_()]

    def run(module):
        return module.pre(**arguments | {"projection_input": inputs[0].sum(-2)})

    assert_close(gradients(run(mhc), inputs), gradients(run(reference), inputs))


def test_second_derivatives(device):
    _, arguments = make_call("post_pre", device)
    inputs = need_gradients(arguments)
    got, expected = (
        gradients(gradients(module.post_pre(**arguments), inputs, create_graph=True), inputs)
        for module in (mhc, reference)
    )
    assert_close(got, expected)


@pytest.mark.parametrize("form", ["post_pre-carried", "pre-first", "post"])
def test_compiling_changes_no_gradient(form, device):
    torch.compiler.reset()
    op, arguments = make_call(form, device)
    inputs, function = need_gradients(arguments), getattr(mhc, op)
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)
    got, expected = (gradients(each(**arguments), inputs) for each in (compiled, function))
    torch.testing.assert_close(got, expected)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_changes_no_bit(use_reentrant, device):
    _, arguments = make_call("post_pre", device)
    inputs = need_gradients(arguments)

    def loss(*inputs):
        return sum(result.cos().sum() for result in tensors_of(mhc.post_pre(*inputs)))

    expected = torch.autograd.grad(loss(*inputs), inputs)
    checkpoint(loss, *inputs, use_reentrant=use_reentrant).backward()
    assert_same_bits([tensor.grad for tensor in inputs], expected)


def test_backward_inside_inference_mode(device):
    _, arguments = make_call("post_pre", device)
    inputs = need_gradients(arguments)
    first, second = (mhc.post_pre(**arguments).layer_input.square().sum() for _ in range(2))
    with torch.inference_mode():
        first.backward()
    assert_same_bits([tensor.grad for tensor in inputs], torch.autograd.grad(second, inputs))


def test_results_may_be_changed_in_place_before_the_backward_pass(device):
    _, arguments = make_call("post_pre", device)
    inputs = need_gradients(arguments)
    got, expected = (
        gradients([double(result) for result in tensors_of(mhc.post_pre(**arguments))], inputs)
        for double in (lambda result: result.mul_(2), lambda result: result * 2)
    )
    assert_same_bits(got, expected)


def test_an_op_called_without_its_statistics_has_the_same_gradients(device):
    """As in a program that was exported with no gradient in mind."""
    op, arguments = make_call("coefficients", device)
    inputs = need_gradients(arguments)
    results = torch.ops.slotmap.mhc_coefficients(*spell(op, arguments | {"projection_input": None}))
    assert_same_bits(gradients(results, inputs), gradients(mhc.coefficients(**arguments), inputs))


@pytest.mark.parametrize("form", ["post_pre-carried", "pre-first", "post"])
def test_compiled_autograd_takes_an_eager_forward_pass(form, device):
    torch.compiler.reset()
    op, arguments = make_call(form, device)
    inputs = need_gradients(arguments)
    first, second = (
        sum(result.cos().sum() for result in tensors_of(getattr(mhc, op)(**arguments)))
        for _ in range(2)
    )
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
        first.backward()
    assert_close([tensor.grad for tensor in inputs], list(torch.autograd.grad(second, inputs)))


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("name", ["x", "residual", "comb_mix", "fn", "norm_weight"])
def test_a_saved_tensor_whose_storage_was_freed_is_refused(name, create_graph, device):
    _, arguments = make_call("post_pre-carried", device)
    arguments[name] = arguments[name].clone()
    inputs = need_gradients(arguments)
    results = mhc.post_pre(**arguments)
    arguments[name].untyped_storage().resize_(0)
    with pytest.raises(TypeError, match=rf"^mhc\.post_pre: {name} must have memory"):
        gradients(results, inputs, create_graph=create_graph)
