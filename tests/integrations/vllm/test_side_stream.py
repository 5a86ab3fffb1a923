"""Where the plugin forks in vLLM's own decoder layers, and that it always joins in time."""

import importlib
import threading
import weakref

import pytest
import torch

from slotmap import reference
from slotmap.integrations.vllm import _side_stream
from tests.integrations.vllm import layers
from tests.integrations.vllm import source as vllm_source
from tests.integrations.vllm.layers import HIDDEN, ODD_CONFIG, TOLERANCE, activations
from tests.integrations.vllm.source import GraphMode
from tests.support.decoder import assert_near
from tests.support.late_streams import POOLED_STREAMS, late_streams

BOUNDARIES = 4  # of two layers
TOKENS = 17


@pytest.fixture(autouse=True)
def step():
    with vllm_source.imported("mhc") as step:
        yield step


@pytest.fixture
def graphs(step, device, monkeypatch):
    _side_stream._own_stream.cache_clear()
    yield late_streams(device, monkeypatch)
    _side_stream._own_stream.cache_clear()


def v4_stack(device):
    return [layers.v4_layer(HIDDEN, device, ODD_CONFIG) for _ in range(2)]


def glm_stack(device):
    return [layers.glm_layer(HIDDEN, device, ODD_CONFIG, index) for index in range(2)]


def count_v4_forks(graphs, device, tokens=TOKENS):
    stack, x = v4_stack(device), activations(device, tokens)
    got = graphs.capture(lambda: layers.run_v4(stack, x))
    assert_near(got, layers.run_reference(stack, x)[0], TOLERANCE)
    return len(graphs.forks)


@pytest.mark.parametrize("reuse_residual", [False, True])
@pytest.mark.parametrize(
    "shape", [(TOKENS,), (TOKENS, 4)], ids=["embedding", "later stage or draft"]
)
def test_v4_forks_at_each_boundary_and_keeps_its_bits(shape, reuse_residual, graphs, device):
    stack, x = v4_stack(device), activations(device, *shape)
    got = graphs.capture(lambda: layers.run_v4(stack, x, reuse_residual))
    assert len(graphs.forks) == BOUNDARIES
    assert torch.equal(got, layers.run_v4(stack, x, reuse_residual))


def test_glm_forks_at_each_boundary_and_keeps_its_bits(graphs, device):
    stack, x = glm_stack(device), activations(device, TOKENS)
    got = graphs.capture(lambda: layers.run_glm(stack, x))
    assert len(graphs.forks) == BOUNDARIES
    assert torch.equal(got, layers.run_glm(stack, x))


@pytest.mark.parametrize(
    "state",
    [
        {"cudagraph_runtime_mode": GraphMode.PIECEWISE},
        {"cudagraph_runtime_mode": GraphMode.NONE},
        {"has_context": False},
        {"has_micro_batches": True},
    ],
    ids=["piecewise", "breakable", "no context", "micro-batches"],
)
def test_nothing_forks_where_it_is_not_safe(state, step, graphs, device):
    vars(step).update(state)
    assert count_v4_forks(graphs, device) == 0


def test_nothing_forks_where_it_is_not_faster(graphs, device):
    forks = [count_v4_forks(graphs, device, tokens) for tokens in (1, 128, 129)]
    assert forks == [BOUNDARIES, BOUNDARIES, 0]
    assert not _side_stream.is_faster(TOKENS)  # outside a capture


@pytest.mark.parametrize(("tokens", "forks"), [(128, BOUNDARIES), (129, 0)])
def test_a_carried_mix_forks_in_a_larger_batch(tokens, forks, graphs, v41_stack, device):
    stack, x = v41_stack(), activations(device, tokens)
    layers.check_v41(graphs.capture(lambda: layers.run_v41(stack, x)), stack, x)
    assert len(graphs.forks) == forks


