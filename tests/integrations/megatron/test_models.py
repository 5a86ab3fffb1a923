"""Whole models, patched and stock."""

from functools import partial

import pytest
import torch
from megatron.core.transformer.module import Float16Module

from benchmarks.models.megatron import gpt, hybrid, run
from slotmap import mhc
from slotmap.integrations.megatron import _connection, patch
from tests.integrations.megatron.twins import (
    EXPERTS,
    FULL,
    SELECTIVE,
    assert_same,
    build,
    counting,
    step,
    twins,
)

pytestmark = pytest.mark.usefixtures("one_rank")

drafting = partial(hybrid, "*-*-/*-", mtp_num_layers=1)
# With the numbers of boundaries and learned heads.
MODELS = {
    "gpt": (partial(gpt, num_layers=3), 6, 0),
    "gpt-experts": (partial(gpt, num_layers=2, **EXPERTS), 4, 0),
    "hybrid": (hybrid, 4, 1),
    "hybrid-experts": (partial(hybrid, "*E*E", **EXPERTS), 4, 1),
    "mtp": (drafting, 6, 2),
    "mtp-means": (partial(drafting, mhc_learned_output_contract=False), 6, 0),
}
V4 = {"mhc_norm_eps_inside_sqrt": True, "mhc_keep_mappings_in_fp32": True}


@pytest.mark.parametrize("name", MODELS)
def test_every_boundary_and_head_runs_on_slotmap_and_agrees(name):
    make, boundaries, heads = MODELS[name]
    stock, patched = twins(make)
    with counting() as calls:
        ours = step(patched)
    assert (calls["pre"], calls["post"], calls["head"]) == (boundaries, boundaries, heads)
    assert_same(ours, step(stock))


@pytest.mark.parametrize("name", ["gpt", "mtp"])
@pytest.mark.parametrize("recomputation", [{}, FULL, SELECTIVE], ids=["kept", "full", "selective"])
@pytest.mark.parametrize("dropout", [0.0, 0.25])
def test_a_bias_with_dropout_and_recomputation(name, recomputation, dropout):
    make, boundaries, _ = MODELS[name]
    stock, patched = twins(make, add_bias_linear=True, hidden_dropout=dropout, **recomputation)
    with counting() as calls:
        ours = step(patched)
    assert (calls["pre"] + calls["collapse"] > boundaries) == bool(recomputation)
    assert bool(calls["collapse"]) == (recomputation is SELECTIVE)
    assert bool(calls["post"]) == (not dropout)
    assert_same(ours, step(stock))


@pytest.mark.parametrize(
    "settings",
    [V4, {"mhc_num_residual_streams": 2}, {"mhc_sinkhorn_iterations": 2}],
    ids=["v4", "streams", "iterations"],
)
def test_the_constants_are_the_models(settings):
    stock, patched = twins(drafting, layernorm_epsilon=1e-3, **settings)
    assert_same(step(patched), step(stock))


def test_autocast_keeps_fp32_streams_around_narrow_sublayers():
    stock, patched = twins(drafting)
    exact = run(stock)
    with torch.autocast("cpu", torch.bfloat16), counting() as calls:
        ours, theirs = run(patched), run(stock)
    assert calls["post"] == 6
    assert (ours - exact).norm() <= 1.05 * (theirs - exact).norm()


def test_evaluation_fuses_what_dropout_would_not():
    stock, patched = (model.eval() for model in twins(hybrid, hidden_dropout=0.25))
    with torch.inference_mode(), counting() as calls:
        assert_same({"losses": run(patched)}, {"losses": run(stock)})
    assert calls["post"] == 4


@pytest.mark.parametrize("make", [gpt, hybrid])
def test_a_transposed_comb_would_fail(make, monkeypatch):
    stock, patched = twins(make)
    monkeypatch.setattr(_connection, "config", partial(mhc.Config, transpose_comb=True))
    with pytest.raises(AssertionError, match="losses"):
        assert_same(step(patched), step(stock))


# In the last two, both round the streams at the same places, so the errors differ by chance alone.
@pytest.mark.parametrize(
    ("make", "settings", "ratio"),
    [
        (gpt, {}, 1),
        (drafting, {}, 1),
        (drafting, SELECTIVE, 1),
        (hybrid, {"add_bias_linear": True}, 1),
        (hybrid, {"hidden_dropout": 0.25}, 1.05),
        (hybrid, V4, 1.05),
    ],
)
@pytest.mark.parametrize(("flag", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_half_precision_is_no_worse_than_megatrons(make, settings, ratio, flag, dtype):
    def half():
        model = build(make, params_dtype=dtype, **{flag: True}, **settings)
        return Float16Module(model.config, model)

    stock, patched, exact = half(), patch(half()), build(make, **settings)
    exact.load_state_dict(stock.state_dict())
    truth = list(step(exact).values())[1:]  # the gradients

    def error(model):
        pairs = zip(list(step(model).values())[1:], truth, strict=True)
        return torch.stack([(got - wanted).norm() for got, wanted in pairs]).norm()

    assert error(patched) <= ratio * error(stock)
