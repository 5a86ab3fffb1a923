"""Inputs sharded over tokens, as sequence parallelism hands them over."""

import pytest
import torch
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from slotmap import mhc
from tests.mhc.calls import FORMS, make_call, need_gradients, tensors_of
from tests.mhc.test_fp8 import assert_is_copy
from tests.support.gloo import run_on_two_processes

WEIGHTS = ("fn", "scale", "base", "norm_weight")


def distribute(arguments, mesh, placement):
    return {
        name: distribute_tensor(
            value.clone(), mesh, [Replicate() if name in WEIGHTS else placement]
        )
        if torch.is_tensor(value)
        else value
        for name, value in arguments.items()
    }


def run(op, arguments):
    inputs = need_gradients(arguments)
    results = tensors_of(getattr(mhc, op)(**arguments))
    return results, torch.autograd.grad(sum(result.cos().sum() for result in results), inputs)


def check_results_and_gradients(mesh):
    for form in FORMS:
        for placement in (Shard(1), Replicate()):
            op, arguments = make_call(form, "cpu", (2, 5))  # the ranks get 3 and 2
            results, grads = run(op, distribute(arguments, mesh, placement))
            assert all(result.placements == (placement,) for result in results)
            got = [[tensor.full_tensor() for tensor in each] for each in (results, grads)]
            torch.testing.assert_close(got, run(op, arguments), rtol=1e-4, atol=1e-4)


def check_out(mesh):
    _, arguments = make_call("post", "cpu")
    sharded = distribute(arguments, mesh, Shard(0))
    assert mhc.post(**sharded, out=sharded["residual"]) is sharded["residual"]
    torch.testing.assert_close(sharded["residual"].full_tensor(), mhc.post(**arguments))


def check_fp8_out(mesh):
    _, arguments = make_call("pre", "cpu")
    pair = torch.zeros(5, 32).to(torch.float8_e4m3fn), torch.zeros(5, 1)
    shards = tuple(distribute_tensor(t, mesh, [Shard(0)], src_data_rank=None) for t in pair)
    result = mhc.pre(**distribute(arguments, mesh, Shard(0)), fp8_out=shards)
    assert_is_copy([shard.to_local() for shard in shards], result.layer_input.to_local())


def check_refusals(mesh):
    _, arguments = make_call("post_pre", "cpu")
    sharded = distribute(arguments, mesh, Shard(0))
    for name, placement, message in [
        ("residual", Shard(2), "residual must be replicated or sharded over tokens"),
        ("fn", Shard(0), "fn must have the placements"),
        ("x", Replicate(), "x must have the placements"),
    ]:
        with pytest.raises(ValueError, match=message):
            mhc.post_pre(**sharded | {name: distribute_tensor(arguments[name], mesh, [placement])})
    with pytest.raises(TypeError, match="base must be a DTensor"):
        mhc.post_pre(**sharded | {"base": arguments["base"]})


def check_all(mesh):
    for check in (check_results_and_gradients, check_out, check_fp8_out, check_refusals):
        check(mesh)


def test_on_two_processes():
    run_on_two_processes(check_all)
