"""A patched model under the real peft, accelerate and FSDP2."""

import accelerate
import peft
import pytest
import torch
import transformers
from accelerate import hooks
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import distribute_module, distribute_tensor

from tests.integrations.transformers.twins import (
    APART,
    CPU,
    JOINED,
    assert_near,
    assert_train_alike,
    before_or_after,
    decoder,
    enable_checkpointing,
    make_twins,
    prompts,
    simplify,
    train_step,
)
from tests.support.calls import record_calls
from tests.support.gloo import OVER_TOKENS, run_on_two_processes

ATTN_HC_CALLED = "pre post_pre+ post pre post_pre+ post pre post_pre+ post"
ADAPTERS = {
    "lora": (lambda: peft.LoraConfig(target_modules=["q_b_proj"]), JOINED),
    "lora on fn": (
        lambda: peft.LoraConfig(target_modules=[], target_parameters=["attn_hc.fn"]),
        ATTN_HC_CALLED,
    ),
    "lora on the head": (
        lambda: peft.LoraConfig(target_modules=[], target_parameters=["hc_head.hc_fn"]),
        JOINED,
    ),
    "a trained copy": (
        lambda: peft.LoraConfig(target_modules=["q_b_proj"], modules_to_save=["attn_hc"]),
        ATTN_HC_CALLED,
    ),
    "norm tuning": (
        lambda: peft.LNTuningConfig(target_modules=["input_layernorm"]),
        "pre post_pre+ post_pre post_pre+ post_pre post_pre+ post",
    ),
}


def adapt(adapter):
    def edit(model):
        model = peft.get_peft_model(model, ADAPTERS[adapter][0]())
        with torch.no_grad():  # a fresh adapter changes nothing
            for weight in model.parameters():
                if weight.requires_grad:
                    weight += torch.randn_like(weight) * weight.shape[-1] ** -0.5
        return model

    return edit


@pytest.mark.parametrize("name", ["DeepSeek-V4", "HY-V4"])
@before_or_after
@pytest.mark.parametrize("adapter", ADAPTERS)
def test_peft_trains_disables_and_merges(adapter, when, name, device, calls):
    twins = make_twins(name, device, adapt(adapter), when)
    assert_train_alike(*twins, device)
    assert calls.take() == f"{ADAPTERS[adapter][1]} head"

    @torch.no_grad()
    def logits(model, ids):
        with model.disable_adapter():
            disabled = model(input_ids=ids).logits
        calls.clear()
        return {"disabled": disabled, "merged": model.merge_and_unload()(ids).logits}

    ids = prompts(device)
    expected, got = (logits(model, ids) for model in twins)
    assert_near(got, expected)
    assert calls.take() == f"{JOINED} head"


@pytest.mark.parametrize("use_reentrant", [True, False])
@pytest.mark.parametrize("adapter", ["lora", "lora on fn", "norm tuning"])
def test_peft_with_checkpointing(adapter, use_reentrant):
    def edit(model):
        enable_checkpointing(model, use_reentrant)
        return adapt(adapter)(model)

    assert_train_alike(*make_twins("DeepSeek-V4", edit=edit))


@before_or_after
@pytest.mark.parametrize("to", ["cpu", "disk"])
@torch.no_grad()
def test_offloaded_weights_are_fetched(to, when, device, calls, tmp_path_factory):
    def edit(model):
        if to == "cpu":
            return accelerate.cpu_offload(model, device)
        return accelerate.disk_offload(model, tmp_path_factory.mktemp("offload"), device)

    stock, patched = make_twins("DeepSeek-V4", device, edit, when)
    assert decoder(patched).layers[0].attn_hc.fn.is_meta
    ids = prompts(device)
    assert_near({"logits": patched(ids).logits}, {"logits": stock(ids).logits})
    assert calls.take() == "pre post " * 6 + "head"


@before_or_after
def test_a_device_map_costs_no_fusion_and_its_hooks_come_off(when, device, calls):
    def edit(model):
        place = 0 if device.type == "cuda" else "cpu"
        return accelerate.dispatch_model(model, {"": place}, force_hooks=True)

    twins = make_twins("DeepSeek-V4", device, edit, when)
    assert hasattr(decoder(twins[1]).layers[1].attn_hc, "_hf_hook")
    assert_train_alike(*twins, device)
    assert calls.take() == f"{JOINED} head"
    hooks.remove_hook_from_module(twins[1], recurse=True)
    assert_train_alike(*twins, device)
    assert calls.take() == f"{JOINED} head"


