"""What `patch` changes, leaves, refuses and logs."""

import subprocess
import sys

import pytest
import torch
from megatron.core.models.hybrid import hybrid_block
from megatron.core.transformer.hyper_connection import HyperConnectionModule
from megatron.core.transformer.module import Float16Module
from torch import nn
from torch.distributed.fsdp import fully_shard

from benchmarks.models.megatron import gpt, hybrid, run
from slotmap.integrations.megatron import patch
from tests.integrations.megatron.device import DEVICE
from tests.integrations.megatron.twins import assert_same, build, counting, drafting, step, twins
from tests.support.child_process import ENVIRONMENT

pytestmark = pytest.mark.usefixtures("one_rank")

ALL_FUSED = (
    "slotmap in HybridModel: fused 4 of 4 pre steps, 4 of 4 post steps, 1 of 1 heads, "
    "3 of 3 post-pre pairs"
)


def connections(model):
    return [module for module in model.modules() if isinstance(module, HyperConnectionModule)]


def layout(model):
    return [(type(m), set(vars(m)), len(m._forward_hooks)) for m in model.modules()]


def assert_refused(model, message):
    before = layout(model)
    with pytest.raises(ValueError, match=message):
        patch(model)
    assert layout(model) == before


def test_parameters_names_and_random_numbers_stay():
    model = build(drafting)

    def look():
        return (
            [(name, id(p), p.tolist(), p.grad) for name, p in model.named_parameters()],
            [(name, type(module).__name__) for name, module in model.named_modules()],
            list(model.state_dict()),
            {name: shard.key for name, shard in model.sharded_state_dict().items()},
            torch.get_rng_state().tolist(),
        )

    before = look()
    assert patch(model) is model
    assert look() == before


@pytest.mark.parametrize("saves_patched", [False, True])
def test_a_checkpoint_moves_both_ways(saves_patched, tmp_path):
    source, target = build(drafting), drafting().to(DEVICE)
    patch(source if saves_patched else target)
    torch.save(source.state_dict(), tmp_path / "weights")
    target.load_state_dict(torch.load(tmp_path / "weights"))
    assert_same(step(target), step(source))


def test_patching_twice_changes_nothing(lines):
    model = patch(build(hybrid))
    before = layout(model)
    patch(nn.Sequential(patch(model)))
    assert layout(model) == before
    run(model)
    assert lines() == [ALL_FUSED]


def test_other_instances_stay_stock():
    stock, patched = twins(drafting)
    step(patched)
    with counting() as calls:
        step(stock), step(build(drafting))
    assert not calls


def test_the_line_is_logged_once_and_again_when_it_changes(lines):
    model = patch(build(hybrid, hidden_dropout=0.1))
    assert lines() == []
    for is_training in True, True, False, False:
        run(model.train(is_training))
    assert lines() == [
        "slotmap in HybridModel: fused 4 of 4 pre steps, 0 of 4 post steps, 1 of 1 heads, "
        "0 of 3 post-pre pairs; left 4 post steps, since dropout draws a mask for each stream; "
        "left 3 post-pre pairs, since dropout draws a mask for each stream",
        ALL_FUSED,
    ]


def test_the_line_comes_through_a_wrapper(lines):
    model = build(gpt, bf16=True, params_dtype=torch.bfloat16)
    run(patch(Float16Module(model.config, model)))
    assert lines() == [
        "slotmap in GPTModel: fused 8 of 8 pre steps, 8 of 8 post steps, 1 of 1 heads, "
        "7 of 7 post-pre pairs"
    ]


def test_weights_and_gradients_are_not_needed_yet(lines):
    stock, model = build(hybrid), build(hybrid).to("meta")
    with torch.device("meta"), torch.inference_mode():
        patch(model)
    model.load_state_dict(stock.state_dict(), assign=True)
    assert_same(step(model), step(stock))
    assert lines() == [ALL_FUSED]


def fork(change):
    """A subclass whose mixes have passed through `change(pre, post, comb)`."""

    class Fork(HyperConnectionModule):
        def compute_mappings(self, x):
            return change(*super().compute_mappings(x))

    return lambda module: setattr(module, "__class__", Fork)


