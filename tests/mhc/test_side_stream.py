"""`side_stream=`: the same bits, the next sublayer's input at once, and the mixes after a join."""

import ctypes
import weakref
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from slotmap import _C, mhc
from tests.mhc.cases import PRE_MIXES, assert_same_bits, capture, make_case, small
from tests.support.gpu import emulator

every_mix = pytest.mark.parametrize("form", PRE_MIXES)
STATIC = mhc.Config(static_inputs=True)
both_configs = pytest.mark.parametrize("config", [mhc.Config(), STATIC], ids=["default", "static"])


@pytest.fixture
def late(monkeypatch):
    """A side stream whose work comes long after the current stream's, and its join."""
    if not emulator:
        stream = torch.cuda.Stream()

        def stall():
            with torch.cuda.stream(stream):
                torch.cuda._sleep(200_000_000)

        return SimpleNamespace(
            stream=stream, stall=stall, join=lambda: torch.cuda.current_stream().wait_stream(stream)
        )

    stream, kept = torch.cpu.Stream(), []
    stream.cuda_stream, stream.device_index = 1, 0
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda tensor, _: kept.append(tensor))
    return SimpleNamespace(stream=stream, stall=lambda: None, join=emulator.join)


def copy_of(case):
    return replace(case, **{name: tensor.clone() for name, tensor in vars(case).items()})


@pytest.mark.gpu
@every_mix
@pytest.mark.parametrize("op", ["pre", "post_pre", "in place"])
@pytest.mark.parametrize(
    ("tokens", "hidden"),
    [
        pytest.param(9, 1088, marks=[pytest.mark.emulate, pytest.mark.sanitize]),
        (1, 4096),
        (64, 5120),
        (32, 7168),
    ],
)
@both_configs
def test_only_the_mixes_come_late_and_their_inputs_are_kept(late, tokens, hidden, op, form, config):
    def run(case, **options):
        if op == "pre":
            return case.pre(form, **options)
        return case.post_pre(form, out=case.residual if op == "in place" else None, **options)

    case = make_case(tokens, hidden)
    expected = run(copy_of(case))
    late.stall()
    got = run(copy_of(case), side_stream=late.stream, config=config)
    repeats_post = config.static_inputs and op == "post_pre" and tokens <= 32
    carried = "post forked" if repeats_post else "splitk forked"
    assert _C.mhc_last_plan() == ("reduce forked" if form == "own" else carried)
    at_once = got.layer_input.clone()
    # These would be given the memory of the copy and of the workspace, were it free.
    sizes = [*(tensor.nbytes // 4 for tensor in vars(case).values()), tokens * 800]
    spoilers = [case.fn.new_full([size], torch.nan) for size in sizes * 2]
    late.join()
    del spoilers
    assert_same_bits(at_once, expected.layer_input)
    assert_same_bits(got, expected)


@pytest.mark.gpu
@pytest.mark.emulate
@every_mix
@pytest.mark.parametrize("op", ["post_pre", "a first layer"])
@pytest.mark.parametrize("tokens", [3, 33])
def test_a_sublayer_may_overwrite_all_but_the_new_residual(late, tokens, op, form):
    def run(case, **options):
        if op == "post_pre":
            return case.post_pre(form, **options)
        case = replace(case, fn=case.fn[:, :128].contiguous(), residual=case.residual.clone())
        return case.pre(form, projection_input=case.x, **options)

    case = make_case(tokens, 128)
    expected = run(case)
    late.stall()
    got = run(case, side_stream=late.stream)
    for tensor in (*case.post_args, case.pre_mix, got.layer_input):
        tensor.fill_(torch.nan)
    late.join()
    for name in mhc.Coefficients._fields:
        assert_same_bits(getattr(got, name), getattr(expected, name))


def run_chain(case, form, length, side_stream, join, **options):
    """Each boundary makes a new residual."""
    for _ in range(length):
        new = case.post_pre(form, side_stream=side_stream, **options)
        case = replace(case, x=new.layer_input.tanh(), residual=new.residual, pre_mix=new.pre_mix)
        case = replace(case, post_mix=new.post_mix, comb_mix=new.comb_mix)
        join()
    return mhc.post(*case.post_args)


@pytest.mark.gpu
@pytest.mark.emulate
@every_mix
@both_configs
def test_a_call_that_is_given_the_mixes_joins_for_itself(late, form, config):
    case = make_case(3, 128)
    expected = run_chain(case, form, 3, None, lambda: None)
    late.stall()
    assert_same_bits(run_chain(case, form, 3, late.stream, lambda: None, config=config), expected)


@pytest.mark.gpu
@pytest.mark.emulate
@pytest.mark.parametrize("then", ["reads its mixes", "overwrites its residual", "forks again"])
def test_what_a_fork_reads_is_held_until_a_later_call_joins_it(late, then):
    case = make_case(3, 128)
    new = case.post_pre("carried", side_stream=late.stream)
    residual, mixes = weakref.ref(new.residual), (new.post_mix, new.comb_mix)
    del new
    case.post_pre()  # which has nothing to do with the fork
    assert residual() is not None
    late.join()
    if then == "reads its mixes":
        mhc.post(case.x, case.residual, *mixes)
    elif then == "overwrites its residual":
        mhc.post(*case.post_args, out=residual())
    else:
        case.post_pre(side_stream=late.stream)
        late.join()
    assert residual() is None


def count_capture_dependencies():
    """The nodes that the current stream's next would follow."""
    stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
    status, count = ctypes.byref(ctypes.c_int()), ctypes.c_size_t()
    get_info = ctypes.CDLL("libcuda.so.1").cuStreamGetCaptureInfo_v2
    nodes = ctypes.byref(ctypes.c_void_p())
    assert get_info(stream, status, None, None, nodes, ctypes.byref(count)) == 0
    return count.value


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "dependencies"), [(8, 2), (200, 1)])
def test_a_join_adds_an_edge_to_a_graph_only_after_a_fork(tokens, dependencies):
    case, side = make_case(tokens, 1024), torch.cuda.Stream(priority=-1)

    def two_boundaries():
        for _ in range(2):
            new = case.post_pre(side_stream=side)
            layer_input = new.layer_input + 0
            torch.cuda.current_stream().wait_stream(side)
            counts.append(count_capture_dependencies())
        return new._replace(layer_input=layer_input, comb_mix=new.comb_mix + 0)

    counts = []
    graph, got = capture(two_boundaries)
    graph.replay()
    assert counts == [dependencies] * 2
    assert_same_bits(got, case.post_pre())


