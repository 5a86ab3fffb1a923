"""A patched model inside mhc.recompute_residuals, with and without FSDP2."""

import torch

from slotmap import mhc
from slotmap.integrations.nemo import patch
from tests.integrations.nemo.test_ranks import run_cases, sharder
from tests.integrations.nemo.twins import MODELS, assert_same, every_model, step, stock_model
from tests.support.gloo import run_on_two_processes
from tests.support.residuals import kept_residuals


def assert_recomputes(model):
    with kept_residuals() as usual:
        expected = step(model)
    with kept_residuals() as kept, mhc.recompute_residuals():
        got = step(model)
    if got["loss"].is_cuda:  # where NeMo's sublayers add with atomics
        assert_same(got, expected)
    else:
        torch.testing.assert_close(got, expected, rtol=0, atol=0)
    assert usual[:5] == [0, 1, 2, 3, 4]
    assert [index for index in kept if index < 5] == [3]  # MTP keeps the last, and has its own


def shard_and_recompute(_, name):
    assert_recomputes(patch(sharder(experts=2)(stock_model(name, dtype="bfloat16"))))


@every_model
def test_one_residual_in_four_is_kept_and_no_bit_changes(name, device):
    assert_recomputes(patch(stock_model(name, device)))


def test_so_it_is_under_fsdp2():
    run_on_two_processes(run_cases, [(shard_and_recompute, name) for name in MODELS])
