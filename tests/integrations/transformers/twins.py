"""A model and its patched twin, narrow on the CPU and at H = 4096 on a GPU, and how to compare."""

import copy
import warnings
from functools import lru_cache

import pytest
import torch

from benchmarks.models.hf import MODELS, VOCABULARY, make_model, relative_error
from slotmap.integrations.transformers import patch

CPU = torch.device("cpu")
every_model = pytest.mark.parametrize("name", MODELS)
before_or_after = pytest.mark.parametrize("when", ["before", "after"])

# The calls of three layers, as `record_calls` spells them. "+" is a fused norm.
JOINED = "pre+ post_pre+ post_pre+ post_pre+ post_pre+ post_pre+ post"
APART = "pre+ post_pre+ post pre+ post_pre+ post pre+ post_pre+ post"


@lru_cache(maxsize=4)
def _original(name, device, **settings):
    if not name.startswith("HY"):  # twenty rounds would take most of the tests' time
        settings = {"hc_sinkhorn_iters": 3} | settings
    with torch.random.fork_rng():  # or a test's inputs would depend on the tests before it
        model = make_model(name, 4096 if device.type == "cuda" else 64, device, **settings)
    return model.train().requires_grad_()


def make_twins(name, device=CPU, edit=lambda model: model, when="after", **settings):
    """`edit` is done to both: to the twin, before or after it is patched. It may return a model."""

    def edited(model):
        torch.manual_seed(1)
        result = edit(model)
        return result if isinstance(result, torch.nn.Module) else model

    stock, twin = (copy.deepcopy(_original(name, device, **settings)) for _ in range(2))
    return edited(stock), patch(edited(twin)) if when == "before" else edited(patch(twin))


def prompts(device=CPU):
    return torch.randint(2, VOCABULARY, (4, 21), device=device)


def decoder(model):
    return next(module for module in model.modules() if hasattr(module, "hc_head"))


class Sublayer(torch.nn.Linear):
    """Quick to trace, and without the experts' loop, which depends on the data."""

    results = None  # an attention's number of them

    def forward(self, hidden_states, **kwargs):
        x = super().forward(hidden_states)
        return x if self.results is None else (x, None, None)[: self.results]


def simplify(model):
    for layer in decoder(model).layers:
        gain = layer.input_layernorm.weight
        layer.self_attn, layer.mlp = (Sublayer(len(gain), len(gain)).to(gain) for _ in range(2))
        layer.self_attn.results = 2 if model.config.model_type == "deepseek_v4" else 3


def with_head(name, calls):
    return calls if name == "GLM-5.3" else f"{calls} head"


def enable_checkpointing(model, use_reentrant):
    with warnings.catch_warnings():  # its successor is not in every version
        warnings.simplefilter("ignore", FutureWarning)
        model.gradient_checkpointing_enable({"use_reentrant": use_reentrant})


def train_step(model, ids, **kwargs):
    """The logits, and the gradient of every parameter that gets one."""
    model.zero_grad()
    result = model(input_ids=ids, labels=ids, use_cache=False, **kwargs)
    result.loss.backward()
    grads = {key: p.grad for key, p in model.named_parameters() if p.grad is not None}
    return {"logits": result.logits.detach()} | grads


def assert_near(got, expected, tolerance=1e-3):
    """Each tensor by its own norm, since a gradient of mHC is far smaller than the others.

    The floor is for gradients that are zero but for rounding, as where the streams are equal.
    """
    assert got.keys() == expected.keys()
    far = {
        key: relative_error(got[key], value)
        for key, value in expected.items()
        if not (got[key] - value).norm() <= tolerance * value.norm() + 1e-7
    }
    assert far == {}


def assert_train_alike(stock, patched, device=CPU, **kwargs):
    ids = prompts(device)
    got, expected = (train_step(model, ids, **kwargs) for model in (patched, stock))
    assert len(expected) > 1
    assert_near(got, expected)
    return got