def test_a_layer_has_joined_when_it_returns(graphs, device):
    """A pipeline stage of GLM drops the mixes, and any caller may read them."""
    [layer, _], x = glm_stack(device), activations(device, TOKENS)

    def run():
        return [mix.clone() for mix in layer.forward(x[:, 0], x)[2:]]

    got = graphs.capture(run)
    assert len(graphs.forks) == 2
    assert all(map(torch.equal, got, run()))


def test_a_layer_that_raises_has_joined_too(graphs, device):
    stack, x = v4_stack(device), activations(device, TOKENS)
    stack[0].attn = None

    def run():
        with pytest.raises(TypeError, match="not callable"):
            layers.run_v4(stack, x)

    graphs.capture(run)
    assert len(graphs.forks) == 1
    assert _side_stream.choose(x) is None


@pytest.mark.parametrize("is_offered", [False, True])
def test_a_fork_holds_a_tensor_until_its_join_and_no_longer(is_offered, graphs, device):
    x, offered, is_alive = activations(device, TOKENS), torch.cuda.Stream(), []

    def forward(_):
        if side := _side_stream.choose(x, offered if is_offered else None):
            side.wait_stream(torch.cuda.current_stream())
            _side_stream.keep(tensor := x.clone(), side)
            tensor = weakref.ref(tensor)
            is_alive.append(tensor() is not None)
            _side_stream.join()
            is_alive.append(tensor() is not None)

    graphs.capture(lambda: _side_stream.fork_within(forward, None))
    assert is_alive == [True, False]


@pytest.mark.gpu
@pytest.mark.parametrize("device", [torch.device("cuda")])
@pytest.mark.parametrize(("tokens", "is_offered"), [(5, True), (TOKENS, False), (128, False)])
def test_a_graph_may_reuse_what_a_fork_has_read(
    tokens, is_offered, graphs, v41_stack, device, monkeypatch
):
    stack = v41_stack(stream=torch.cuda.Stream() if is_offered else None)
    x, recorded = activations(device, tokens), []
    record = torch.Tensor.record_stream

    def watch(tensor, stream):
        recorded.append(tensor.shape)
        record(tensor, stream)

    monkeypatch.setattr(torch.Tensor, "record_stream", watch)
    got = graphs.capture(lambda: (recorded.clear(), layers.run_v41(stack, x))[1])
    layers.check_v41(got, stack, x)
    assert len(graphs.forks) == BOUNDARIES
    assert (tokens, 4, HIDDEN) not in recorded


@pytest.mark.gpu
def test_the_plugins_stream_is_never_the_current_one():
    current = torch.cuda.Stream()
    for _ in range(POOLED_STREAMS):
        _side_stream._own_stream.cache_clear()
        assert _side_stream._own_stream(current) != current


@pytest.mark.filterwarnings("ignore:Dynamo detected a call to a `functools.lru_cache`")
def test_glms_layers_compile_whole():
    torch.compiler.reset()
    stack, x = glm_stack("cpu"), activations("cpu", TOKENS)
    compiled = torch.compile(layers.run_glm, backend="aot_eager", fullgraph=True)
    assert torch.equal(compiled(stack, x), layers.run_glm(stack, x))


def test_code_that_walks_the_layers_for_itself_gets_no_fork(graphs, device):
    """GLM's specialized decode does, and hands the mixes to its fused all-reduce."""
    [layer, _], x = glm_stack(device), activations(device, TOKENS, 4)
    graphs.capture(lambda: layer.hc_pre(x, layer.hc_ffn_fn, layer.hc_ffn_scale, layer.hc_ffn_base))
    assert graphs.forks == []


@pytest.mark.parametrize("device", [torch.device("cpu")])
def test_one_threads_layer_lets_no_other_thread_fork(graphs, device):
    stack, x, chosen = v4_stack(device), activations(device, TOKENS), []

    def attention(positions, x, scaling):
        thread = threading.Thread(target=lambda: chosen.append(_side_stream.choose(x)))
        thread.start()
        thread.join()
        return x

    stack[0].attn = attention
    graphs.capture(lambda: layers.run_v4(stack, x))
    assert (chosen, len(graphs.forks)) == ([None], BOUNDARIES)


