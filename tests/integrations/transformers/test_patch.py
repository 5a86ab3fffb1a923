"""What `patch` leaves alone, what it refuses, and what becomes of copies of a patched model."""

import copy
import functools
import gc
import inspect
import io
import pickle
import sys
import weakref

import accelerate
import pytest
import torch
import transformers

from benchmarks.models.hf import make_model
from slotmap import mhc
from slotmap.integrations import nemo
from slotmap.integrations.transformers import patch
from tests.integrations.transformers.twins import (
    APART,
    JOINED,
    assert_near,
    assert_train_alike,
    decoder,
    enable_checkpointing,
    every_model,
    make_twins,
    prompts,
    with_head,
)
from tests.package.release import names_in_pickle, patched_transformers_models


def logits(model, ids):
    return {"logits": model(ids, use_cache=False).logits}


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@every_model
def test_the_state_dict_is_unchanged_and_later_loads_take_effect(name):
    model, ids = make_model(name, 64, "cpu"), prompts()
    before = {key: (value.data_ptr(), value.clone()) for key, value in model.state_dict().items()}
    assert patch(patch(model)) is model
    assert list(model.state_dict()) == list(before)
    for key, value in model.state_dict().items():
        assert value.data_ptr() == before[key][0] and torch.equal(value, before[key][1])

    other = make_model(name, 64, "cpu")
    for weight in other.parameters():
        weight.mul_(1.5)
    model.load_state_dict(other.state_dict(), assign=True)
    assert_near(logits(model, ids), logits(other, ids), 1e-4)


@every_model
def test_modules_keep_their_names_and_signatures(name):
    for stock, patched in zip(*(model.modules() for model in make_twins(name)), strict=True):
        assert isinstance(patched, type(stock)) and str(type(patched)) == str(type(stock))
        assert inspect.signature(patched.forward) == inspect.signature(stock.forward)
        assert vars(patched).keys() == vars(stock).keys()


@every_model
@pytest.mark.parametrize("empty", [accelerate.init_empty_weights, lambda: torch.device("meta")])
def test_a_model_can_be_patched_before_it_has_weights(name, empty, calls):
    stock, ids = make_model(name, 64, "cpu"), prompts()
    with empty():
        model = patch(type(stock)(stock.config)).eval()
    model.load_state_dict(stock.state_dict(), assign=True)
    for key, buffer in stock.named_buffers():  # some are not in the state dict
        path, _, last = key.rpartition(".")
        setattr(model.get_submodule(path), last, buffer)
    assert_near(logits(model, ids), logits(stock, ids), 1e-4)
    assert calls.take() == with_head(name, JOINED)


def test_a_bare_decoder_or_layer_can_be_patched(calls):
    model = make_model("DeepSeek-V4", 64, "cpu")
    patch(decoder(model).layers[1])
    model(prompts())
    assert calls.take() == "pre+ post_pre+ post"
    patch(decoder(model))
    model(prompts())
    assert calls.take() == f"{JOINED} head"


@every_model
@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_a_copy_is_patched_and_has_its_own_weights(name, duplicate, calls):
    model, ids = patch(make_model(name, 64, "cpu")), prompts()
    twin, expected = duplicate(model), model(ids).logits
    for weight in model.parameters():
        weight.zero_()
    calls.clear()
    assert torch.equal(twin(ids).logits, expected)
    assert calls.take() == with_head(name, JOINED)


