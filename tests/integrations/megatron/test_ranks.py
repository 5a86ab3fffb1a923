"""Two ranks over gloo, each with a stock model and a patched one."""

from functools import partial

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func

from benchmarks.models.megatron import TOKENS, gpt, hybrid, run
from slotmap.integrations.megatron import patch
from tests.integrations.megatron import cpu
from tests.integrations.megatron.twins import (
    EXPERTS,
    FULL,
    SELECTIVE,
    assert_same,
    build,
    counting,
    gradients,
    step,
)
from tests.support.gloo import run_on_two_processes

drafting = partial(hybrid, "*E*-/*-", mtp_num_layers=1, **EXPERTS)


def compare(train, make, **settings):
    """`train` takes a function that builds a model."""

    def make_patched(**more):
        model = patch(build(make, **settings, **more))
        calls.clear()  # of the numerical check
        return model

    with counting() as calls:
        ours = train(make_patched)
    assert calls["post"]
    assert_same(ours, train(partial(build, make, **settings)))


def one_step(make):
    return step(make())


def tensor_parallel():
    sizes = {"tensor_model_parallel_size": 2}
    with cpu.model_parallel(**sizes):
        for make in gpt, partial(hybrid, "*-*-/*-", mtp_num_layers=1):
            compare(one_step, make, add_bias_linear=True, **sizes)
        for make in gpt, drafting:
            compare(one_step, make, sequence_parallel=True, **sizes, **SELECTIVE)


def expert_parallel():
    sizes = {"expert_model_parallel_size": 2}
    with cpu.model_parallel(**sizes):
        compare(one_step, drafting, **sizes)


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
    settings = {"pipeline_dtype": torch.float32, "deallocate_pipeline_outputs": True}
    with cpu.model_parallel(**sizes):
        for recomputation in {}, FULL, SELECTIVE:
            for make in gpt, partial(hybrid, "*-|*-"):
                compare(through_the_schedule, make, **sizes, **settings, **recomputation)
    sizes["virtual_pipeline_model_parallel_size"] = 2
    with cpu.model_parallel(**sizes):
        compare(through_the_schedule, partial(hybrid, "*|-|*|-"), **sizes, **settings)


def with_the_distributed_optimizer(make, wrapped=lambda model: model):
    """Three steps. Each parameter has a bucket of its own, so each must be waited for."""
    model = make()
    sharding = {"use_distributed_optimizer": True, "overlap_param_gather": True}
    overlap = DistributedDataParallelConfig(overlap_grad_reduce=True, bucket_size=1, **sharding)
    model = wrapped(DistributedDataParallel(model.config, overlap, model))
    # A large epsilon, or Adam would blow up the rounding error of a gradient that is zero.
    settings = OptimizerConfig(lr=0.1, adam_eps=1e-2, clip_grad=0.0, **sharding)
    with cpu.passing_for_gpu_tensors():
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
    with cpu.model_parallel():
        for make in gpt, partial(hybrid, "*-*-/*-", mtp_num_layers=1):
            compare(with_the_distributed_optimizer, make)
        train = partial(with_the_distributed_optimizer, partial(build, hybrid))
        with counting() as calls:
            assert_same(train(patch), train())
        assert calls["pre"] == (1 + 3) * 4  # the numerical check, and the steps


def on_each_rank(mesh):
    with cpu.without_a_gpu():
        tensor_parallel()
        expert_parallel()
        pipeline_parallel()
        distributed_optimizer()


def test_every_kind_of_parallelism():
    run_on_two_processes(on_each_rank)