@pytest.mark.gpu
@pytest.mark.emulate
@pytest.mark.skipif(not emulator, reason="needs the emulator")
def test_a_fork_is_joined_only_in_its_own_capture(late):
    def fork_in(capture_id):
        emulator.set_capture_id(capture_id)
        new = make_case(3, 128).post_pre("carried", side_stream=late.stream)
        late.join()
        return weakref.ref(new.residual)

    eager, first_graph, second_graph = map(fork_in, (0, 1, 2))
    assert eager() is not None and first_graph() is None
    fork_in(0)
    assert eager() is None and second_graph() is None


@pytest.mark.gpu
@pytest.mark.parametrize(("form", "tokens"), [("carried", 128), ("own", 64)])
@pytest.mark.parametrize("in_a_graph", [False, True])
def test_memory_does_not_grow_with_the_boundaries(form, tokens, in_a_graph):
    case, side = make_case(tokens, 5120), torch.cuda.Stream(priority=-1)  # never the capturing one
    expected = run_chain(case, form, 122, None, lambda: None)

    def chain():
        torch.cuda._sleep(100_000_000)  # so that the host runs ahead
        return run_chain(
            case, form, 122, side, lambda: torch.cuda.current_stream().wait_stream(side)
        )

    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    if in_a_graph:
        graph, got = capture(chain)
        graph.replay()
    else:
        got = chain()
    assert torch.cuda.memory_reserved() - before <= 50 * 2**20  # a residual is up to 5 MiB
    assert_same_bits(got, expected)


