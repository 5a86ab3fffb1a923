"""Whatever is done to a model, before `patch` or after, it computes what the unpatched one does.

Each case also gives the calls that are left, so that giving up on the kernels fails it.
"""

import functools

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune

from benchmarks.models.hf import MODELS
from slotmap.integrations.transformers import patch
from tests.integrations.transformers.twins import (
    APART,
    JOINED,
    assert_near,
    assert_train_alike,
    before_or_after,
    decoder,
    make_twins,
    prompts,
    simplify,
    train_step,
)

# What is left when one submodule of the middle layer has to be called, or runs without kernels.
CALLED = {
    "input_layernorm": "pre+ post_pre+ post_pre post_pre+ post_pre+ post_pre+ post head",
    "post_attention_layernorm": "pre+ post_pre+ post_pre+ post_pre post_pre+ post_pre+ post head",
    "attn_hc": "pre+ post_pre+ post pre post_pre+ post_pre+ post_pre+ post head",
    "ffn_hc": "pre+ post_pre+ post_pre+ post pre post_pre+ post_pre+ post head",
    "ffn_hc.input_norm": "pre+ post_pre+ post_pre+ post post_pre+ post_pre+ post head",
}
WITHOUT_FFN_HC = CALLED["ffn_hc.input_norm"]
ALL_FUSED = f"{JOINED} head"
both_maths = pytest.mark.parametrize("name", ["DeepSeek-V4", "HY-V4"])


def middle(model, path=""):
    return decoder(model).layers[1].get_submodule(path)


def distort(value):
    """Not a mere factor, which a norm would undo."""
    if isinstance(value, tuple):
        return tuple(map(distort, value))
    return None if value is None else value * 1.5 + value.roll(1, -1) / 2


class Distorted(nn.Module):
    def __init__(self, inner=None):
        super().__init__()
        self.inner = inner or nn.Identity()

    def forward(self, x):
        return distort(self.inner(x))


def distorting(forward):
    return functools.wraps(forward)(lambda *args, **kwargs: distort(forward(*args, **kwargs)))


HOOKS = {
    "forward": lambda m: m.register_forward_hook(lambda _, args, output: distort(output)),
    "forward_pre": lambda m: m.register_forward_pre_hook(lambda _, args: distort(args)),
    "backward": lambda m: m.register_full_backward_hook(lambda _, grads, __: distort(grads)),
    "backward_pre": lambda m: m.register_full_backward_pre_hook(lambda _, grads: distort(grads)),
}


@pytest.mark.parametrize("path", CALLED)
@pytest.mark.parametrize(("hook", "when"), [("forward", "before"), *((h, "after") for h in HOOKS)])
def test_hooks_run(hook, path, when, calls):
    twins = make_twins("DeepSeek-V4", edit=lambda m: HOOKS[hook](middle(m, path)), when=when)
    assert_train_alike(*twins)
    assert calls.take() == CALLED[path]


@pytest.mark.parametrize("name", MODELS)
def test_hooks_on_everything_see_what_they_saw(name, device):
    def outputs(model, ids):
        seen = {}

        def record(path, module, args, output):
            for i, value in enumerate(output if isinstance(output, tuple) else (output,)):
                if isinstance(value, torch.Tensor) and value.is_floating_point():
                    seen[path, i] = value.detach().clamp(-1e4, 1e4)  # masks hold -inf

        for path, module in model.named_modules():
            if (
                path.endswith(("hc", "layernorm", "self_attn", "mlp", "head"))
                or path[-1:].isdigit()
            ):
                module.register_forward_hook(functools.partial(record, path))
        return seen | train_step(model, ids) | seen

    ids = prompts(device)
    expected, got = (outputs(model, ids) for model in make_twins(name, device))
    assert sum("_hc" in key[0] for key in expected if isinstance(key, tuple)) >= 12
    assert_near(got, expected)


def test_a_global_hook_sees_every_module():
    def called(model, ids):
        seen = []
        with nn.modules.module.register_module_forward_hook(lambda m, *_: seen.append(m)):
            model(ids)
        paths = {module: path for path, module in model.named_modules()}
        return [paths[module] for module in seen]

    ids = prompts()
    expected, got = (called(model, ids) for model in make_twins("DeepSeek-V4"))
    assert "model.layers.1.ffn_hc.input_norm" in got and got == expected


def test_fusion_returns_when_a_hook_is_removed(calls):
    _, patched = make_twins("DeepSeek-V4")
    with HOOKS["forward"](middle(patched, "ffn_hc")):
        patched(prompts())
    assert calls.take() == CALLED["ffn_hc"]
    patched(prompts())
    assert calls.take() == ALL_FUSED


def wrap(path):
    return lambda model: middle(model).set_submodule(path, Distorted(middle(model, path)))


