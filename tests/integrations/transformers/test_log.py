"""One log line says what the patch has fused, and what it has left and why."""

import copy
import pickle

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from slotmap.integrations.transformers import patch
from tests.integrations.transformers.twins import (
    decoder,
    enable_checkpointing,
    every_model,
    make_twins,
    prompts,
    simplify,
    train_step,
)


def hook(*paths):
    def edit(model):
        for path in paths:
            decoder(model).get_submodule(path).register_forward_hook(lambda *_: None)

    return edit


def widen_a_norm(model):
    layer = decoder(model).layers[1]
    layer.post_attention_layernorm.double()
    layer.mlp.register_forward_pre_hook(lambda _, args: args[0].float())


def widen_the_head(model):
    decoder(model).hc_head.double()


def record_hidden_states(model):
    model.config.output_hidden_states = True


ALL = "6 of 6 pre steps, 6 of 6 post steps, 1 of 1 heads, 5 of 5 post-pre pairs"
CHANGED = "hooked, wrapped or replaced"


@every_model
def test_a_model_that_is_wholly_fused_says_so_once(name, lines):
    _, patched = make_twins(name)
    assert lines() == []
    for _ in range(2):
        train_step(patched, prompts())
    fused = ALL
    if name == "GLM-5.3":
        fused = ALL.replace("1 of", "0 of") + "; left 1 heads, since a plain mean ends the streams"
    assert lines() == [f"slotmap in {type(decoder(patched)).__name__}: fused {fused}"]


def wrap_the_layers(model):
    layers = decoder(model).layers
    for index, layer in enumerate(layers):
        layers[index] = checkpoint_wrapper(layer)


def replace_a_layer(model):
    decoder(model).layers[2].forward = lambda hidden_states, **kwargs: hidden_states


ON_ITS_OWN = "left 1 norms, since their hyper-connection runs on its own"
CASES = {
    f"{ALL}; left 2 norms, since they are {CHANGED}": hook(
        "layers.0.input_layernorm", "layers.2.input_layernorm"
    ),
    f"{ALL}; left 1 norms, since their weights are not bf16, fp16 or fp32": widen_a_norm,
    f"4 of 5 post-pre pairs; left 1 post-pre pairs, since a hyper-connection is {CHANGED}; "
    + ON_ITS_OWN: hook("layers.1.attn_hc"),
    f"left 1 pre steps, since an input_norm is {CHANGED}; {ON_ITS_OWN}; "
    f"left 1 heads, since an input_norm is {CHANGED}": hook(
        "layers.1.attn_hc.input_norm", "hc_head.input_norm"
    ),
    "left 1 heads, since their weights are not bf16, fp16 or fp32": widen_the_head,
    f"3 of 5 post-pre pairs; left 2 post-pre pairs, since a layer is {CHANGED}": hook("layers.1"),
    f"post-pre pairs; left 2 post-pre pairs, since a layer is {CHANGED}": wrap_the_layers,
    "left 2 post-pre pairs, since a layer is checkpointed": (
        lambda model: enable_checkpointing(model, use_reentrant=False)
    ),
    "left 2 post-pre pairs, since hidden states are recorded": record_hidden_states,
    "cannot count 2 pre steps, 2 post steps, which are compiled on their own or replaced": (
        replace_a_layer
    ),
}


@pytest.mark.parametrize("ending", CASES, ids=range(len(CASES)))
def test_one_line_for_all_steps_has_the_cause_and_the_count(ending, lines):
    _, patched = make_twins("DeepSeek-V4", edit=CASES[ending])
    for _ in range(2):
        train_step(patched, prompts())
    (line,) = lines()
    assert line.startswith("slotmap in DeepseekV4Model: fused ") and line.endswith(ending)


def test_a_checkpoint_that_runs_again_adds_no_line(lines):
    _, patched = make_twins("DeepSeek-V4", edit=hook("layers.1.ffn_hc"))
    enable_checkpointing(patched, use_reentrant=False)
    train_step(patched, prompts())
    assert len(lines()) == 1


@pytest.mark.parametrize(
    ("cause", "settings", "run"),
    [
        ("is torch.float64", {}, lambda layer, x: layer.double()(x.double())),
        ("is on meta", {}, lambda layer, x: layer.to("meta")(x.to("meta"))),
        ("has over 8 streams", {"hc_mult": 9}, lambda layer, x: layer(x)),
        ("torch.func", {}, lambda layer, x: torch.vmap(layer)(x[None])),
    ],
)
def test_a_residual_that_the_kernels_do_not_take(cause, settings, run, lines):
    _, patched = make_twins("DeepSeek-V4", edit=simplify, **settings)
    run(decoder(patched).layers[0], torch.randn(1, 5, patched.config.hc_mult, 64))
    (line,) = lines()
    assert line.startswith("slotmap in a module that runs on its own: left ") and cause in line


@pytest.mark.parametrize("path", ["", "layers.1", "layers.1.ffn_hc", "hc_head"])
def test_a_forward_that_is_replaced_on_the_class(path, lines, monkeypatch):
    stock, patched = make_twins("DeepSeek-V4")
    cls = type(decoder(stock).get_submodule(path))
    monkeypatch.setattr(cls, "forward", lambda *args, _old=cls.forward, **kw: _old(*args, **kw))
    patched(prompts())
    (line,) = lines()
    assert f"{cls.__name__}.forward is replaced" in line


def test_a_change_gets_a_line_and_so_does_a_new_model(lines):
    _, patched = make_twins("DeepSeek-V4")
    patched(prompts())
    with decoder(patched).layers[0].input_layernorm.register_forward_hook(lambda *_: None):
        patched(prompts())
    patch(patched)(prompts())
    patch(patched)(prompts())
    pickle.loads(pickle.dumps(patched))(prompts())
    assert [line.endswith(ALL) for line in lines()] == [True, False, True, True]


def test_a_pass_that_raises_leaves_nothing_behind(lines):
    _, patched = make_twins("DeepSeek-V4")
    with (
        decoder(patched).layers[1].mlp.register_forward_hook(lambda *_: 1 / 0),
        pytest.raises(ZeroDivisionError),
    ):
        patched(prompts())
    patched(prompts())
    assert [line.endswith(ALL) for line in lines()] == [True]


def test_a_compiled_model_logs_the_same_line_without_a_graph_break(lines):
    torch.compiler.reset()
    _, patched = make_twins("HY-V4", edit=simplify)
    hook("layers.0.ffn_hc", "layers.1.ffn_hc")(patched)
    train_step(copy.deepcopy(patched), prompts())
    decoder(patched).compile(backend="eager", fullgraph=True)
    for _ in range(2):
        train_step(patched, prompts())
    eager, compiled = lines()
    assert compiled == eager and "left 2 post-pre pairs" in eager


def test_layers_that_are_compiled_on_their_own_are_not_counted_but_tell_why(lines):
    torch.compiler.reset()
    _, patched = make_twins("HY-V4", edit=simplify)
    hook("layers.0.input_layernorm")(patched)
    for layer in decoder(patched).layers:
        layer.compile(backend="eager", fullgraph=True)
    for _ in range(2):
        train_step(patched, prompts())
    assert lines() == [
        f"slotmap in compiled code: left norms, since they are {CHANGED}",
        "slotmap in HYV4Model: fused 1 of 1 heads; cannot count 6 pre steps, 6 post steps, "
        "which are compiled on their own or replaced",
    ]
