"""A post step runs the next pre step only if nothing else can tell."""

from functools import partial

import pytest
import torch
from megatron.core import tensor_parallel
from megatron.core.tensor_observation import capture_tensor_observations
from torch.utils.checkpoint import checkpoint

from benchmarks.models.megatron import gpt, hybrid, run
from slotmap.integrations.megatron import _relay
from slotmap.mhc import _seam
from tests.integrations.megatron.twins import assert_same, counting, step, twins

pytestmark = pytest.mark.usefixtures("one_rank")

either_model = pytest.mark.parametrize("make", [gpt, hybrid])


def assert_agree(edit, make, caplog, reason):
    """`edit` takes a model, and may return a dict that a step fills."""
    results = []
    for model in twins(make):
        seen = edit(model)
        results.append(step(model) | (seen if isinstance(seen, dict) else {}))
    assert_same(*reversed(results))
    assert f"post-pre pairs, since {reason}" in caplog.text


def first_connection(layer):
    return getattr(layer, "hyper_connection", None) or layer.self_attention_hyper_connection


def watch_the_gradient(model):
    seen = {}

    def hook(layer, args, output):
        output[0].register_hook(lambda gradient: seen.update(streams=gradient))

    model.decoder.layers[1].register_forward_hook(hook)
    return seen


def change_the_next_weights(model):
    def hook(connection, args):
        connection.bias.data.neg_()

    first_connection(model.decoder.layers[2]).register_forward_pre_hook(hook)


def checkpoint_a_layer(model):
    layer = model.decoder.layers[1]
    layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)


@either_model
@pytest.mark.parametrize("edit", [watch_the_gradient, change_the_next_weights, checkpoint_a_layer])
def test_a_hook_or_a_wrapper_parts_the_layers(edit, make, caplog):
    assert_agree(edit, make, caplog, "a layer is hooked, wrapped or replaced")


def test_a_hook_on_a_sublayer_does_not():
    _, model = twins(gpt)
    model.decoder.layers[1].mlp.register_forward_hook(lambda *_: None)
    with counting() as calls:
        run(model)
    assert calls["post_pre"] == 7


def in_place(forward, streams):
    return forward(streams.mul_(2))


def replaced(forward, streams):
    return forward(streams * 2)


def reentrant(forward, streams):
    return tensor_parallel.checkpoint(forward, False, streams)


@either_model
@pytest.mark.parametrize("call", [in_place, replaced, reentrant])
def test_a_fork_of_megatron_may_change_the_streams(call, make, caplog, monkeypatch):
    """In its own source, where no wrapper shows."""

    def edit(model):
        layer = model.decoder.layers[1]
        forward = layer.forward
        layer.forward = lambda streams, **kwargs: (
            call(lambda s: forward(s, **kwargs)[0], streams),
            None,
        )

    monkeypatch.setattr(_relay, "_is_megatrons", lambda method: True)
    assert_agree(edit, make, caplog, "the streams changed between the two")


@either_model
def test_an_observer_sees_the_whole_gradient(make):
    def observed(model):
        seen = {}

        def observer(layer, name, kind, streams, *dimensions):
            streams.register_hook(lambda gradient: seen.update({layer.layer_number: gradient}))

        with capture_tensor_observations(observer, frozenset({"residual_accumulator"})):
            return step(model) | seen

    stock, patched = twins(make)
    assert_same(observed(patched), observed(stock))


@pytest.mark.parametrize(
    ("name", "value"), [("cuda_graph_impl", "full_iteration"), ("cpu_offloading", True)]
)
def test_graphs_and_offloading_keep_each_step_in_its_layer(name, value):
    _, model = twins(hybrid)
    setattr(model.config, name, value)
    with counting() as calls:
        run(model)
    assert (calls["pre"], calls["post"]) == (4, 4)


@either_model
def test_a_pass_without_gradients_saves_nothing(make):
    _, model = twins(make)
    saved = []
    hooks = torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None)
    with torch.no_grad(), hooks, counting() as calls:
        run(model)
    assert calls["pre"] == 1 and not saved


@either_model
def test_a_lone_pre_step_takes_the_residuals_gradient_too(make, monkeypatch):
    """Or autograd would add the two in a pass of its own."""
    _, model = twins(make)
    pre, reached = _seam.pre_with_residual, []

    def spy(*args, **kwargs):
        residual, results = pre(*args, **kwargs)
        residual.register_hook(reached.append)
        return residual, results

    monkeypatch.setattr(_seam, "pre_with_residual", spy)
    step(model)
    assert [gradient is not None for gradient in reached] == [True]
