"""`HyperConnection` and `HyperHead`, in a model that is written in the obvious way."""

import copy
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import distribute_module, distribute_tensor
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from slotmap import mhc, reference
from slotmap.mhc._limits import DTYPES, MAX_HIDDEN, MAX_STREAMS
from tests.mhc.cases import assert_same_bits
from tests.support.gloo import OVER_TOKENS, run_on_two_processes

CONFIG = mhc.Config(0.1, 0.02, 0.003, 1.5, 2, 0.4)  # so that a constant that is dropped shows
HIDDEN = 1024  # the narrowest that the tuned kernels take
FORMS = {"V4": {}, "V4.1": {"pre_mix": "carried"}, "HY-V4": {"comb": False}}
every_form = pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)


class Block(nn.Module):
    def __init__(self, *sizes, **options):
        super().__init__()
        self.connections = nn.ModuleList(mhc.HyperConnection(*sizes, **options) for _ in range(2))
        self.sublayers = nn.ModuleList(
            nn.Sequential(nn.Linear(sizes[0], 16), nn.Tanh(), nn.Linear(16, sizes[0]))
            for _ in range(2)
        )
        self.gains = nn.Parameter(torch.rand(2, sizes[0]) + 0.5)

    def forward(self, x, *streams):
        for i, (hc, sublayer) in enumerate(zip(self.connections, self.sublayers, strict=True)):
            x, *streams = hc(x, *streams, norm_weight=self.gains[i])
            x = sublayer(x)
        return x, *streams


class Model(nn.Module):
    def __init__(self, hidden=HIDDEN, num_streams=4, comb=True, **options):
        super().__init__()
        self.embedding = nn.Embedding(50, hidden)
        self.blocks = nn.ModuleList(
            Block(hidden, num_streams, comb=comb, **options) for _ in range(2)
        )
        self.head = mhc.HyperHead(hidden, num_streams, **options)
        self.gain = nn.Parameter(torch.rand(hidden) + 0.5)

    def forward(self, ids, call=lambda block, *state: block(*state)):
        state = (self.embedding(ids),)
        for block in self.blocks:
            state = call(block, *state)
        return self.head(*state, norm_weight=self.gain)


def mixers(model):
    return [m for m in model.modules() if isinstance(m, mhc.HyperConnection | mhc.HyperHead)]


def trained_model(device="cpu", num_streams=4, **form):
    """One whose mixes depend on the tokens, and whose streams are far apart."""
    model = Model(num_streams=num_streams, config=CONFIG, **form)
    for mixer in filter(nn.Module.state_dict, mixers(model)):
        nn.init.uniform_(mixer.scale, 0.5, 1.5)
        nn.init.normal_(mixer.base)
    return model.to(device)


def make_ids(device="cpu", tokens=9):
    return torch.randint(50, (4, tokens), device=device)


def textbook(model, ids):
    """The same model, as `pre`, a sublayer and `post` in turn."""
    residual = torch.stack([model.embedding(ids)] * model.head.num_streams, -2)
    is_carried = model.head.pre_mix == "carried"
    pre_mix = "first" if is_carried else "own"
    for block in model.blocks:
        for hc, sublayer, gain in zip(block.connections, block.sublayers, block.gains, strict=True):
            weights = hc.fn, hc.scale, hc.base
            step = reference.pre(
                residual, *weights, pre_mix=pre_mix, norm_weight=gain, config=CONFIG
            )
            residual = reference.post(sublayer(step[0]), residual, step.post_mix, step.comb_mix)
            pre_mix = step.pre_mix if is_carried else "own"
    if is_carried:
        return reference.collapse(residual, pre_mix, norm_weight=model.gain, config=CONFIG)
    weights = model.head.fn, model.head.scale, model.head.base
    return reference.head(residual, *weights, norm_weight=model.gain, config=CONFIG)


def differentiate(model, output):
    model.zero_grad()
    output.float().sin().sum(-1).mean().backward()
    return {"output": output.detach()} | {key: p.grad for key, p in model.named_parameters()}


def exact(model, ids):
    wide = copy.deepcopy(model).double()
    return differentiate(wide, textbook(wide, ids))


def distance(got, expected):
    return ((got.double() - expected).norm() / expected.norm()).item()


def assert_near(got, expected, tolerance=1e-3):
    assert got.keys() == expected.keys()
    distances = {key: distance(got[key], value) for key, value in expected.items()}
    assert {key: value for key, value in distances.items() if not value < tolerance} == {}


