"""Wherever the patch steps back, one log line says how often and why."""

import pytest
import torch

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


@pytest.fixture
def lines(caplog):
    return lambda: [r.getMessage() for r in caplog.records if r.name.startswith("slotmap")]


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


@every_model
def test_a_model_that_is_wholly_fused_logs_nothing(name, lines):
    train_step(make_twins(name)[1], prompts())
    assert lines() == []


CHANGED = "hooked, wrapped or replaced"
CASES = {
    f"norms run on their own, since they are {CHANGED} (2 of them)": hook(
        "layers.0.input_layernorm", "layers.2.input_layernorm"
    ),
    "on their own, since their weights are not bf16, fp16 or fp32 (1 of them)": widen_a_norm,
    f"hyper-connections run on their own, since they are {CHANGED} (1 of them)": hook(
        "layers.1.attn_hc"
    ),
    f"without the kernels, since their input_norm is {CHANGED} (2 of them)": hook(
        "layers.1.attn_hc.input_norm", "hc_head.input_norm"
    ),
    "without the kernels, since their weights are not bf16, fp16 or fp32 (1 of them)": (
        widen_the_head
    ),
    "since one of the two is hooked, wrapped, replaced or called on its own (2 of them)": (
        hook("layers.1")
    ),
    "the next, since one of the two is checkpointed (2 of them)": (
        lambda model: enable_checkpointing(model, use_reentrant=False)
    ),
    "the next, since hidden states are recorded (2 of them)": record_hidden_states,
}


@pytest.mark.parametrize("ending", CASES)
def test_one_line_for_all_steps_has_the_cause_and_the_count(ending, lines):
    _, patched = make_twins("DeepSeek-V4", edit=CASES[ending])
    for _ in range(2):
        train_step(patched, prompts())
    (line,) = lines()
    assert line.startswith("slotmap steps back in DeepseekV4Model: ") and line.endswith(ending)
    assert ";" not in line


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
    assert cause in line and line.endswith("(3 of them)")  # the layer and its two connections


@pytest.mark.parametrize("path", ["", "layers.1", "layers.1.ffn_hc", "hc_head"])
def test_a_forward_that_is_replaced_on_the_class(path, lines, monkeypatch):
    stock, patched = make_twins("DeepSeek-V4")
    cls = type(decoder(stock).get_submodule(path))
    monkeypatch.setattr(cls, "forward", lambda *args, _old=cls.forward, **kw: _old(*args, **kw))
    patched(prompts())
    (line,) = lines()
    assert f"{cls.__name__}.forward is replaced" in line


def test_patch_counts_the_modules_that_it_has_to_leave(lines):
    stock, _ = make_twins("DeepSeek-V4")
    for layer in decoder(stock).layers:
        layer.forward = lambda *args, **kwargs: None
    patch(stock)
    (line,) = lines()
    assert line.endswith("modules are not patched, since their forward is replaced (3 of them)")


def test_a_new_cause_gets_a_line_and_so_does_a_new_model(lines):
    for _ in range(2):
        _, patched = make_twins("DeepSeek-V4")
        for path in ("layers.0.ffn_hc", "layers.1.ffn_hc", "layers.0.input_layernorm"):
            hook(path)(patched)
            patched(prompts())
    assert [line.count("of them") for line in lines()] == [1, 2, 1, 2]


def test_compiled_code_logs_the_cause_without_a_graph_break(lines):
    torch.compiler.reset()
    _, patched = make_twins("HY-V4", edit=simplify)
    hook("layers.0.ffn_hc", "layers.1.ffn_hc")(patched)
    decoder(patched).compile(backend="eager", fullgraph=True)
    train_step(patched, prompts())
    (line,) = lines()
    assert line.endswith(
        f"compiled code: hyper-connections run on their own, since they are {CHANGED}"
    )