def test_a_pickle_names_nothing_of_ours_that_may_move():
    names = names_in_pickle(patched_transformers_models())
    assert names == ["slotmap.integrations.transformers._restore"]


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("DeepSeek-V4", "_deepseek_forward"),
        ("DeepSeek-V4", "_deepseek_forward_5_26"),
        ("GLM-5.3", "_glm_forward"),
        ("GLM-5.3", "_glm_forward_5_24"),
    ],
)
def test_a_model_that_version_0_1_patched_and_pickled_runs(name, function, calls):
    """A stored pickle would open under one version of transformers only, so this rebuilds it."""

    def bind(module, function):
        stored = pickle.loads(f"cslotmap.integrations.transformers\n{function}\n.".encode())
        module.forward = functools.partial(stored, module, mhc.Config())

    stock = make_twins(name)[0]
    old = copy.deepcopy(stock)
    for layer in decoder(old).layers:
        bind(layer, function)
    if name == "DeepSeek-V4":
        bind(decoder(old).hc_head, "_head_forward")

    loaded = saved_and_loaded(old)
    enable_checkpointing(loaded, use_reentrant=False)
    assert_train_alike(stock, loaded)
    assert calls.take() == f"{with_head(name, APART)} {APART}"
    assert_train_alike(stock, patch(saved_and_loaded(old)))
    assert calls.take() == with_head(name, JOINED)


@every_model
def test_a_replica_uses_its_own_weights(name, calls):
    """Made as `DataParallel` makes one, which itself needs two GPUs."""

    def replicate(module):
        replica = module._replicate_for_data_parallel()
        for key, child in module.named_children():
            setattr(replica, key, replicate(child))
        for key, weight in module._parameters.items():
            setattr(replica, key, None if weight is None else weight * 1.5)
        return replica

    ids = prompts()
    twins = make_twins(name, edit=lambda model: model.set_experts_implementation("eager"))
    expected, got = (decoder(replicate(model))(ids).last_hidden_state for model in twins)
    assert_near({"last": got}, {"last": expected})
    assert calls.take() == with_head(name, JOINED)


@every_model
def test_a_model_is_freed_without_the_collector(name):
    model = patch(make_model(name, 64, "cpu"))
    model(prompts())
    gc.collect()  # what building it left behind
    gc.disable()
    try:
        modules = [weakref.ref(module) for module in model.modules()]
        model(prompts())
        del model
        assert [type(alive).__name__ for ref in modules if (alive := ref()) is not None] == []
    finally:
        gc.enable()


@every_model
def test_a_saved_checkpoint_loads_unpatched(name, tmp_path, calls):
    model, ids = patch(make_model(name, 64, "cpu")), prompts()
    model.save_pretrained(tmp_path)
    loaded = logits(type(model).from_pretrained(tmp_path), ids)
    assert calls == []
    assert_near(logits(model, ids), loaded, 1e-4)


def test_a_model_without_mhc_is_refused():
    config = transformers.LlamaConfig(
        vocab_size=8, hidden_size=32, intermediate_size=8, num_hidden_layers=1
    )
    with pytest.raises(ValueError, match="got a LlamaForCausalLM"):
        patch(transformers.LlamaForCausalLM(config))
    with pytest.raises(TypeError, match=r"must be a torch\.nn\.Module, got str"):
        patch("deepseek")


@every_model
def test_another_trainers_patch_names_this_one(name):
    with pytest.raises(ValueError, match=r"Use slotmap\.integrations\.transformers\.patch$"):
        nemo.patch(make_model(name, 64, "cpu"))


def test_a_namesake_from_elsewhere_is_refused():
    """Its maths may be anything."""

    class DeepseekV4HyperHead(torch.nn.Module):
        def forward(self, x): ...

        forward.__qualname__ = "DeepseekV4HyperHead.forward"

    with pytest.raises(ValueError, match="in transformers, got a DeepseekV4HyperHead"):
        patch(DeepseekV4HyperHead())


@pytest.mark.parametrize("path", ["layers.0", "layers.0.attn_hc", "hc_head"])
def test_a_changed_signature_is_refused_and_nothing_is_half_patched(path, monkeypatch):
    models = torch.nn.ModuleList(make_model(name, 64, "cpu") for name in ("GLM-5.3", "DeepSeek-V4"))
    classes = [type(module) for module in models.modules()]
    changed = type(decoder(models[1]).get_submodule(path))
    forward = eval("lambda self, x, carried_mix: x", vars(sys.modules[changed.__module__]))
    monkeypatch.setattr(changed, "forward", forward)
    with pytest.raises(
        RuntimeError, match=f"not supported: {changed.__name__} takes .*carried_mix"
    ):
        patch(models)
    assert [type(module) for module in models.modules()] == classes