def assert_near_in_bf16(got, expected):
    """`scale` and `base` are a few sums that cancel, so each kind is judged as one vector."""

    def by_kind(results):
        kinds = {key.rpartition(".")[2] for key in results}
        return {
            kind: torch.cat(
                [v.flatten() for k, v in results.items() if k.rpartition(".")[2] == kind]
            )
            for kind in kinds
        }

    assert_near(by_kind(got), by_kind(expected), 0.06)


@pytest.mark.parametrize("num_streams", [2, 4, 8])
def test_results_and_gradients_are_the_textbooks(num_streams, mhc_device):
    model, ids = trained_model(mhc_device, num_streams), make_ids(mhc_device)
    assert_near(differentiate(model, model(ids)), exact(model, ids))


@pytest.mark.emulate
@every_form
def test_each_form_is_the_textbooks(form, mhc_device):
    model, ids = trained_model(mhc_device, **form), make_ids(mhc_device, tokens=3)
    assert_near(differentiate(model, model(ids)), exact(model, ids))


def test_each_form_has_its_own_parameters_and_streams():
    def shapes(module):
        return [list(parameter.shape) for parameter in module.parameters()]

    plain = mhc.HyperConnection(8, comb=False)
    assert shapes(plain) == [[8, 32], [2], [8]]
    assert plain(torch.randn(5, 8))[3:] == (None,)
    *_, pre_mix = streams = mhc.HyperConnection(8, pre_mix="carried")(torch.randn(5, 8))
    assert (len(streams), pre_mix.shape) == (5, (5, 4))
    head = mhc.HyperHead(8, pre_mix="carried")
    head.reset_parameters()
    assert shapes(head) == []


@every_form
def test_a_model_that_is_cut_into_stages_keeps_its_bits(form, device):
    def finish(block, *state):
        x, *streams = block(*state)
        return None, mhc.post(x, *streams[:3]), *streams[3:]

    model, ids = trained_model(device, **form), make_ids(device)
    output = model(ids, finish)
    assert torch.equal(output, model(ids))
    assert_near(differentiate(model, output), exact(model, ids))


@every_form
def test_every_boundary_is_fused(form):
    model, ids = trained_model(**form), make_ids()
    program = torch.export.export(model, (ids,))
    assert torch.equal(program.module()(ids), model(ids))
    targets = [str(node.target).split(".") for node in program.graph.nodes]
    ops = [target[1].removeprefix("mhc_") for target in targets if target[0] == "slotmap"]
    assert ops == ["post_pre"] * 4 + ["post_collapse" if "pre_mix" in form else "post_head"]


@pytest.mark.emulate
@every_form
@pytest.mark.parametrize(("n", "hidden"), [(4, HIDDEN), (3, 37)])
def test_both_ends_have_the_bits_of_a_copy_and_of_two_calls(form, n, hidden, mhc_device):
    model = Model(hidden, n, config=CONFIG, **form).to(mhc_device, torch.bfloat16)
    first, head = model.blocks[0].connections[0], model.head
    x = torch.randn(9, hidden, device=mhc_device).bfloat16()
    x[0, :2] = torch.tensor([0.0, -0.0])
    copies, pre_mix = torch.stack([x] * n, -2), "first" if "pre_mix" in form else "own"
    step = mhc.pre(copies, first.fn, first.scale, first.base, pre_mix=pre_mix, config=CONFIG)
    x, *streams = first(x)
    assert_same_bits((x, *streams[:3]), (step.layer_input, copies, step.post_mix, step.comb_mix))
    expected = head(None, mhc.post(x, *streams[:3]), *streams[3:], norm_weight=model.gain)
    assert_same_bits(head(x, *streams, norm_weight=model.gain), expected)