def replace_forward(path):
    return lambda m: setattr(middle(m, path), "forward", distorting(middle(m, path).forward))


def subclass(path):
    def edit(model):
        module = middle(model, path)
        forward = distorting(type(module).forward)
        module.__class__ = type("Subclass", (type(module),), {"forward": forward})

    return edit


@pytest.mark.parametrize(("name", "when"), [("DeepSeek-V4", "before"), ("HY-V4", "after")])
@pytest.mark.parametrize(
    "path", ["input_layernorm", "post_attention_layernorm", "ffn_hc.input_norm"]
)
@pytest.mark.parametrize("change", [wrap, replace_forward, subclass])
def test_a_changed_norm_is_called(change, path, when, name, calls):
    assert_train_alike(*make_twins(name, edit=change(path), when=when))
    assert calls.take() == CALLED[path]


@both_maths
@before_or_after
@pytest.mark.parametrize("change", [wrap, replace_forward, subclass])
def test_a_changed_connection_is_called(change, when, name, calls):
    assert_train_alike(*make_twins(name, edit=change("ffn_hc"), when=when))
    holds_stock_forward = when == "before" and change is not wrap
    assert calls.take() == (WITHOUT_FFN_HC if holds_stock_forward else CALLED["ffn_hc"])


@before_or_after
@pytest.mark.parametrize("change", [replace_forward, subclass])
def test_a_layer_keeps_a_forward_that_is_not_transformers(change, when, calls):
    assert_train_alike(*make_twins("DeepSeek-V4", edit=change(""), when=when))
    own = "pre pre" if when == "before" else "pre+ post_pre+ post"
    assert calls.take() == f"pre+ post_pre+ post {own} pre+ post_pre+ post head"


@before_or_after
def test_a_norm_of_another_kind(when, calls):
    def edit(model):
        middle(model).input_layernorm = nn.LayerNorm(64)

    assert_train_alike(*make_twins("DeepSeek-V4", edit=edit, when=when))
    assert calls.take() == CALLED["input_layernorm"]


def test_a_replacements_mixes_may_broadcast_and_have_any_dtype(calls):
    class PlainResidual(nn.Module):
        def forward(self, streams):
            return torch.ones(4).bfloat16(), torch.eye(4).double(), streams.mean(2)

    def edit(model):
        middle(model).ffn_hc = PlainResidual()

    assert_train_alike(*make_twins("DeepSeek-V4", edit=edit))
    assert calls.take() == WITHOUT_FFN_HC


@before_or_after
@pytest.mark.parametrize(
    ("path", "left"),
    [
        ("layers.1.input_layernorm", ALL_FUSED.replace("+", "")),
        ("layers.1.ffn_hc", "post post post post post post head"),
        ("layers.1.ffn_hc.input_norm", "post post post post post post"),
        ("layers.1", "pre pre pre pre pre pre head"),
        ("hc_head", JOINED),
    ],
)
def test_a_forward_replaced_on_the_class(path, left, when, calls, monkeypatch):
    stock, twin = make_twins("DeepSeek-V4")
    if when == "before":
        twin = make_twins("DeepSeek-V4")[0]
    cls = type(decoder(stock).get_submodule(path))
    monkeypatch.setattr(cls, "forward", distorting(cls.forward))
    assert_train_alike(stock, patch(twin) if when == "before" else twin)
    assert calls.take() == left


@before_or_after
@pytest.mark.parametrize(
    ("path", "weight", "left"),
    [
        ("layers.1.attn_hc", "fn", CALLED["attn_hc"]),
        ("layers.1.input_layernorm", "weight", CALLED["input_layernorm"]),
        ("hc_head", "hc_fn", ALL_FUSED),
    ],
)
def test_a_parametrization_goes_on_and_comes_off(path, weight, left, when, calls):
    def edit(model):
        parametrize.register_parametrization(
            decoder(model).get_submodule(path), weight, Distorted()
        )

    twins = make_twins("DeepSeek-V4", edit=edit, when=when)
    assert_train_alike(*twins)
    assert calls.take() == left
    for model in twins:
        parametrize.remove_parametrizations(decoder(model).get_submodule(path), weight)
    assert_train_alike(*twins)
    assert calls.take() == ALL_FUSED


@before_or_after
def test_a_pruned_weight_is_recomputed_each_step(when):
    def edit(model):
        prune.l1_unstructured(middle(model, "attn_hc"), "fn", 0.5)

    twins = make_twins("DeepSeek-V4", edit=edit, when=when)
    for _ in range(2):
        assert_train_alike(*twins)


