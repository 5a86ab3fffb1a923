"""A patched model under the real DeepSpeed ZeRO-3, on two CPU processes."""

import importlib.util
import logging
import os
from unittest import mock

import pytest
import torch

from slotmap.integrations.transformers import patch
from tests.integrations.transformers.twins import (
    CPU,
    assert_near,
    decoder,
    enable_checkpointing,
    make_twins,
    prompts,
)
from tests.support.calls import record_calls
from tests.support.gloo import WORLD_SIZE, run_on_two_processes

CONFIG = {
    "train_micro_batch_size_per_gpu": 2,
    "gradient_clipping": 0,
    "zero_allow_untested_optimizer": True,
    "zero_optimization": {
        "stage": 3,
        "stage3_param_persistence_threshold": 0,  # so that every weight is freed after its module
        "stage3_max_reuse_distance": 0,
        "reduce_bucket_size": 10**5,
    },
}
LAYERS = "pre post " * 6
STEPS = 2  # in the second, ZeRO-3 prefetches in the order that it saw in the first


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.01)


def check_training(rank, name, when, is_checkpointed):
    """Two steps on half of the batch each move the weights as they do in one unpatched process."""
    import deepspeed
    from deepspeed.utils import safe_get_full_fp32_param

    stock, model = (make_twins(name, CPU)[0] for _ in range(2))
    start = {key: weight.detach().clone() for key, weight in stock.named_parameters()}
    if is_checkpointed:
        enable_checkpointing(model, use_reentrant=True)
    if when == "before":
        patch(model)
    engine, *_ = deepspeed.initialize(model=model, optimizer=sgd(model), config=CONFIG)
    if when == "after":
        patch(model)
    assert decoder(model).layers[0].attn_hc.fn.numel() == 0

    optimizer, logger = sgd(stock), logging.getLogger("slotmap.integrations.transformers")
    with mock.patch.object(logger, "handle") as log:
        for ids in [prompts() for _ in range(STEPS)]:
            optimizer.zero_grad()
            stock(ids, labels=ids, use_cache=False).loss.backward()
            optimizer.step()
            ids = ids.chunk(WORLD_SIZE)[rank]
            with record_calls() as calls:
                engine.backward(engine(ids, labels=ids, use_cache=False).loss)
            engine.step()
            assert calls.take() == f"{LAYERS}head {LAYERS * is_checkpointed}".strip()
    (((record,), _),) = log.call_args_list
    line = record.getMessage()
    assert "fused 6 of 6 pre steps, 6 of 6 post steps, 1 of 1 heads, 0 of 5 post-pre pairs" in line
    assert "left 6 norms" in line and "input_norm" not in line

    got = {key: safe_get_full_fp32_param(p) - start[key] for key, p in model.named_parameters()}
    expected = {key: p.detach() - start[key] for key, p in stock.named_parameters()}
    assert expected["model.layers.1.attn_hc.fn"].any()
    assert_near(got, expected, 1e-2)
    return engine


def check_a_user_s_hook(engine):
    seen, ids = [], prompts()[:2]
    input_norm = decoder(engine.module).layers[0].attn_hc.input_norm
    input_norm.register_forward_hook(lambda _, args, output: seen.append(output.shape))
    with record_calls() as calls, torch.no_grad():
        engine(ids, use_cache=False)
    assert seen == [(2, 21, 4 * 64)]
    assert calls.take() == f"{LAYERS}head".removeprefix("pre ")


def check_all(mesh):
    rank = mesh.get_rank()
    os.environ |= {"DS_ACCELERATOR": "cpu", "LOCAL_RANK": str(rank)}
    # Or DeepSpeed compiles an all-reduce over shared memory, which takes a minute.
    with mock.patch("deepspeed.comm.torch.build_shm_op", return_value=None):
        check_training(rank, "HY-V4", "after", is_checkpointed=True)
        check_a_user_s_hook(check_training(rank, "DeepSeek-V4", "before", is_checkpointed=False))


@pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs DeepSpeed")
def test_under_zero_3_each_connection_is_one_pre_and_training_is_unchanged():
    run_on_two_processes(check_all)
