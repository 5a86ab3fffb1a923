"""A stock model and a patched one with the same weights, and the ways to compare them."""

import copy
from contextlib import contextmanager
from functools import cache
from statistics import geometric_mean
from unittest import mock

import pytest
import torch
from nemo_automodel.components.models.deepseek_v41 import attention as v41_attention
from torch.distributed.tensor import DTensor

from benchmarks.models.nemo import MODELS, VOCABULARY, make_model
from slotmap.integrations.nemo import patch

CPU = torch.device("cpu")
every_model = pytest.mark.parametrize("name", MODELS)

# The calls of three blocks, as `record_calls` spells them, and what follows them in each model.
BLOCK = "pre+ post_pre+ post"
APART = f"{BLOCK} {BLOCK} {BLOCK}"
JOINED = "pre+ post_pre+ post_pre+ post_pre+ post_pre+ post_pre+ post"
ENDS = {"V4": f" head {BLOCK} head", "V4.1": " collapse", "GLM": ""}


@contextmanager
def comparable():
    """Without V4.1's keys in 4 and 8 bits, and cuDNN's TF32, which magnify a last bit.

    Nor with the functions that NeMo compiles, which would take most of the time.
    """
    with (
        mock.patch.object(v41_attention, "quantize_cache", lambda keys, **_: keys),
        torch.backends.cudnn.flags(enabled=False),
        torch.compiler.set_stance("force_eager"),
    ):
        yield


def build(name, device=CPU, dtype="float32", **settings):
    """Always the same weights. No gate is left small or even, where a mix-up would hide."""
    torch.manual_seed(0)
    small = {"hidden_size": 1024 if device.type == "cuda" else 64, "hc_sinkhorn_iters": 3}
    model = make_model(name, device, dtype, **small | settings)
    with torch.no_grad():
        for key, weight in model.named_parameters():
            if key.endswith(("hc.fn", "hc_fn")):
                weight.normal_(std=weight.shape[1] ** -0.5)
            elif key.endswith("embed_tokens.weight"):  # or it drowns the sublayers' outputs
                weight.normal_(std=0.02)
            elif "hc" in key and key.endswith("base"):
                weight.normal_()
            elif ("hc" in key and key.endswith("scale")) or key.endswith("norm.weight"):
                weight.uniform_(0.5, 1.5)
        for key, table in model.named_buffers():
            if key.endswith("tid2eid"):  # with one expert for all, the router's gradient is noise
                table.copy_(torch.rand(table.shape, device=device).argsort())
    return model


_original = cache(build)


def stock_model(name, device=CPU, dtype="float32", **settings):
    return copy.deepcopy(_original(name, device, dtype, **settings))


def make_twins(name, device=CPU, dtype="float32"):
    return stock_model(name, device, dtype), patch(stock_model(name, device, dtype))


def for_sublayer_checkpoints(name):
    """Settings. NeMo's hash gate forgets its tokens before a checkpointed MLP runs again."""
    return {"num_hash_layers": 0} if name == "V4" else {}


def decoder(model):
    return next(module for module in model.modules() if hasattr(module, "embed_tokens"))


def batch(device=CPU, seed=1):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(1, VOCABULARY, (2, 16), generator=generator).to(device)


def loss_of(logits, drafts, ids):
    """With a term for each depth of multi-token prediction."""
    main = torch.nn.functional.cross_entropy(logits.float().flatten(0, 1), ids.flatten())
    return main + sum(hidden.float().sin().mean() for hidden in drafts or ())


def gradients(model):
    found = {key: p.grad for key, p in model.named_parameters() if p.grad is not None}
    return {
        key: grad.to_local() if isinstance(grad, DTensor) else grad for key, grad in found.items()
    }


def step(model, seeds=(1,), **kwargs):
    """The loss, the logits and every gradient, of one batch for each seed."""
    model.zero_grad()
    for seed in seeds:
        ids = batch(next(model.parameters()).device, seed)
        output = model(ids, **kwargs)
        loss = loss_of(output.logits, getattr(output, "mtp_per_depth_h", None), ids)
        loss.backward()
    return {"loss": loss.detach(), "logits": output.logits.detach()} | gradients(model)


def assert_same(ours, theirs):
    """Each tensor on its own scale, but for gradients that are zero in exact arithmetic."""
    assert len(theirs) > 2 and ours.keys() == theirs.keys()
    for key, expected in theirs.items():
        tolerance, floor = (1e-3, 1e-6) if expected.is_cuda else (1e-4, 1e-7)
        error = (ours[key] - expected).norm()
        assert ours[key].dtype == expected.dtype, key
        assert error <= tolerance * expected.norm() + floor, f"{key}: {error} of {expected.norm()}"


def assert_no_worse(ours, theirs, truth, slack=1):
    """Over all results, and over the gradients of `fn` alone.

    The mean is geometric, since a few gradients cancel to little more than their rounding.
    """
    assert ours.keys() == theirs.keys() == truth.keys()
    assert all(ours[key].dtype == theirs[key].dtype for key in truth)
    live = [key for key, value in truth.items() if value.norm() > 1e-6 and key != "loss"]
    for keys in live, [key for key in live if key.endswith("fn")]:
        our_error, their_error = (
            geometric_mean(float((got[k] - truth[k]).norm() / truth[k].norm()) for k in keys)
            for got in (ours, theirs)
        )
        assert our_error / slack <= their_error < 0.05, f"{our_error} for {their_error}"
