"""The trainers' benchmark, on each trainer that is installed."""

import importlib
from contextlib import ExitStack

import pytest
import torch

from benchmarks.integrations import trainers
from tests.integrations.megatron.device import DEVICE, on_the_device
from tests.support.calls import record_calls

SIZE = {"hidden": 128, "layers": 1, "vocabulary": 32, "sequence": 64}


@pytest.fixture(params=["megatron", "nemo"])
def trainer(request):
    pytest.importorskip({"megatron": "megatron", "nemo": "nemo_automodel"}[request.param])
    module = importlib.import_module(f"benchmarks.models.{request.param}")
    with torch.compiler.set_stance("force_eager"), ExitStack() as stack:
        if request.param == "megatron":
            stack.enter_context(on_the_device())
            stack.enter_context(module.process_groups(DEVICE))
        yield module


def test_fifty_steps_follow_the_stock_curve(trainer):
    trainers.check_curves(**trainers.train(trainer, SIZE, DEVICE))


def test_only_the_patched_form_calls_slotmap(trainer):
    tokens = trainers.make_tokens(SIZE, 0, DEVICE)
    for form in "plain", "stock", "patched":
        contender = trainers.Contender(trainer, form, SIZE, DEVICE)
        with record_calls() as calls:
            contender.step(tokens)
        assert ("post_pre" in " ".join(calls)) == (form == "patched")


@pytest.mark.parametrize(
    ("stock", "patched", "message"),
    [
        ([4.0, 2.0, 1.5], [4.0, 2.04, 1.53], "stray"),
        ([4.0] + [1.5] * 9, [4.0, 1.6] + [1.5] * 8, "stray"),
        ([4.0, 2.0, 1.5], [4.0, 2.0, float("nan")], "stray"),
        ([4.0, 3.0], [4.0, 3.0], "only to"),
    ],
)
def test_a_curve_that_strays_or_stalls_fails(stock, patched, message):
    with pytest.raises(SystemExit, match=message):
        trainers.check_curves(stock, patched)