@every_form
def test_the_first_module_keeps_no_copy_of_the_embedding_for_each_stream(form):
    hc, x, saved = mhc.HyperConnection(64, **form), torch.randn(5, 64, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        hc(x)
    sizes = [t.untyped_storage().nbytes() for t in saved if t.shape[0] == len(x)]
    assert max(sizes) == x.nbytes


@pytest.mark.parametrize("num_streams", [1, 2, 4, 8])
@pytest.mark.parametrize("post_multiplier", [1.0, 2.0, 3.0])
@every_form
def test_a_fresh_model_is_nearly_a_plain_residual_network(num_streams, post_multiplier, form):
    config, ids = mhc.Config(post_multiplier=post_multiplier), make_ids()
    model = Model(num_streams=num_streams, config=config, **form)
    x = embedded = model.embedding(ids)
    state = (x,)
    for block in model.blocks:
        state = block(*state)
        for sublayer, gain in zip(block.sublayers, block.gains, strict=True):
            x = x + sublayer(nn.functional.rms_norm(x, [HIDDEN], gain))
    assert distance(model.head(*state), x) < 0.015 < 0.2 < distance(embedded, x)


def test_a_fresh_models_streams_come_apart_in_training():
    """Equal streams with equal weights would stay equal for good."""

    def spread():
        _, residual, *_ = model.blocks[1](*model.blocks[0](model.embedding(ids)))
        return distance(residual[..., 0, :], residual[..., 1, :])

    model, ids = Model(64), make_ids()
    optimizer, at_first = torch.optim.Adam(model.parameters(), 1e-2), spread()
    for _ in range(20):
        differentiate(model, model(ids))
        optimizer.step()
    assert spread() > 5 * at_first > 1e-3


@pytest.mark.parametrize("use_reentrant", [True, False])
@every_form
def test_checkpointing(use_reentrant, form, device):
    model, ids = trained_model(device, **form), make_ids(device)
    output = model(ids, lambda *call: checkpoint(*call, use_reentrant=use_reentrant))
    assert_near(differentiate(model, output), exact(model, ids))


def test_one_compile_without_a_break_serves_every_length(device):
    def checkpoint_the_last(block, *state):
        return checkpoint(block, *state, use_reentrant=False) if len(state) > 1 else block(*state)

    def run(ids):
        return model(ids, checkpoint_the_last)

    model, backend = trained_model(device), "inductor" if device.type == "cuda" else "aot_eager"
    for block in model.blocks:  # tracing each backward pass is slow
        del block.connections[1], block.sublayers[1]
        block.gains = nn.Parameter(block.gains[:1].detach())
    torch.compiler.reset()
    compiled = torch.compile(run, backend=backend, fullgraph=True)
    for tokens, stance in [(9, "default"), (13, "fail_on_recompile")]:
        ids = make_ids(device, tokens)
        torch._dynamo.mark_dynamic(ids, 1)
        with torch.compiler.set_stance(stance):
            output = compiled(ids)
        assert_near(differentiate(model, output), exact(model, ids))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_under_autocast_the_streams_keep_the_embeddings_dtype(dtype, device):
    model, ids = trained_model(device), make_ids(device)
    expected = exact(model, ids)
    model.embedding.register_forward_hook(lambda _, args, embedded: embedded.to(dtype))
    with torch.autocast(device.type, torch.bfloat16):
        output = model(ids)
    assert output.dtype == dtype
    assert_near_in_bf16(differentiate(model, output), expected)


def test_a_model_in_bf16(mhc_device):
    model, ids = trained_model(mhc_device).to(torch.bfloat16), make_ids(mhc_device)
    got = differentiate(model, model(ids))
    assert {value.dtype for value in got.values()} == {torch.bfloat16}
    assert_near_in_bf16(got, exact(model, ids))


@pytest.mark.parametrize("cls", [mhc.HyperConnection, mhc.HyperHead])
def test_built_on_the_meta_device_it_resets_to_a_fresh_one(cls, device):
    with torch.device("meta"):
        by_context = cls(64, dtype=torch.bfloat16)
    for module in (by_context, cls(64, device="meta", dtype=torch.bfloat16)):
        assert module.fn.is_meta
        for weight in module.to_empty(device=device).parameters():
            nn.init.constant_(weight, torch.nan)
        torch.manual_seed(1)
        module.reset_parameters()
        torch.manual_seed(1)
        fresh = cls(64, device=device, dtype=torch.bfloat16)
        torch.testing.assert_close(module.state_dict(), fresh.state_dict(), rtol=0, atol=0)


def test_a_model_runs_on_the_meta_device_with_the_flops_of_a_real_one():
    def run(device):
        model, ids = Model(64).to(device), make_ids(device)
        with FlopCounterMode(display=False) as counter:
            found = differentiate(model, model(ids))
        return counter.get_total_flops(), {key: value.shape for key, value in found.items()}

    assert run("meta") == run("cpu")


def test_one_stream_starts_as_a_copy_of_the_embedding():
    x = torch.randn(3, 8)
    before = x.clone()
    with torch.no_grad():
        output, residual, *mixes = mhc.HyperConnection(8, 1)(x)
        mhc.post(output, residual, *mixes, out=residual)
    assert torch.equal(x, before)


def test_a_cast_comb_is_moved_no_further_than_its_rounding():
    """Its sums need not be near 1: a caller may make a comb of its own."""
    x, residual, post_mix = torch.randn(5, 8), torch.randn(5, 4, 8), torch.rand(5, 4)
    comb_mix = torch.rand(5, 4, 4).bfloat16()
    _, got, *_ = mhc.HyperConnection(8)(x, residual, post_mix, comb_mix)
    assert distance(got, reference.post(x, residual, post_mix, comb_mix.float())) < 2**-7


def test_transformers_weights_load_and_mean_the_same():
    from transformers.models.deepseek_v4 import modeling_deepseek_v4 as deepseek

    theirs = deepseek.DeepseekV4HyperConnection(deepseek.DeepseekV4Config(hidden_size=64))
    for weight in theirs.parameters():
        nn.init.normal_(weight, std=weight.shape[-1] ** -0.5)
    ours = mhc.HyperConnection(64)
    ours.load_state_dict(theirs.state_dict())
    _, *streams = ours(torch.randn(2, 5, 64))
    layer_input, residual, post_mix, comb_mix = ours(torch.randn(2, 5, 64), *streams)
    torch.testing.assert_close((post_mix, comb_mix, layer_input), theirs(residual))
    shapes = {key: list(value.shape) for key, value in mhc.HyperHead(64).state_dict().items()}
    assert shapes == {"fn": [4, 256], "scale": [1], "base": [4]}


def test_a_pickle_names_the_public_module():
    model, ids = trained_model(), make_ids()
    stored = pickle.dumps(model)
    assert b"slotmap.mhc" in stored and b"slotmap.mhc." not in stored
    assert torch.equal(pickle.loads(stored)(ids), model(ids))


def test_repr():
    assert repr(mhc.HyperHead(np.int64(64), 2)) == "HyperHead(64, num_streams=2)"
    assert repr(mhc.HyperConnection(8, config=CONFIG)).endswith(f"4, config={CONFIG})")
    other = mhc.HyperConnection(8, pre_mix="carried", comb=False)
    assert repr(other) == "HyperConnection(8, num_streams=4, pre_mix='carried', comb=False)"


@pytest.mark.parametrize("cls", [mhc.HyperConnection, mhc.HyperHead])
def test_bad_sizes_and_configs_are_named(cls):
    for arguments, error, message in [
        ({"hidden_size": 0}, ValueError, "hidden_size must be from 1 to 65536, got 0"),
        ({"hidden_size": 64.0}, TypeError, "hidden_size must be an int, got float"),
        ({"num_streams": 9}, ValueError, "num_streams must be from 1 to 8, got 9"),
        ({"num_streams": True}, TypeError, "num_streams must be an int, got bool"),
        ({"pre_mix": "first"}, ValueError, "pre_mix must be 'own' or 'carried', got 'first'"),
        ({"pre_mix": torch.ones(4)}, TypeError, "pre_mix must be a str, got Tensor"),
        ({"config": {}}, TypeError, "config must be an mhc.Config, got dict"),
        ({"dtype": torch.float64}, TypeError, "dtype must be .* or float32, got torch.float64"),
    ]:
        with pytest.raises(error, match=f"mhc.{cls.__name__}: {message}"):
            cls(**{"hidden_size": 64} | arguments)


def test_the_limits_are_the_functions_own():
    for streams, hidden in [(MAX_STREAMS, 1), (1, MAX_HIDDEN)]:
        for dtype in DTYPES:
            x = torch.ones(1, hidden, dtype=dtype)
            assert mhc.HyperConnection(hidden, streams, dtype=dtype)(x)[0].shape == x.shape
    for streams, hidden in [(MAX_STREAMS + 1, 1), (1, MAX_HIDDEN + 1)]:
        with pytest.raises(ValueError, match="residual must"):
            mhc.collapse(torch.ones(1, streams, hidden), "first")


def test_bad_calls_are_named():
    hc, head = mhc.HyperConnection(64), mhc.HyperHead(64)
    x, *streams = hc(torch.randn(5, 64))
    for module in (hc, head):
        with pytest.raises(TypeError, match=r"passed as \*streams, got \(list\)"):
            module(x, streams)
        with pytest.raises(TypeError, match=r"x None .* be \(residual\), .* got \(Tensor, Tensor,"):
            module(None, *streams)
        with pytest.raises(TypeError, match=r"post_mix must be a torch\.Tensor, got NoneType"):
            module(x, streams[0], None, streams[2])
        carried = type(module)(64, pre_mix="carried")
        for call in [(x, *streams), (x, *streams, "own"), (None, streams[0])]:
            with pytest.raises(TypeError, match=r"'carried', streams must be \(.*, pre_mix\)"):
                carried(*call)
    with pytest.raises(TypeError, match="comb_mix must be a tensor, as fn has rows for one"):
        hc(x, *streams[:2], None)
    with pytest.raises(TypeError, match="comb_mix must be None, as fn has no rows for one"):
        mhc.HyperConnection(64, comb=False)(x, *streams)
    with pytest.raises(TypeError, match="comb must be a bool, got NoneType"):
        mhc.HyperConnection(64, comb=None)
    with pytest.raises(TypeError, match=r"mhc.HyperHead: .* streams must .* got \(\)"):
        head(x)
    with pytest.raises(TypeError, match="x must be a tensor, got tuple"):
        hc((x, *streams))
    with pytest.raises(ValueError, match=r"x must have shape \[\.\.\., 64\], got \[5, 63\]"):
        hc(x[:, 1:])


def shard(model, modules, mesh, **options):
    for module in (*modules, model):
        fully_shard(module, mesh=mesh, **options)
    return model


def check_fsdp(mesh):
    model, ids, rank = trained_model(), make_ids(), mesh.get_rank()
    expected = exact(model, ids)
    expected["output"] = expected["output"].chunk(2)[rank]

    def run(modules_of, *call, **options):
        sharded = copy.deepcopy(model)
        shard(sharded, modules_of(sharded), mesh, **options)
        got = differentiate(sharded, sharded(ids.chunk(2)[rank], *call))
        return {
            key: value if key == "output" else value.full_tensor() for key, value in got.items()
        }

    assert_near(run(lambda m: m.blocks), expected)
    assert_near(run(lambda m: (*mixers(m), *m.blocks)), expected)
    assert_near(run(lambda m: m.blocks, lambda *c: checkpoint(*c, use_reentrant=False)), expected)
    for cast in (True, False):
        policy = MixedPrecisionPolicy(torch.bfloat16, cast_forward_inputs=cast)
        assert_near_in_bf16(run(lambda m: m.blocks, mp_policy=policy), expected)

    with torch.device("meta"):
        blank = Model()
    shard(blank, blank.blocks, mesh).to_empty(device="cpu")
    for mixer, fresh in zip(mixers(blank), mixers(Model()), strict=True):
        mixer.reset_parameters()
        assert torch.equal(mixer.base.full_tensor(), fresh.base)
        assert torch.equal(mixer.scale.full_tensor(), fresh.scale)
        assert 0.9 < mixer.fn.full_tensor().std() / fresh.fn.std() < 1.1


class Sublayer(nn.Module):
    def __init__(self, hidden, config):
        super().__init__()
        self.connection = mhc.HyperConnection(hidden, config=config)

    def forward(self, x, *streams):
        x, *streams = self.connection(x, *streams)
        return x.flip(-1).tanh() / 16, *streams


def check_a_deep_model_under_fsdps_default_cast(mesh):
    """A fresh model has one comb for all tokens and blocks, so its rounding would compound."""
    x = torch.randn(16, 64).bfloat16()

    def run(blocks, *state):
        for block in blocks:
            state = block(*state)
        return state[1].detach()

    for config in (mhc.Config(), mhc.Config(transpose_comb=True)):
        blocks = [Sublayer(64, config) for _ in range(61)]
        expected, got = run(blocks, x.float()), {}
        for cast in (True, False):
            policy = MixedPrecisionPolicy(torch.bfloat16, cast_forward_inputs=cast)
            sharded = [fully_shard(b, mesh=mesh, mp_policy=policy) for b in copy.deepcopy(blocks)]
            with torch.no_grad():
                got[cast] = run(sharded, x)
        assert abs(got[True].float().norm() / got[False].float().norm() - 1) < 0.002
        assert distance(got[True], expected) < 1.1 * distance(got[False], expected) < 0.02


def check_sequence_parallelism(mesh, **form):
    model, ids = trained_model(**form), make_ids(tokens=8)
    expected = exact(model, ids)
    output = distribute_module(model, mesh)(distribute_tensor(ids, mesh, [OVER_TOKENS]))
    assert output.placements == (OVER_TOKENS,)
    got = differentiate(model, output)
    assert_near({key: value.full_tensor() for key, value in got.items()}, expected)


def check_all(mesh):
    check_fsdp(mesh)
    check_a_deep_model_under_fsdps_default_cast(mesh)
    for form in FORMS.values():
        check_sequence_parallelism(mesh, **form)


def test_fsdp2_and_dtensor_on_two_processes():
    run_on_two_processes(check_all)
