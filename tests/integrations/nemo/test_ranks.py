"""Two ranks under NeMo's own sharding and pipelining: over gloo, or over NCCL on one GPU."""

import re
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from nemo_automodel.components.distributed.config import FSDP2Config
from nemo_automodel.components.distributed.mesh import MeshContext, ParallelismSizes
from nemo_automodel.components.distributed.model_parallelizer import parallelize_model
from nemo_automodel.components.distributed.pipelining.functional import split_model_into_stages
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.pipelining import ScheduleGPipe

from slotmap.integrations import _steps
from slotmap.integrations.nemo import patch
from tests.integrations.nemo.twins import (
    APART,
    BLOCK,
    ENDS,
    assert_no_worse,
    assert_same,
    batch,
    comparable,
    decoder,
    every_model,
    for_sublayer_checkpoints,
    gradients,
    loss_of,
    step,
    stock_model,
)
from tests.support.calls import record_calls
from tests.support.gloo import run_on_two_processes

FP32 = MixedPrecisionPolicy(torch.float32, torch.float32, cast_forward_inputs=False)


def sharder(experts=1, checkpointing=False, **settings):
    """`experts` is the size of expert parallelism. Above 1, NeMo shards in another way."""
    context = MeshContext.build(
        FSDP2Config(reshard_after_forward=True, **settings),
        ParallelismSizes(ep_size=experts),
        activation_checkpointing=checkpointing,
    )
    return lambda model: parallelize_model(model, context)


def units(model):
    return [key for key, module in model.named_modules() if isinstance(module, FSDPModule)]


def with_small_units(model, mesh):
    """Units for the modules whose weights we borrow, which NeMo makes only in mixed precision."""
    for key, module in reversed(list(model.named_modules())):
        if re.search(r"(_hc|_hc\._fp32_params|layernorm|attn_norm|ffn_norm)$", key):
            fully_shard(module, mesh=mesh, reshard_after_forward=True)
    return model


def two_steps(model):
    """The second has two batches, and weights that the first has changed."""
    seed, optimizer = 10 * dist.get_rank(), torch.optim.SGD(model.parameters(), 0.05, foreach=False)
    step(model, seeds=[seed])
    optimizer.step()
    return step(model, seeds=[seed + 1, seed + 2])


def shard_in_fp32(mesh, name, experts, checkpointing, has_small_units):
    settings = for_sublayer_checkpoints(name) if checkpointing and experts == 1 else {}
    nemos = sharder(experts, checkpointing, mp_policy=FP32)

    def shard(model):
        return nemos(with_small_units(model, mesh) if has_small_units else model)

    device = torch.device(mesh.device_type)
    stock, before, after = (stock_model(name, device, **settings) for _ in range(3))
    expected = two_steps(shard(stock))
    for model in shard(patch(before)), patch(shard(after)):
        assert units(model) == units(stock) != []
        with record_calls() as calls:
            assert_same(two_steps(model), expected)
        assert calls.take().startswith(APART + ENDS[name])


def shard_in_bf16(mesh, name, checkpointing, settings):
    """Here NeMo makes units of the modules with fp32 weights."""
    device, seeds = torch.device(mesh.device_type), [dist.get_rank(), 2 + dist.get_rank()]
    stock, before, after = (stock_model(name, device, "bfloat16") for _ in range(3))
    exact = stock_model(name, device)
    exact.load_state_dict(stock.state_dict())
    truth = step(sharder(2, mp_policy=FP32)(exact), seeds)
    shard = sharder(2, checkpointing, **settings)
    expected = plain_keys(step(shard(stock), seeds))
    assert any("attn_hc" in key for key in units(stock))
    for model in shard(patch(before)), patch(shard(after)):
        assert units(model) == units(stock)
        with record_calls() as calls, streams_seen() as seen:
            assert_no_worse(plain_keys(step(model, seeds)), expected, truth)
        assert calls.take().startswith(APART + ENDS[name])
        assert seen == {(torch.bfloat16, torch.float32, torch.float32)}


