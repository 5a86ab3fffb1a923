"""What `patch` leaves alone, what it refuses, what it logs, and how it judges a fork."""

import copy
import functools
import pickle

import pytest
import torch
from nemo_automodel.components.models.deepseek_v4 import layers as v4_layers
from nemo_automodel.components.models.deepseek_v41.layers import DeepseekV41HyperConnection

from slotmap.integrations import megatron, transformers
from slotmap.integrations.nemo import patch
from tests.integrations.nemo.twins import (
    ENDS,
    JOINED,
    assert_same,
    batch,
    build,
    decoder,
    every_model,
    make_twins,
    step,
    stock_model,
)

CHANGED = "hooked, wrapped or replaced"
ALL = {
    "V4": "8 of 8 pre steps, 8 of 8 post steps, 2 of 2 heads, 6 of 6 post-pre pairs",
    "V4.1": "6 of 6 pre steps, 6 of 6 post steps, 1 of 1 heads, 5 of 5 post-pre pairs",
    "GLM": "6 of 6 pre steps, 6 of 6 post steps, 0 of 1 heads, 5 of 5 post-pre pairs; "
    "left 1 heads, since a plain mean ends the streams",
}


def classes(model):
    return [type(module) for module in model.modules()]


def fork(module, **methods):
    """Moves it to a subclass. Each method gets the one that it replaces as its first argument."""
    cls = type(module)

    def replacement(name, method):
        theirs = getattr(cls, name)
        return functools.wraps(theirs)(lambda *args, **kwargs: method(theirs, *args, **kwargs))

    module.__class__ = type("Fork", (cls,), {n: replacement(n, m) for n, m in methods.items()})


@every_model
def test_one_line_says_what_was_fused(name, lines):
    _, patched = make_twins(name)
    assert lines() == []
    for _ in range(2):
        step(patch(patched))
    assert lines() == [f"slotmap in {type(patched).__name__}: fused {ALL[name]}"]


def test_the_line_comes_again_when_it_changes(lines):
    _, patched = make_twins("V4")
    for is_training in True, False, False:
        patched.train(is_training)(batch())
    assert [line.partition("fused ")[2] for line in lines()] == [ALL["V4"], ALL["V4.1"]]


@every_model
def test_checkpoints_move_both_ways(name):
    stock, patched = make_twins(name)
    assert list(map(str, classes(patched))) == list(map(str, classes(stock)))
    assert list(patched.state_dict()) == list(stock.state_dict())
    for source, target in (stock, patched), (patched, stock):
        with torch.no_grad():
            for weight in source.parameters():
                weight *= 1.1
        target.load_state_dict(source.state_dict())
        assert_same(step(patched), step(stock))


@every_model
def test_patching_twice_changes_nothing_and_other_instances_stay_stock(name, calls):
    other = stock_model(name)
    patched = stock_model(name)
    patch(decoder(patched))
    once = classes(patch(patched))
    assert classes(patch(patched)) == once
    step(patched)
    calls.clear()
    step(other)
    assert calls == []


@every_model
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_is_patched_and_has_its_own_weights(name, duplicate, calls):
    stock, patched = make_twins(name)
    twin = duplicate(patched)
    for weight in patched.parameters():
        weight.detach().zero_()
    calls.clear()
    assert_same(step(twin), step(stock))
    assert calls.take() == JOINED + ENDS[name]


@every_model
def test_a_model_can_be_patched_before_it_has_weights(name, lines):
    stock, empty = stock_model(name), stock_model(name).to("meta")
    state = torch.random.get_rng_state()
    with torch.device("meta"):
        patch(empty)
    assert torch.equal(torch.random.get_rng_state(), state)
    empty.to_empty(device="cpu").load_state_dict(stock.state_dict())
    for ours, theirs in zip(empty.buffers(), stock.buffers(), strict=True):
        ours.copy_(theirs)
    assert_same(step(empty), step(stock))
    assert lines()[0].endswith(ALL[name])


def double_the_result(_, __, result):
    return 2 * result


def double_the_first(_, __, results):
    return 2 * results[0], *results[1:]


@pytest.mark.parametrize(
    ("name", "path", "hook", "left"),
    [
        ("V4", "1.input_layernorm", double_the_result, f"1 norms, since they are {CHANGED}"),
        ("V4", "1", double_the_result, "2 post-pre pairs, since a block is sharded, checkpointed"),
        ("V4", "1.ffn_hc", double_the_first, "2 pre steps, since a hyper-connection of their"),
        ("GLM", "1.attn_hc.input_norm", double_the_result, "2 pre steps, since a hyper-conn"),
        ("GLM", "2.ffn_hc._fp32_params", double_the_first, "2 post steps, since a hyper-conn"),
        ("V4.1", "0", double_the_first, "1 post-pre pairs, since a block is sharded"),
    ],
)
def test_a_hook_runs_until_it_is_removed(name, path, hook, left, lines):
    twins = make_twins(name)
    handles = [decoder(m).layers.get_submodule(path).register_forward_hook(hook) for m in twins]
    assert_same(*map(step, reversed(twins)))
    for handle in handles:
        handle.remove()
    assert_same(*map(step, reversed(twins)))
    hooked, freed = lines()
    assert f"left {left}" in hooked and freed.endswith(ALL[name])