@pytest.mark.gpu
@pytest.mark.emulate
@pytest.mark.sanitize
@pytest.mark.parametrize("op", ["a first layer", "three streams"])
@both_configs
def test_a_call_that_is_not_fusable_forks_too(late, op, config):
    case = make_case(5, 1088, n=4 if op == "a first layer" else 3)

    def run(**options):
        if op == "three streams":
            return copy_of(case).post_pre("carried", **options)
        x, weights = case.x.clone(), (case.fn[:, :1088].clone(), case.scale, case.base)
        residual = x.unsqueeze(1).expand(-1, 4, -1)
        return mhc.pre(residual, *weights, pre_mix="first", projection_input=x, **options)

    expected = run()
    late.stall()
    got = run(side_stream=late.stream, config=config)
    forks_gemm = op == "three streams" or config.static_inputs
    assert _C.mhc_last_plan() == ("splitk forked" if forks_gemm else "reduce forked")
    spoilers = [torch.full_like(tensor, torch.nan) for tensor in (*vars(case).values(),) * 2]
    late.join()
    del spoilers
    assert_same_bits(got, expected)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("form", "tokens", "plan"),
    [
        small("own", 1, "reduce forked"),
        small("own", 128, "reduce forked"),
        small("own", 129, "splitk"),
        small("carried", 1, "splitk forked"),
        small("first", 128, "splitk forked"),
        small("carried", 129, "splitk"),
    ],
)
def test_which_calls_fork(late, form, tokens, plan):
    make_case(tokens, 128).post_pre(form, side_stream=late.stream)
    late.join()
    assert _C.mhc_last_plan() == plan


@pytest.mark.gpu
@pytest.mark.emulate
@pytest.mark.parametrize(
    ("form", "tokens", "plan"),
    [("carried", 1, "post forked"), ("first", 32, "post forked"), ("carried", 33, "splitk forked")],
)
def test_static_inputs_are_held_until_a_later_call_joins(late, form, tokens, plan):
    case = make_case(tokens, 128)
    given = copy_of(case)
    new = given.post_pre(form, side_stream=late.stream, config=STATIC)
    assert _C.mhc_last_plan() == plan
    inputs = [weakref.ref(tensor) for tensor in given.post_args]
    del given
    assert [tensor() is not None for tensor in inputs] == [plan == "post forked"] * 4
    late.join()
    mhc.post(case.x, case.residual, new.post_mix, new.comb_mix)
    assert not any(tensor() is not None for tensor in inputs)


@pytest.mark.gpu
@pytest.mark.emulate
def test_an_out_that_takes_a_copy_leaves_the_side_stream_no_work(late):
    case = make_case(3, 128)
    expected = case.post_pre("carried")
    case.residual = torch.stack([case.residual] * 2, -1)[..., 0]
    got = case.post_pre("carried", out=case.residual, side_stream=late.stream)
    assert _C.mhc_last_plan() == "splitk"
    assert_same_bits(got, expected)


@pytest.mark.gpu
@every_mix
@pytest.mark.parametrize("tokens", [0, 8, 100, 300])
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_chain_in_a_graph_may_always_join(tokens, form):
    case, side = make_case(tokens, 4096), torch.cuda.Stream()

    def chain(side_stream):
        link = copy_of(case)
        for _ in range(4):
            new = link.post_pre(form, out=link.residual, side_stream=side_stream)
            link = replace(link, x=new.layer_input.tanh(), pre_mix=new.pre_mix)
            link = replace(link, post_mix=new.post_mix, comb_mix=new.comb_mix)
            if side_stream:
                torch.cuda.current_stream().wait_stream(side_stream)
        return new

    graph, replayed = capture(lambda: chain(side))
    for _ in range(20):
        case.x.normal_()
        graph.replay()
        assert_same_bits(replayed, chain(None))


def test_where_torch_must_see_the_call_one_stream_does_it_all(device):
    case = make_case(3, 128, device=device)
    side = torch.cuda.Stream() if device.type == "cuda" else torch.cpu.Stream()
    expected = case.post_pre()
    case.fn.requires_grad_()
    got = case.post_pre(side_stream=side)
    assert got.comb_mix.requires_grad
    assert_same_bits(got, expected)


def test_what_is_no_stream_is_refused(device):
    case = make_case(3, 128, device=device)
    with pytest.raises(TypeError, match=r"side_stream must be a torch\.cuda\.Stream, got int"):
        mhc.pre(case.residual, *case.weights, side_stream=0)


@pytest.mark.gpu
@pytest.mark.emulate
def test_a_stream_of_another_device_is_refused():
    with pytest.raises(ValueError, match=r"side_stream must be a torch\.cuda\.Stream on cuda:0"):
        make_case(3, 128).pre(side_stream=torch.cpu.Stream())