FORKS = {
    "transposed": (fork(lambda pre, post, comb: (pre, post, comb.mT.contiguous())), "other maths"),
    "scaled": (fork(lambda pre, post, comb: (pre, post * 1.001, comb)), "other maths"),
    "detached": (fork(lambda pre, post, comb: (pre.detach(), post, comb)), "other maths"),
    "epsilon": (
        lambda module: module._proj_rms_op.keywords.update(eps_inside_sqrt=True),
        "other maths",
    ),
    "renamed": (lambda module: delattr(module, "_fused_add_3_op"), None),
    "gain": (
        lambda m: setattr(m, "gain", nn.Parameter(torch.ones(1, device=DEVICE))),
        "parameters are not",
    ),
    "instance": (lambda m: setattr(m, "aggregate", m.aggregate), "replaced on the instance"),
}


@pytest.mark.parametrize("name", [name for name, (_, reason) in FORKS.items() if reason])
def test_a_forked_connection_is_left_and_named(name, lines):
    edit, reason = FORKS[name]
    stock, model = build(hybrid), build(hybrid)
    edit(connections(stock)[2]), edit(connections(model)[2])
    assert_same(step(patch(model)), step(stock))
    (line,) = lines()
    assert "3 of 4 pre steps, 3 of 4 post steps, 1 of 1 heads, 1 of 3 post-pre pairs" in line
    assert reason in line and "the next pre step is not ours" in line


@pytest.mark.parametrize("name", ["transposed", "renamed"])
def test_a_fork_of_every_connection_is_refused(name):
    edit, reason = FORKS[name]
    model = build(hybrid)
    for module in connections(model):
        edit(module)
    assert_refused(model, reason or "check raised AttributeError")


def test_a_fork_with_the_same_maths_is_fused(lines):
    model = build(hybrid)
    fork(lambda *mixes: mixes)(connections(model)[1])
    run(patch(model))
    assert lines() == [ALL_FUSED]


@pytest.mark.parametrize("is_early", [True, False])
def test_a_forked_head_is_left_and_named(is_early, lines, monkeypatch):
    stock, model, theirs = build(hybrid), build(hybrid), hybrid_block.learned_output_contract
    if not is_early:
        patch(model)
    monkeypatch.setattr(hybrid_block, "learned_output_contract", lambda *a: theirs(*a) + 0.1)
    assert_same(step(patch(model)), step(stock))
    (line,) = lines()
    assert "0 of 1 heads" in line and ("other maths" if is_early else "after the patch") in line


@pytest.mark.parametrize("is_early", [True, False])
@pytest.mark.parametrize("name", ["input_expand", "output_contract"])
def test_a_forked_start_or_mean_is_left(name, is_early, monkeypatch):
    stock, model, theirs = build(gpt), build(gpt), getattr(HyperConnectionModule, name)
    if not is_early:
        patch(model)
    monkeypatch.setattr(HyperConnectionModule, name, lambda *a: theirs(*a) + 0.1)
    assert_same(step(patch(model)), step(stock))


def test_a_wrapped_stack_keeps_its_head(lines):
    model = build(hybrid)
    model.decoder.forward = model.decoder.forward
    run(patch(model))
    assert "left 1 heads, since forward is wrapped or replaced" in lines()[0]


def test_a_model_without_mhc_is_refused():
    assert_refused(build(gpt, enable_mhc_connections=False), "got a GPTModel$")
    assert_refused(nn.Linear(2, 2), "got a Linear$")
    with pytest.raises(TypeError, match="got list"):
        patch([build(hybrid)])


def test_a_transformers_model_is_sent_to_its_own_patch():
    pytest.importorskip("transformers")
    from transformers import DeepseekV4Config
    from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4HyperConnection

    model = nn.Sequential(DeepseekV4HyperConnection(DeepseekV4Config(hidden_size=64)))
    assert_refused(model, r"Use slotmap\.integrations\.transformers\.patch")


@pytest.mark.parametrize("name", ["use_fused_mhc", "overlap_moe_expert_parallel_comm"])
def test_an_unsupported_feature_is_refused(name):
    model = build(hybrid)
    assert hasattr(model.config, name)
    setattr(model.config, name, True)
    assert_refused(model, f"{name} .* Turn it off")


def test_fsdp_is_refused_in_either_order():
    stock, patched = twins(hybrid)
    assert_refused(fully_shard(stock), "FSDP")
    with pytest.raises(ValueError, match="FSDP"):
        run(fully_shard(patched))


def test_importing_the_patch_does_not_import_megatron():
    code = "import sys, slotmap.integrations.megatron; assert 'megatron' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], env=ENVIRONMENT, check=True)