CONSTANTS = [
    ("DeepSeek-V4", "layers.1.ffn_hc", "hc_sinkhorn_iters", 1),
    ("DeepSeek-V4", "layers.1.attn_hc", "hc_sinkhorn_iters", 0),
    ("DeepSeek-V4", "layers.1.ffn_hc", "hc_eps", 0.3),
    ("DeepSeek-V4", "layers.1.post_attention_layernorm", "variance_epsilon", 0.3),
    ("DeepSeek-V4", "layers.2.input_layernorm", "variance_epsilon", 0.3),
    ("DeepSeek-V4", "layers.1.ffn_hc.input_norm", None, 0.3),
    ("DeepSeek-V4", "hc_head.input_norm", None, 0.3),
    ("DeepSeek-V4", "hc_head", "eps", 0.3),
    ("HY-V4", "layers.1.ffn_hc", "hc_eps", 0.3),
    ("HY-V4", "layers.1.attn_hc", "hc_post_magnitude", 0.5),
]


@pytest.mark.parametrize(("name", "path", "attribute", "value"), CONSTANTS)
def test_a_constant_is_read_at_each_call_from_its_own_submodule(
    name, path, attribute, value, calls
):
    stock, patched = make_twins(name)
    ids = prompts()
    before = train_step(patched, ids)
    for model in (stock, patched):
        module = decoder(model).get_submodule(path)
        epsilon = "eps" if hasattr(module, "eps") else "variance_epsilon"
        setattr(module, attribute or epsilon, value)
    calls.clear()
    after = train_step(patched, ids)
    assert calls.take() == ALL_FUSED
    assert_near(after, train_step(stock, ids))
    with pytest.raises(AssertionError):
        assert_near(after, before)


@both_maths
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_sublayer_of_another_dtype_leaves_the_residuals_as_it_did(name, dtype):
    other = torch.float32 if dtype is torch.bfloat16 else torch.bfloat16

    def edit(model):
        model.to(dtype)
        decoder(model).layers[2].mlp.register_forward_hook(lambda _, args, x: x.to(other))

    ids = prompts()
    expected, got = (
        {"last": decoder(m)(ids, use_cache=False).last_hidden_state}
        for m in make_twins(name, edit=edit)
    )
    assert got["last"].dtype == expected["last"].dtype
    assert_near(got, expected, 0.05)


@pytest.mark.parametrize("name", MODELS)
def test_a_wider_norm_gives_the_dtype_that_it_gave(name, calls):
    class Seen(Exception):
        pass

    def stop(module, args):
        raise Seen(args[0].dtype)

    def edit(model):
        layer = decoder(model.bfloat16()).layers[0]
        layer.post_attention_layernorm.float()
        layer.mlp.register_forward_pre_hook(stop)

    def mlps_dtype(model):
        with pytest.raises(Seen) as seen:
            model(prompts())
        return seen.value.args

    expected, got = map(mlps_dtype, make_twins(name, edit=edit))
    assert got == expected and calls.take() == "pre+ post_pre+"


def test_more_streams_than_the_kernels_take_run_transformers_own_code(calls):
    assert_train_alike(*make_twins("DeepSeek-V4", hc_mult=9))
    assert calls == []


def use_eager_experts(model):
    model.set_experts_implementation("eager")


def test_fp64_runs_transformers_own_code(calls):
    twins = make_twins("DeepSeek-V4", edit=lambda m: use_eager_experts(m.double()))
    assert_train_alike(*twins)
    assert calls == []


def test_one_connection_in_fp64_is_called(calls):
    assert_train_alike(
        *make_twins("DeepSeek-V4", edit=lambda m: middle(m, "ffn_hc").double() and m)
    )
    assert calls.take() == WITHOUT_FFN_HC


def test_the_meta_device_and_torch_func_run_transformers_own_code(calls):
    def results(layer, streams):
        with torch.autograd.forward_ad.dual_level():
            dual = torch.autograd.forward_ad.make_dual(streams[0], streams[1])
            tangent = torch.autograd.forward_ad.unpack_dual(layer(dual)).tangent
        grads = torch.vmap(torch.func.grad(lambda s: layer(s).square().sum()))(streams)
        assert layer.to("meta")(streams[0].to("meta")).shape == streams[0].shape
        return {"tangent": tangent, "grads": grads}

    streams = torch.randn(2, 1, 5, 4, 64)
    expected, got = (results(middle(m), streams) for m in make_twins("DeepSeek-V4", edit=simplify))
    assert_near(got, expected)
    assert calls == []


def test_layers_that_are_reordered_repeated_or_dropped(calls):
    def edit(model):
        first, second, _ = decoder(model).layers
        decoder(model).layers = nn.ModuleList([second, first, second])

    assert_train_alike(*make_twins("DeepSeek-V4", edit=edit))
    assert calls.take() not in ("", f"{APART} head")
