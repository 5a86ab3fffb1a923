"""Whole models, patched and stock: the loss and every gradient."""

import copy

import pytest
import torch
from nemo_automodel.components.distributed.activation_checkpointing import (
    apply_submodule_checkpointing,
)
from nemo_automodel.components.moe.parallelizer import apply_ac

from benchmarks.models import nemo
from slotmap.integrations import _steps
from slotmap.integrations.nemo import patch
from tests.integrations.nemo.twins import (
    APART,
    BLOCK,
    ENDS,
    JOINED,
    assert_no_worse,
    assert_same,
    batch,
    build,
    decoder,
    every_model,
    for_sublayer_checkpoints,
    make_twins,
    step,
    stock_model,
)

ENGRAM = {
    "engram_layer_ids": [1],
    "engram_num_embeddings": [256],
    "engram_vocab_size": 16,
    "engram_n_heads": 2,
    "engram_head_dim": 32,
    "engram_compressed_vocab_size": nemo.VOCABULARY,
}


@every_model
def test_in_fp32(name, device, calls):
    stock, patched = make_twins(name, device)
    calls.clear()
    expected = step(stock)
    assert calls == []
    assert_same(step(patched), expected)
    assert calls.take() == JOINED + ENDS[name]


@every_model
def test_a_transposed_comb_would_fail(name, monkeypatch):
    stock, patched = make_twins(name)
    make = _steps.make_config
    monkeypatch.setattr(_steps, "make_config", lambda **f: make(**f, transpose_comb=True))
    with pytest.raises(AssertionError, match=r"loss|logits"):
        assert_same(step(patched), step(stock))


@every_model
def test_in_bf16_the_error_is_no_worse_than_nemos(name, device, calls):
    stock, patched = make_twins(name, device, "bfloat16")
    exact = stock_model(name, device)
    exact.load_state_dict(stock.state_dict())
    calls.clear()
    assert_no_worse(*(step(model, seeds=[1, 2, 3]) for model in (patched, stock, exact)))
    assert calls.take() == " ".join([JOINED + ENDS[name]] * 3)


@every_model
def test_under_autocast(name, device):
    stock, patched = make_twins(name, device)
    seeds = [1, 2, 3, 4]
    truth = step(stock, seeds)
    for model in stock, patched:
        model.forward = torch.autocast(device.type, torch.bfloat16)(model.forward)
    slack = 1.1 if name == "V4.1" else 1  # it rounds where we do, so chance picks the better
    assert_no_worse(step(patched, seeds), step(stock, seeds), truth, slack)


@every_model
def test_with_padding(name):
    stock, patched = make_twins(name)
    mask = torch.arange(16) < torch.tensor([[16], [11]])
    assert_same(*(step(model, attention_mask=mask.long()) for model in (patched, stock)))


@every_model
def test_with_other_constants(name):
    settings = {"hc_mult": 3, "hc_sinkhorn_iters": 20, "hc_eps": 0.01, "rms_norm_eps": 0.1}
    stock = build(name, **settings)
    assert_same(step(patch(copy.deepcopy(stock))), step(stock))


@every_model
def test_inference(name, device, calls):
    stock, patched = (model.eval() for model in make_twins(name, device))
    calls.clear()
    with torch.inference_mode():
        got, expected = (model(batch(device)).logits for model in (patched, stock))
    torch.testing.assert_close(got, expected, rtol=1e-3, atol=1e-3)
    assert calls.take().startswith(JOINED)


def test_an_engram_parts_two_blocks(calls, lines):
    stock = build("V4.1", **ENGRAM)
    patched, mask = patch(copy.deepcopy(stock)), torch.arange(16) < torch.tensor([[16], [11]])
    calls.clear()
    assert_same(*(step(model, attention_mask=mask) for model in (patched, stock)))
    assert calls.take() == f"{BLOCK} pre+ post_pre+ post_pre+ post_pre+ post collapse"
    assert "left 1 post-pre pairs, since an Engram changes the streams" in lines()[0]


def test_recorded_streams_get_their_whole_gradient():
    found = []
    for model in make_twins("V4.1"):
        output = model(batch(), output_hidden_states=True)
        streams = output.hidden_states[:3]
        found.append(dict(enumerate(torch.autograd.grad(output.logits.sin().sum(), streams))))
    assert_same(*reversed(found))


def checkpoint_sublayers(model):
    apply_submodule_checkpointing(list(decoder(model).layers.values()), has_kv_sharing=False)


CHECKPOINTS = {
    "blocks": (apply_ac, APART),
    "selective": (lambda model: apply_ac(model, selective=True), APART),
    "sublayers": (checkpoint_sublayers, JOINED),
}


@every_model
@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_activation_checkpointing_before_or_after(name, kind, device, calls, lines):
    checkpoint, first_calls = CHECKPOINTS[kind]
    settings = for_sublayer_checkpoints(name) if kind == "sublayers" else {}
    stock, before, after = (stock_model(name, device, **settings) for _ in range(3))
    for model in stock, before, patch(after):
        checkpoint(model)
    expected = step(stock)
    for model in patch(before), after:
        calls.clear()
        assert_same(step(model), expected)
        assert calls.take().startswith(first_calls + ENDS[name])
    assert len(lines()) == 2


def test_blocks_that_are_compiled_one_by_one():
    stock, patched = make_twins("V4")
    graphs = []
    for block in decoder(patched).layers.values():
        for sublayer in block.self_attn, block.mlp:  # slow to trace, and not ours
            sublayer.forward = torch.compiler.disable(sublayer.forward)
        block.compile(backend=lambda graph, _: graphs.append(graph.code) or graph)
    torch.compiler.reset()
    with torch.compiler.set_stance("default"):
        got = step(patched)
    assert_same(got, step(stock))
    assert "mhc_post_pre" in "".join(graphs)


def test_the_benchmarks_forms(device):
    losses = {}
    for form in "plain", "stock", "patched":
        torch.manual_seed(0)
        size = {"hidden": 128, "layers": 3, "vocabulary": nemo.VOCABULARY, "sequence": 16}
        model = nemo.whole_model(form, **size, device=device)
        assert any("hc" in key for key in model.state_dict()) == (form != "plain")
        losses[form] = nemo.loss(model, batch(device), batch(device, 2))
        losses[form].backward()
    assert losses["plain"].isfinite()
    torch.testing.assert_close(losses["patched"], losses["stock"], rtol=0.02, atol=0)
