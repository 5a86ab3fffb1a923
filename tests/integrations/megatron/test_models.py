"""Whole models, patched and stock."""

from collections import Counter
from functools import partial

import pytest
import torch
from megatron.core.transformer.module import Float16Module

from benchmarks.models.megatron import gpt, hybrid, run
from slotmap import mhc
from slotmap.integrations.megatron import _connection, patch
from tests.integrations.megatron.device import DEVICE, HAS_GPU
from tests.integrations.megatron.twins import (
    EXPERTS,
    FULL,
    SELECTIVE,
    assert_same,
    build,
    counting,
    drafting,
    step,
    twins,
)

pytestmark = pytest.mark.usefixtures("one_rank")

# With their calls: each stack starts with a `pre` and ends with a `post`.
MODELS = {
    "gpt": (partial(gpt, num_layers=3), Counter(pre=1, post_pre=5, post=1, collapse=1)),
    "gpt-experts": (
        partial(gpt, num_layers=2, **EXPERTS),
        Counter(pre=1, post_pre=3, post=1, collapse=1),
    ),
    "hybrid": (hybrid, Counter(pre=1, post_pre=3, post=1, head=1)),
    "hybrid-experts": (
        partial(hybrid, "*E*E", **EXPERTS),
        Counter(pre=1, post_pre=3, post=1, head=1),
    ),
    "mtp": (drafting, Counter(pre=2, post_pre=4, post=2, head=2)),
    "mtp-means": (
        partial(drafting, mhc_learned_output_contract=False),
        Counter(pre=2, post_pre=4, post=2),
    ),
}
V4 = {"mhc_norm_eps_inside_sqrt": True, "mhc_keep_mappings_in_fp32": True}
SAMPLE = 256 if HAS_GPU else 16  # sequences, over which an error is measured


@pytest.mark.parametrize("name", MODELS)
def test_every_boundary_and_head_runs_on_slotmap_and_agrees(name):
    make, expected = MODELS[name]
    stock, patched = twins(make)
    with counting() as calls:
        ours = step(patched)
    assert calls == expected
    assert_same(ours, step(stock))


@pytest.mark.parametrize("name", ["gpt", "mtp"])
@pytest.mark.parametrize("recomputation", [{}, FULL, SELECTIVE], ids=["kept", "full", "selective"])
@pytest.mark.parametrize("dropout", [0.0, 0.25])
def test_a_bias_with_dropout_and_recomputation(name, recomputation, dropout):
    make, _ = MODELS[name]
    stock, patched = twins(make, add_bias_linear=True, hidden_dropout=dropout, **recomputation)
    with counting() as calls:
        ours = step(patched)
    assert (calls["pre"] + calls["post_pre"] > 6) == bool(recomputation)
    assert bool(calls["post_pre"]) == (not dropout and not recomputation)
    assert_same(ours, step(stock))


@pytest.mark.parametrize(
    "settings",
    [
        V4,
        V4 | {"hidden_dropout": 0.25},
        {"mhc_num_residual_streams": 2},
        {"mhc_sinkhorn_iterations": 2},
    ],
    ids=["v4", "v4-dropout", "streams", "iterations"],
)
def test_the_constants_are_the_models(settings):
    stock, patched = twins(drafting, layernorm_epsilon=1e-3, **settings)
    assert_same(step(patched), step(stock))


def error(model, truth):
    """Of all the gradients together."""
    _, *pairs = zip(step(model, SAMPLE).values(), truth.values(), strict=True)
    return torch.stack([(got - wanted).norm() for got, wanted in pairs]).norm()


def test_autocast_is_no_worse_than_megatrons():
    stock, patched = twins(drafting)
    truth = step(build(drafting), SAMPLE)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        assert error(patched, truth) <= error(stock, truth)


def test_evaluation_fuses_what_dropout_would_not():
    stock, patched = (model.eval() for model in twins(hybrid, hidden_dropout=0.25))
    with torch.inference_mode(), counting() as calls:
        assert_same({"losses": run(patched)}, {"losses": run(stock)})
    assert calls["post_pre"] == 3


@pytest.mark.parametrize("make", [gpt, hybrid])
def test_a_transposed_comb_would_fail(make, monkeypatch):
    stock, patched = twins(make)
    monkeypatch.setattr(_connection, "config", partial(mhc.Config, transpose_comb=True))
    with pytest.raises(AssertionError):
        assert_same(step(patched), step(stock))


@pytest.mark.parametrize(
    ("make", "settings"),
    [
        (gpt, {}),
        (drafting, {}),
        (drafting, SELECTIVE),
        (hybrid, {"add_bias_linear": True}),
        (hybrid, {"hidden_dropout": 0.25}),
        (hybrid, V4),
    ],
)
@pytest.mark.parametrize(("flag", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_half_precision_is_no_worse_than_megatrons(make, settings, flag, dtype, monkeypatch):
    def dropout(x, p, *_, **__):
        """On a GPU, torch's mask depends on the dtype."""
        return x * (torch.rand(x.shape, device=x.device) >= p) / (1 - p) if p else x

    monkeypatch.setattr(torch.nn.functional, "dropout", dropout)

    def half():
        model = build(make, params_dtype=dtype, **{flag: True}, **settings)
        return Float16Module(model.config, model)

    stock, patched, exact = half(), patch(half()), build(make, **settings)
    exact.load_state_dict(stock.state_dict())
    truth = step(exact, SAMPLE)
    assert error(patched, truth) <= error(stock, truth)
