"""Two ranks over gloo or on one GPU, each with a stock model and a patched one."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func

from benchmarks.models.megatron import TOKENS, gpt, hybrid, model_parallel, run
from slotmap.integrations.megatron import patch
from tests.integrations.megatron.device import (
    DEVICE,
    HAS_GPU,
    on_the_device,
    passing_for_gpu_tensors,
)
from tests.integrations.megatron.twins import (
    EXPERTS,
    FULL,
    SELECTIVE,
    assert_same,
    build,
    counting,
    drafting,
    gradients,
    step,
)
from tests.support.calls import record_calls
from tests.support.gloo import run_on_two_processes

with_experts = partial(hybrid, "*E*-/*-", mtp_num_layers=1, **EXPERTS)
PIPELINE = {"pipeline_dtype": torch.float32, "deallocate_pipeline_outputs": True}


def compare(train, make, **settings):
    """`train` takes a function that builds a model."""

    def make_patched(**more):
        model = patch(build(make, **settings, **more))
        calls.clear()  # of the numerical check
        return model

    with record_calls() as calls:
        ours = train(make_patched)
    assert "post" in calls
    assert ("post_pre" in calls) == ("recompute_granularity" not in settings)
    assert_same(ours, train(partial(build, make, **settings)))


def one_step(make):
    return step(make())


def tensor_parallel():
    sizes = {"tensor_model_parallel_size": 2}
    with model_parallel(**sizes):
        for make in gpt, drafting:
            compare(one_step, make, add_bias_linear=True, **sizes)
        for make in gpt, with_experts:
            compare(one_step, make, sequence_parallel=True, **sizes, **SELECTIVE)


def expert_parallel():
    sizes = {"expert_model_parallel_size": 2}
    with model_parallel(**sizes):
        compare(one_step, with_experts, **sizes)


def context_parallel():
    """Without TransformerEngine, each rank attends to its own tokens alone."""
    sizes = {"context_parallel_size": 2}
    with model_parallel(**sizes):
        for make in gpt, hybrid:
            compare(one_step, make, **sizes)


def through_the_schedule(make):
    """Four micro-batches, with several in flight at once."""
    count = parallel_state.get_virtual_pipeline_model_parallel_world_size()
    places = [2 * chunk + dist.get_rank() for chunk in range(count or 1)]
    chunks = [
        make(
            stage={"pre_process": place == 0, "post_process": place == 2 * len(places) - 1}
            | ({"vp_stage": place // 2} if count else {})
        )
        for place in places
    ]

    def forward(seeds, model):
        return run(model, next(seeds)), lambda losses: (losses.mean(), losses.detach())

    losses = get_forward_backward_func()(
        forward_step_func=forward,
        data_iterator=[iter(range(4)) for _ in chunks],
        model=chunks,
        num_microbatches=4,
        seq_length=TOKENS,
        micro_batch_size=2,
    )
    return dict(enumerate(losses)) | gradients(torch.nn.ModuleList(chunks))


def pipeline_parallel():
    sizes = {"pipeline_model_parallel_size": 2}
    with model_parallel(**sizes):
        for recomputation in {}, FULL, SELECTIVE:
            for make in gpt, partial(hybrid, "*-|*-"):
                compare(through_the_schedule, make, **sizes, **PIPELINE, **recomputation)


def interleaved_pipeline():
    sizes = {"pipeline_model_parallel_size": 2, "virtual_pipeline_model_parallel_size": 2}
    overlap = {"overlap_p2p_comm": True, "batch_p2p_comm": False}  # which two stages need
    with model_parallel(**sizes):
        make = partial(hybrid, "*-|*-|*-|*-", num_layers=8)
        compare(through_the_schedule, make, **sizes, **PIPELINE, **overlap)


def with_the_distributed_optimizer(make, wrapped=lambda model: model):
    """Three steps. Each parameter has a bucket of its own, so each must be waited for."""
    model = make()
    sharding = {"use_distributed_optimizer": True, "overlap_param_gather": True}
    overlap = DistributedDataParallelConfig(overlap_grad_reduce=True, bucket_size=1, **sharding)
    model = wrapped(DistributedDataParallel(model.config, overlap, model))
    # A large epsilon, or Adam would blow up the rounding error of a gradient that is zero.
    settings = OptimizerConfig(lr=0.1, adam_eps=1e-2, clip_grad=0.0, **sharding)
    with passing_for_gpu_tensors():
        optimizer = get_megatron_optimizer(settings, [model])
    results = {}
    for index in range(3):
        model.zero_grad_buffer()
        optimizer.zero_grad()
        losses = run(model, seed=2 * index + dist.get_rank())
        losses.mean().backward()
        model.finish_grad_sync()
        optimizer.step()
        results[f"losses {index}"] = losses.detach()
    model.disable_forward_pre_hook()  # which gathers the parameters
    return results | dict(model.named_parameters())


def distributed_optimizer():
    with model_parallel():
        for make in gpt, drafting:
            compare(with_the_distributed_optimizer, make)
        train = partial(with_the_distributed_optimizer, partial(build, hybrid))
        with counting() as calls:
            assert_same(train(patch), train())
        assert calls["post_pre"] == 3 * 3


CASES = (
    tensor_parallel,
    expert_parallel,
    context_parallel,
    pipeline_parallel,
    interleaved_pipeline,
    distributed_optimizer,
)


def on_each_rank(mesh, cases):
    with on_the_device():
        for case in cases:
            case()


# NCCL is slow to connect each group, so on a GPU the cases may run side by side.
@pytest.mark.parametrize(
    "cases",
    [[case] for case in CASES] if HAS_GPU else [CASES],
    ids=lambda cases: "-".join(case.__name__ for case in cases),
)
def test_parallelism(cases):
    run_on_two_processes(on_each_rank, cases, device=DEVICE.type)
