"""torchtitan's whole debug model of DeepSeek-V4, with and without the overrides."""

import copy
from collections import Counter
from dataclasses import dataclass, replace

import pytest
import torch
from torchtitan.config import OverrideConfig, apply_overrides
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.distributed.activation_remat import FullActivationRematConfig
from torchtitan.models.deepseek_v4 import mhc as theirs
from torchtitan.models.deepseek_v4.flavors import build_model_config

from slotmap import mhc
from slotmap.integrations.torchtitan import _modules
from tests.support.residuals import kept_residuals

OVERRIDES = [f"slotmap.integrations.torchtitan.{name}" for name in ("pre", "post", "head")]
TOKENS = 32


@pytest.fixture(autouse=True)
def _eagerly_and_in_one_dtype(monkeypatch):
    """Its experts would round to bf16 even in an fp32 model."""
    monkeypatch.setattr(torch.Tensor, "bfloat16", lambda tensor: tensor)
    with torch.compiler.set_stance("force_eager"):
        yield


def stock_config(drafts=0):
    """Two layers with a sliding window. Large epsilons would show a mix-up of the two."""
    config = build_model_config(
        "debugmodel", parallelism=ParallelismConfig(), seq_len=TOKENS, n_mtp_layers=drafts
    )
    config = replace(config, layers=config.layers[:2], n_layers=2)
    for kind in theirs.HcPre, theirs.HcHead:
        for _, part, *_ in config.traverse(kind.Config):
            part.norm_eps, part.eps = 1e-1, 1e-2
    return config


def overridden(config, names=OVERRIDES):
    config = copy.deepcopy(config)
    apply_overrides(OverrideConfig(imports=names), config)
    return config


def build(config, dtype=torch.float32):
    """As the trainer does. Gates near 1 make the mixes differ from token to token."""
    with torch.device("meta"):
        model = config.build().to(dtype)
    model.to_empty(device="cpu")
    torch.manual_seed(0)
    with torch.no_grad():
        model.init_states(buffer_device=torch.device("cpu"))
        for name, parameter in model.named_parameters():
            if name.endswith(("hc_scale", "hc_base")):
                parameter += 1 + torch.randn(parameter.shape) / 4
    return model


def step(model):
    """The tokens' losses, and every gradient."""
    torch.manual_seed(1)
    ids, labels = torch.randint(model.config.vocab_size, (2, TOKENS))
    positions, drafts = torch.arange(TOKENS), len(model.mtp_layers)
    logits = model(
        (ids, labels) if drafts else ids,
        positions,
        model._get_attention_metadata(positions),
        mtp_input_valid_masks=(torch.ones(TOKENS, dtype=torch.bool),) * drafts,
    )
    logits = torch.cat(list(logits)) if drafts else logits
    losses = torch.nn.functional.cross_entropy(
        logits.float(), labels.repeat(1 + drafts), reduction="none"
    )
    model.zero_grad()
    losses.mean().backward()
    found = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return {"losses": losses.detach()} | found


def assert_same(ours, stock):
    assert ours.keys() == stock.keys()
    for name, expected in stock.items():
        assert (ours[name] - expected).norm() <= 5e-5 * expected.norm() + 2e-8, name


@pytest.mark.parametrize("drafts", [0, 1])
def test_every_boundary_and_head_runs_on_slotmap_and_agrees(drafts, calls, lines):
    config = stock_config(drafts)
    ours, stock = build(overridden(config)), build(config)
    calls.clear()  # of the numerical check
    expected = step(stock)
    assert not calls
    assert_same(step(ours), expected)
    assert Counter(calls) == {"pre": 4 + 2 * drafts, "post": 4 + 2 * drafts, "head": 1 + drafts}
    assert not lines()


@pytest.mark.parametrize("name", OVERRIDES)
def test_each_override_works_alone(name):
    config = stock_config()
    assert_same(step(build(overridden(config, [name]))), step(build(config)))


def test_a_transposed_comb_would_fail():
    config = stock_config()
    model = build(overridden(config))
    for module in model.modules():
        if isinstance(module, _modules.HcPre):
            module._constants = replace(module._constants, transpose_comb=True)
    with pytest.raises(AssertionError):
        assert_same(step(model), step(build(config)))


def test_blocks_may_be_recomputed(calls):
    config = stock_config()
    model = build(overridden(config))
    FullActivationRematConfig().apply(model)
    calls.clear()
    assert_same(step(model), step(build(config)))
    assert calls.count("pre") == 8


def test_residuals_may_be_recomputed():
    model = build(overridden(stock_config()))
    expected = step(model)
    with kept_residuals() as kept, mhc.recompute_residuals():
        torch.testing.assert_close(step(model), expected, rtol=0, atol=0)
    assert kept == [3]


def test_pre_adds_the_residuals_gradient_itself():
    block = build(overridden(stock_config())).layers["0"]
    residual = torch.randn(TOKENS, 4, 256, requires_grad=True)
    x, post, comb = block.hc_attn_pre(residual)
    inputs = block.hc_post(x, residual, post, comb).grad_fn.next_functions
    assert {node for node, _ in inputs} - {None} == {comb.grad_fn}


def test_bf16_has_torchtitans_own_error():
    """Both work in fp32 and round at the same places, so few bits differ, if any."""
    config = stock_config()
    stock, ours = (build(each, torch.bfloat16) for each in (config, overridden(config)))
    exact = build(config)
    exact.load_state_dict(stock.state_dict())
    _, *truth = step(exact).values()

    def error(model):
        _, *gradients = step(model).values()
        return torch.stack([(a - b).norm() for a, b in zip(gradients, truth, strict=True)]).norm()

    assert abs(error(ours) / error(stock) - 1) < 0.01


def test_names_stay_and_a_checkpoint_moves_both_ways():
    config = stock_config(drafts=1)
    stock, ours = build(config), build(overridden(config))
    torch.testing.assert_close(ours.state_dict(), stock.state_dict(), rtol=0, atol=0)
    assert dict(ours.named_preserve_dtype_params()).keys() == (
        dict(stock.named_preserve_dtype_params()).keys()
    )
    ours.load_state_dict(stock.state_dict())
    stock.load_state_dict(ours.state_dict())


def test_overriding_twice_changes_nothing(lines):
    once = overridden(stock_config())
    assert type(overridden(once).hc_head) is type(once.hc_head) is _modules.HcHead.Config
    assert not lines()


@pytest.mark.parametrize(
    ("cls", "kind"),
    [(theirs.HcPre, "pre steps"), (theirs.HcPost, "post steps"), (theirs.HcHead, "heads")],
)
def test_a_fork_is_left_and_named(cls, kind, lines, monkeypatch):
    forward = cls.forward
    monkeypatch.setattr(cls, "forward", lambda self, x, *more: forward(self, x * 1.01, *more))
    config = stock_config()
    assert_same(step(build(overridden(config))), step(build(config)))
    assert lines() == [
        f"slotmap in torchtitan: left {kind}, since the numerical check found other maths than ours"
    ]


def test_another_subclass_is_left_and_named(lines):
    class Post(theirs.HcPost):
        @dataclass(kw_only=True, slots=True)
        class Config(theirs.HcPost.Config):
            pass

    config = stock_config()
    config.layers[0].hc_post = Post.Config()
    assert type(overridden(config).layers[0].hc_post) is Post.Config
    (line,) = lines()
    assert line.endswith("Post.Config is a subclass that we would replace")
