"""Each patched model against transformers' own code, forward and backward."""

import re
from pathlib import Path

import pytest
import torch
import transformers
from torch.utils._pytree import tree_map_only

from benchmarks.models.hf import MODELS, make_model, relative_error
from tests.integrations.transformers.twins import (
    APART,
    JOINED,
    assert_train_alike,
    decoder,
    every_model,
    make_twins,
    prompts,
    train_step,
    with_head,
)
from tests.support.calls import record_calls


def large_constants(name):
    """So that one in the wrong place shows."""
    own = {"hc_magnitude": 1.5} if name.startswith("HY") else {"hc_sinkhorn_iters": 2}
    return {"rms_norm_eps": 1e-3, "hc_eps": 0.05} | own


def test_these_are_all_of_transformers_models_with_such_hyper_connections():
    sources = Path(transformers.__file__).parent.glob("models/*/modeling_*.py")
    defines_one = re.compile(rb"\nclass \w+HyperConnection\(").search
    found = {path.stem for path in sources if defines_one(path.read_bytes())}
    tested = {type(make_model(name, 64, "cpu")).__module__.split(".")[-1] for name in MODELS}
    assert found == tested


@every_model
def test_logits_and_hidden_states_agree_in_fp32(name, device, calls):
    stock, patched = make_twins(name, device, **large_constants(name))
    ids = prompts(device)
    with torch.no_grad():
        expected = stock.eval()(ids, output_hidden_states=True)
        assert calls == []
        got = patched.eval()(ids, output_hidden_states=True)
    assert calls.take() == with_head(name, APART)
    pairs = zip(
        (got.logits, *got.hidden_states), (expected.logits, *expected.hidden_states), strict=True
    )
    assert max(relative_error(*pair) for pair in pairs) < 1e-4


@every_model
@pytest.mark.parametrize("hc_mult", [4, 3])
def test_gradients_agree(name, hc_mult, device, calls):
    twins = make_twins(name, device, hc_mult=hc_mult, **large_constants(name))
    grads = assert_train_alike(*twins, device)
    assert calls.take() == with_head(name, JOINED)
    assert sum("_hc." in key for key in grads) == 18


@every_model
@torch.no_grad()
def test_bf16_logits_are_as_near_to_fp32s_as_before(name, device):
    stock, patched = make_twins(name, device, torch.nn.Module.eval)
    ids = prompts(device)
    exact = stock(ids).logits
    before, after = (relative_error(m.bfloat16()(ids).logits, exact) for m in (stock, patched))
    assert after <= 1.1 * before < 0.1


@every_model
def test_generate_gives_the_same_tokens(name, device):
    ids = prompts(device)
    mask = torch.ones_like(ids)
    mask[1, :5] = 0
    expected, got = (
        model.generate(
            ids, attention_mask=mask, do_sample=False, min_new_tokens=12, max_new_tokens=12
        )
        for model in make_twins(name, device, torch.nn.Module.eval)
    )
    assert got.tolist() == expected.tolist()
    assert len(got[:, -12:].unique()) > 12


@every_model
def test_autocast_is_as_near_to_fp32_as_before(name, device):
    stock, patched = make_twins(name, device)
    ids = prompts(device)

    def flat(results):
        return torch.cat([value.flatten() for key, value in results.items() if "_hc." in key])

    exact = train_step(stock, ids)
    autocast = torch.autocast(device.type, torch.bfloat16)
    for model in (stock, patched):
        model.forward = autocast(model.forward)
    before, after = (train_step(model, ids) for model in (stock, patched))
    assert relative_error(after["logits"], exact["logits"]) < 0.05
    errors = [relative_error(flat(results), flat(exact)) for results in (before, after)]
    assert errors[1] <= 1.5 * errors[0] < 0.2


@every_model
def test_under_autocast_attention_gets_a_rounded_input_and_no_bit_changes(name):
    _, patched = make_twins(name)
    ids, dtypes, logits = prompts(), [], []
    for is_hooked in False, True:
        for layer in decoder(patched).layers if is_hooked else ():
            layer.self_attn.register_forward_hook(lambda *_: None)
        with torch.autocast("cpu", torch.bfloat16), record_calls("layer_input_dtype") as calls:
            logits.append(patched(ids, use_cache=False).logits)
        dtypes.append([call for call in calls if "pre" in call])
    assert dtypes == [
        ["pre+", *["post_pre", "post_pre+"] * 2, "post_pre"],
        ["pre", *["post_pre"] * 5],
    ]
    assert torch.equal(*logits)


@every_model
def test_attention_and_mlp_get_the_arguments_that_they_got(name):
    def arguments(model, ids):
        seen = []
        for layer in decoder(model).layers:
            for sublayer in (layer.self_attn, layer.mlp):
                sublayer.register_forward_pre_hook(
                    lambda _, *call: seen.append(call), with_kwargs=True
                )
        model.eval()(ids, use_cache=True)
        seen = tree_map_only(torch.Tensor, lambda tensor: (tensor.shape, tensor.dtype), seen)
        return tree_map_only(lambda v: hasattr(v, "layers"), lambda cache: type(cache), seen)

    ids = prompts()
    expected, got = (arguments(model, ids) for model in make_twins(name))
    assert len(got) == 6 and got == expected