def test_glms_mega_kernel_reads_finished_mixes(graphs, device, monkeypatch):
    def mega(x, residual, post, comb, fn, fn_split, scale, base, *rest):
        new = reference.post_pre(
            x, residual, post, comb, fn, scale, base, norm_weight=rest[-2], config=ODD_CONFIG
        )
        return new.residual, new.post_mix[..., None], new.comb_mix, new.layer_input

    monkeypatch.setattr(torch.ops.vllm, "mhc_fused_post_pre_flashinfer_mega", mega, raising=False)
    stack, x = glm_stack(device), activations(device, TOKENS)
    for layer in stack:
        vars(layer).update(
            use_mega_mhc=True, mega_mhc_min_tokens=TOKENS, hc_attn_fn_split=x, hc_ffn_fn_split=x
        )
    got = graphs.capture(lambda: layers.run_glm(stack, x))
    assert len(graphs.forks) == 1
    assert_near(got, layers.run_reference(stack, x)[0].mean(1), TOLERANCE)


@pytest.mark.parametrize("ranks", [None, layers.TwoRanks])
def test_v41_takes_the_stream_that_vllm_offers(ranks, graphs, v41_stack, device):
    side, ranks, x = torch.cuda.Stream(), ranks and ranks(), activations(device, 5)
    stack = v41_stack(ranks, defers=True, stream=side)
    layers.check_v41(graphs.capture(lambda: layers.run_v41(stack, x)), stack, x)
    assert graphs.forks == [side] * BOUNDARIES
    assert not ranks or ranks.reductions[-4:] == ["fused", "moe", "fused", "plain"]


def test_vllm_may_join_a_stream_that_was_declined(graphs, v41_stack, device, monkeypatch):
    monkeypatch.setattr("slotmap._C.MHC_MAX_FORKED_TOKENS", TOKENS - 1)
    stack, x = v41_stack(stream=torch.cuda.Stream()), activations(device, TOKENS)
    layers.check_v41(graphs.capture(lambda: layers.run_v41(stack, x)), stack, x)
    assert graphs.forks == []


@pytest.mark.parametrize("ranks", [None, layers.TwoRanks])
def test_v41_forks_in_a_batch_too_large_for_vllms_stream(ranks, graphs, v41_stack, device):
    side, x = torch.cuda.Stream(), activations(device, 49)
    stack = v41_stack(ranks and ranks(), stream=side)
    layers.check_v41(graphs.capture(lambda: layers.run_v41(stack, x)), stack, x)
    assert len(graphs.forks) == BOUNDARIES


@pytest.mark.usefixtures("without_triton")
def test_v41s_mega_kernel_reads_finished_mixes(graphs, device, monkeypatch):
    def mega(x, residual, pre_mix, post, comb, fn, scale, base, *rest):
        options = {"pre_mix": pre_mix, "norm_weight": rest[-2], "config": ODD_CONFIG}
        new = reference.post_pre(x, residual, post, comb, fn, scale, base, **options)
        return new.residual, new.post_mix[..., None], new.comb_mix, new.layer_input, new.pre_mix

    ops = importlib.import_module(vllm_source.V41_OPS)
    ops.ampere_mhc_max_tokens = lambda: 0
    ops.can_use_mega_mhc = lambda x, residual, pre_mix, gain, wants_mean: not wants_mean
    ops.mhc_shifted_post_pre_deep_gemm = mega
    stack = [layers.v41_layer(HIDDEN, device, ODD_CONFIG) for _ in range(2)]
    x = activations(device, TOKENS)
    layers.check_v41(graphs.capture(lambda: layers.run_v41(stack, x)), stack, x)
    assert len(graphs.forks) == 2