def test_streams_that_the_kernels_do_not_take(calls, lines):
    stock = build("V4.1", hc_mult=9)
    with pytest.raises(ValueError, match=r"no block of this model can be fused, since .* 8"):
        patch(stock)
    results, streams = [], torch.randn(2, 3, 4, 64, dtype=torch.float64)
    for model in make_twins("GLM"):
        block = decoder(model).layers["0"]
        block.self_attn.forward, block.mlp.forward = (lambda x, **_: x), torch.tanh
        calls.clear()
        results.append(block(streams, packed_context=None))
    assert torch.equal(*results) and calls == []
    assert lines()[0].endswith("since the residual is torch.float64")


def test_a_loop_that_changes_the_streams_in_place():
    def forward(_, decoder, *, inputs_embeds, glm5_next_packed_context, padding_mask):
        streams = inputs_embeds[:, :, None].repeat(1, 1, 4, 1)
        for block in decoder.layers.values():
            streams = block(streams, packed_context=glm5_next_packed_context)
            streams[:, :, 0] *= 2
        return streams.mean(2)

    stock, patched = stock_model("GLM"), stock_model("GLM")
    for model in stock, patched:
        fork(decoder(model), forward=forward)
    assert_same(step(patch(patched)), step(stock))


def transposed(theirs, *args):
    pre, post, comb = theirs(*args)
    return pre, post, comb.mT


def with_a_keyword(theirs, block, **kwargs):
    return theirs(block, **kwargs, window=3)


def detached(theirs, *args):
    pre, post, comb = theirs(*args)
    return pre, post, comb.detach()


OTHER_MATHS = "since the numerical check found other maths than ours"


@pytest.mark.parametrize(
    ("path", "methods", "left"),
    [
        ("layers.1.ffn_hc", {"compute_weights": transposed}, f"2 pre steps, {OTHER_MATHS}"),
        ("layers.1.attn_hc", {"forward": detached}, f"2 pre steps, {OTHER_MATHS}"),
        ("layers.1", {"forward": lambda f, *a, **k: f(*a, **k) * 1.01}, f"steps, {OTHER_MATHS}"),
        ("layers.1", {"forward": with_a_keyword}, "since a block calls its sublayers in another"),
        ("hc_head", {"forward": lambda f, *a: f(*a) * 1.01}, f"1 heads, {OTHER_MATHS}"),
        ("layers.1.input_layernorm", {"forward": lambda f, *a: f(*a) * 1.01}, "left 1 norms"),
    ],
)
def test_a_fork_with_other_maths_keeps_them(path, methods, left, lines):
    stock, patched = stock_model("V4"), stock_model("V4")
    for model in stock, patched:
        fork(decoder(model).get_submodule(path), **methods)
    assert_same(step(patch(patched)), step(stock))
    assert left in lines()[0]


def test_a_fork_with_our_maths_is_fused(lines):
    model = stock_model("V4")
    for path in "layers.1", "layers.1.ffn_hc", "layers.1.input_layernorm", "hc_head":
        fork(decoder(model).get_submodule(path), forward=lambda f, *a, **k: f(*a, **k))
    step(patch(model))
    assert lines()[0].endswith(ALL["V4"])


def test_a_block_with_other_parameters_is_left(calls, lines):
    model = stock_model("V4.1")
    block = decoder(model).layers["0"]
    theirs = type(block).forward
    block.__class__ = type("Fork", (type(block),), {"forward": lambda *a, **k: theirs(*a, **k)})
    step(patch(model))
    assert "since Fork takes other arguments than we know" in lines()[0]


def test_v41s_last_collapse_is_judged_too(monkeypatch, lines):
    class Doubled(DeepseekV41HyperConnection):
        collapse = staticmethod(lambda *args: DeepseekV41HyperConnection.collapse(*args) + 1)

    stock, patched = stock_model("V4.1"), stock_model("V4.1")
    scope = type(decoder(stock)).forward.__globals__
    monkeypatch.setitem(scope, "DeepseekV41HyperConnection", Doubled)
    assert_same(step(patch(patched)), step(stock))
    assert lines()[0].endswith(f"left 1 heads, {OTHER_MATHS}")


def test_a_model_whose_every_block_differs_is_refused_untouched(monkeypatch):
    monkeypatch.setattr(v4_layers, "_rms_norm_last_dim", lambda x, eps: x / (x.std() + eps))
    model = stock_model("V4")
    before = classes(model)
    with pytest.raises(ValueError, match=f"no block of this model can be fused, {OTHER_MATHS}"):
        patch(model)
    assert classes(model) == before


def test_frozen_hyper_connections_get_no_gradient():
    twins = make_twins("V4")
    for model in twins:
        for key, weight in model.named_parameters():
            weight.requires_grad_("wq_b" in key or key.endswith("ffn_hc.scale"))
    assert_same(*map(step, reversed(twins)))


def test_a_model_without_mhc_is_refused():
    with pytest.raises(ValueError, match=r"must be NeMo AutoModel's .*, got a Linear$"):
        patch(torch.nn.Linear(2, 2))
    with pytest.raises(TypeError, match=r"must be a torch\.nn\.Module, got str"):
        patch("deepseek")


@every_model
@pytest.mark.parametrize("other", [megatron, transformers])
def test_another_trainers_patch_names_this_one(name, other):
    model = stock_model(name)
    before = classes(model)
    with pytest.raises(ValueError, match=r"Use slotmap\.integrations\.nemo\.patch$"):
        other.patch(model)
    assert classes(model) == before