def reduce_as_the_pass_goes(mesh):
    """FSDP2 would otherwise hold every hyper-connection's gradient to the end."""
    model = patch(with_small_units(stock_model("V4"), mesh))
    blocks, reduced = decoder(sharder(mp_policy=FP32)(model)).layers, []
    weight = blocks["2"].attn_hc.fn  # the shard
    blocks["0"].mlp.register_full_backward_pre_hook(
        lambda *_: reduced.append(weight.grad is not None)
    )
    step(model)
    assert reduced == [True]


def plain_keys(results):
    return {key.replace("._checkpoint_wrapped_module", ""): value for key, value in results.items()}


@contextmanager
def streams_seen():
    """The dtypes of the residual and the mixes in each post step."""
    seen, inputs = set(), _steps._post_inputs

    def spy(x, entry):
        seen.add((entry.residual.dtype, entry.post_mix.dtype, entry.comb_mix.dtype))
        return inputs(x, entry)

    with mock.patch.object(_steps, "_post_inputs", spy):
        yield seen


def run_pipeline(model, mesh, is_patched_after=False):
    device = torch.device(mesh.device_type)
    (stage,), (part,) = split_model_into_stages(
        model, mesh, "pp", "GPipe", device, patch_inner_model=False, patch_causal_lm_model=False
    )
    if is_patched_after:
        patch(part)
    schedule = ScheduleGPipe(stage, 2, lambda out, ids: loss_of(out[0], out[1:], ids))
    ids, losses = batch(device), []
    if stage.is_first:
        schedule.step(ids)
    else:
        schedule.step(target=ids, losses=losses)
    return {index: loss.detach() for index, loss in enumerate(losses)} | gradients(part)


def cut_into_stages(mesh):
    device = torch.device(mesh.device_type)
    mesh = init_device_mesh(device.type, (2,), mesh_dim_names=("pp",))
    ours = ["pre+ post_pre+ post_pre+ post_pre+ post", BLOCK + ENDS["V4"]][dist.get_rank()]
    expected = run_pipeline(stock_model("V4", device), mesh)
    for is_after in False, True:
        model = stock_model("V4", device)
        with record_calls() as calls:
            got = run_pipeline(model if is_after else patch(model), mesh, is_after)
        assert_same(got, expected)
        assert calls.take().endswith(f"{ours} {ours}")


def run_cases(mesh, cases):
    with comparable():
        for function, *arguments in cases:
            function(mesh, *arguments)


@every_model
def test_fsdp2_in_fp32_before_or_after(name):
    ways = (1, False, True), (1, True, False), (2, False, False), (2, True, True)
    run_on_two_processes(run_cases, [(shard_in_fp32, name, *way) for way in ways])


@every_model
def test_fsdp2_in_bf16_before_or_after(name):
    cases = [(shard_in_bf16, name, checkpointing, {}) for checkpointing in (False, True)]
    if name == "V4":  # NeMo's V4.1 refuses such a policy
        casting = MixedPrecisionPolicy(torch.bfloat16, torch.float32, torch.bfloat16)
        cases += (shard_in_bf16, name, False, {"mp_policy": casting}), (reduce_as_the_pass_goes,)
    run_on_two_processes(run_cases, cases)


def test_two_pipeline_stages_before_or_after():
    run_on_two_processes(run_cases, [(cut_into_stages,)])


# Few, since ranks that take turns on a GPU wait a time slice in every collective.
@pytest.mark.gpu
@pytest.mark.parametrize(
    "case",
    [(shard_in_fp32, "V4", 1, False, True), (shard_in_bf16, "V4", True, {}), (cut_into_stages,)],
    ids=["fp32", "bf16", "pipeline"],
)
def test_over_nccl(case):
    run_on_two_processes(run_cases, [case], device="cuda")