@before_or_after
def test_other_hooks_of_accelerates_run_around_checkpointing(when, calls):
    class Hook(hooks.ModelHook):
        def pre_forward(self, module, streams, **kwargs):
            return (streams.sin(),), kwargs

    def edit(model):
        hooks.add_hook_to_module(decoder(model).layers[1], Hook())

    twins = make_twins("DeepSeek-V4", edit=edit, when=when)
    assert_train_alike(*twins)
    assert calls.take() == f"{APART} head"
    for model in twins:
        enable_checkpointing(model, use_reentrant=False)
    assert_train_alike(*twins)
    assert calls.take() == f"{APART} head {APART}"


def test_transformers_trainer_makes_the_same_updates(tmp_path, calls):
    """With an adapter on the norms, gradient accumulation and clipping."""
    arguments = transformers.TrainingArguments(
        tmp_path, per_device_train_batch_size=1, gradient_accumulation_steps=2, max_steps=2,
        optim="sgd", learning_rate=0.1, use_cpu=True, save_strategy="no", report_to=[],
    )  # fmt: skip
    rows = [{"input_ids": ids, "labels": ids} for ids in prompts()]

    def updates(model):
        before = {k: p.detach().clone() for k, p in model.named_parameters() if p.requires_grad}
        transformers.Trainer(model, arguments, train_dataset=rows).train()
        return {key: model.get_parameter(key) - value for key, value in before.items()}

    def edit(model):
        config = peft.LNTuningConfig(task_type="CAUSAL_LM", target_modules=["input_layernorm"])
        return peft.get_peft_model(model, config)

    expected, got = map(updates, make_twins("DeepSeek-V4", edit=edit))
    assert len(got) == 3 and all(update.any() for update in got.values())
    assert_near(got, expected)
    assert calls.take() == " ".join([f"{ADAPTERS['norm tuning'][1]} head"] * 4)


# What is sharded on its own, within the whole model; whether layers are checkpointed; the calls.
LAYERS = ("layers.0", "layers.1", "layers.2")
SHARDINGS = [
    ((), None, f"{JOINED} head"),
    (LAYERS, None, f"{APART} head"),
    (LAYERS, True, f"{APART} head {APART}"),
    (LAYERS, False, f"{APART} head {APART}"),
    (
        ("layers.1.attn_hc", "layers.2.post_attention_layernorm", "hc_head"),
        None,
        "pre+ post_pre+ post pre post_pre+ post_pre+ post_pre post head",
    ),
]


def check_fsdp(mesh, name):
    batches = prompts().chunk(2)
    expected = train_step(make_twins(name)[0], torch.cat(batches))
    logits = expected.pop("logits").chunk(2)[mesh.get_rank()]
    for paths, use_reentrant, left in SHARDINGS:
        for when in ("before", "after") if use_reentrant is None else ("after",):

            def edit(model, paths=paths, use_reentrant=use_reentrant):
                if use_reentrant is not None:
                    enable_checkpointing(model, use_reentrant)
                for module in (*map(decoder(model).get_submodule, paths), model):
                    fully_shard(module, mesh=mesh)

            _, sharded = make_twins(name, CPU, edit, when)
            with record_calls() as calls:
                got = train_step(sharded, batches[mesh.get_rank()])
            assert calls.take() == left, (paths, when)
            assert_near({"logits": got.pop("logits")}, {"logits": logits})
            assert_near({key: grad.full_tensor() for key, grad in got.items()}, expected)


def check_fsdp_in_bf16(mesh, name):
    def edit(model):
        for module in (*decoder(model).layers, model):
            fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))

    def flat(model):
        grads = train_step(model, ids)
        return {"fn": torch.cat([g.full_tensor() for k, g in grads.items() if k.endswith("fn")])}

    ids = prompts()
    stock, patched = make_twins(name, CPU, edit)
    assert_near(flat(patched), flat(stock), 0.1)


def check_sequence_parallelism(mesh, name):
    """Of a layer whose sublayers take each token alone, on `DTensor`s throughout."""
    stock, patched = (decoder(model).layers[1] for model in make_twins(name, CPU, simplify))
    streams = torch.randn(2, 6, 4, 64)

    def grads(layer, streams):
        result = layer(streams.requires_grad_())
        (result if name == "DeepSeek-V4" else result[0]).sin().sum().backward()
        return {"streams": streams.grad} | {key: p.grad for key, p in layer.named_parameters()}

    with record_calls() as calls:
        got = grads(
            distribute_module(patched, mesh), distribute_tensor(streams, mesh, [OVER_TOKENS])
        )
    assert calls.take() == "pre+ post_pre+ post"
    assert_near({key: grad.full_tensor() for key, grad in got.items()}, grads(stock, streams))


def check_all(mesh):
    check_fsdp(mesh, "DeepSeek-V4")
    check_fsdp_in_bf16(mesh, "HY-V4")
    for name in ("DeepSeek-V4", "HY-V4"):
        check_sequence_parallelism(mesh, name)


def test_fsdp2_and_dtensor_on_two_processes_give_the_gradients_of_one():
    run_on_two_processes(check_all)
