"""The model of docs/retrofit.md escapes each of the traps that the page names."""

import pytest
import torch

from benchmarks.models.hf import relative_error
from slotmap import mhc
from tests.integrations.transformers.twins import assert_near, enable_checkpointing, train_step
from tests.package.test_docs import ROOT, examples


@pytest.fixture(scope="module")
def page():
    names = {"__name__": __name__}
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        torch.manual_seed(0)
        exec("\n".join(examples(ROOT / "docs/retrofit.md")), names)
    return names


@pytest.fixture
def retrofitted(page, tmp_path):
    page["llama"].save_pretrained(tmp_path)
    return page["HyperLlama"].from_pretrained(tmp_path)


def mixers(model):
    return [m for m in model.modules() if isinstance(m, mhc.HyperConnection | mhc.HyperHead)]


def test_it_starts_fresh_and_near_the_pretrained_model(page, retrofitted):
    assert len(mixers(retrofitted)) == 5
    for module in mixers(retrofitted):
        fresh = type(module)(64)
        assert torch.equal(module.base, fresh.base) and torch.equal(module.scale, fresh.scale)
        assert module.fn.std().item() == pytest.approx(fresh.fn.std().item(), rel=0.2)
    ids = torch.randint(64, (2, 12))
    assert relative_error(retrofitted(ids).logits, page["llama"](ids).logits) < 0.02


def test_what_it_saves_is_not_initialized_again(page, tmp_path):
    page["model"].save_pretrained(tmp_path)
    loaded = page["HyperLlama"].from_pretrained(tmp_path, dtype=torch.bfloat16)
    torch.testing.assert_close(loaded.state_dict(), page["model"].state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("use_reentrant", [True, False])
def test_checkpointing_loses_no_gradient(retrofitted, use_reentrant):
    ids = torch.randint(64, (2, 12))
    expected = train_step(retrofitted.train(), ids)
    enable_checkpointing(retrofitted, use_reentrant)
    assert all(layer.gradient_checkpointing for layer in retrofitted.model.layers)
    assert len(expected) == 1 + len(list(retrofitted.parameters()))
    assert_near(train_step(retrofitted, ids), expected)


def test_base_moves_in_a_bf16_model(page):
    assert page["model"].lm_head.weight.dtype == torch.bfloat16
    base = page["model"].model.layers[1].attn_hc.base
    moved = (base - mhc.HyperConnection(64).base)[:4].abs()
    assert moved.min() > 0 and moved.max() < 1e-3  # far less than one step of bf16


def test_of_the_new_weights_only_fn_decays(page):
    groups = page["trainer"].optimizer.param_groups
    decay = {weight: group["weight_decay"] for group in groups for weight in group["params"]}
    rates = [(decay[m.fn], decay[m.base], decay[m.scale]) for m in mixers(page["model"])]
    assert rates == [(0.1, 0, 0)] * 5
