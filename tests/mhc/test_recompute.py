"""mhc.recompute_residuals: the gradients keep their bits, and the residuals are really gone."""

import copy
import gc
import logging
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import checkpoint

from slotmap import _torch, mhc
from slotmap.mhc import _recompute
from slotmap.mhc._seam import pre_with_residual
from tests.mhc.calls import assert_same_bits, gradients
from tests.mhc.cases import capture, make_case
from tests.support.gloo import run_on_two_processes
from tests.support.gpu import GPU

emulate = pytest.mark.emulate


@pytest.fixture(autouse=True)
def _no_collector():
    """A residual that only the cycle collector frees is freed too late."""
    gc.disable()
    yield
    gc.enable()


@pytest.fixture(autouse=True)
def _nothing_logged_yet(monkeypatch):
    monkeypatch.setattr(_recompute, "_logged", set())


class Storages(list):
    def watch(self, tensor):
        self.append(weakref.ref(tensor.untyped_storage()))
        return tensor

    def alive(self):
        return [index for index, storage in enumerate(self) if storage() is not None]


@pytest.fixture
def replays(monkeypatch):
    made, run = Storages(), _recompute.run_posts

    def watched(calls):
        run([(arguments, made.watch(out)) for arguments, out in calls])

    monkeypatch.setattr(_recompute, "run_posts", watched)
    return made


class Chain:
    """Sublayers between boundaries in one of the forms that trainers use."""

    def __init__(self, form="fused", device="cpu", dtype=torch.float32, comb=True):
        case = make_case(6, 64, 4, dtype, device)
        self.case, self.form = case if comb else case.without_comb(), form
        self.inputs = [t.requires_grad_() for t in (case.residual, *self.case.weights)]
        self.residuals, self.outputs = Storages(), Storages()

    def start(self):
        residual = self.inputs[0] * 1
        return residual, mhc.pre(residual, *self.case.weights)

    def step(self, state, between=lambda residual: residual):
        residual, last = state
        x, weights = self.outputs.watch(last.layer_input.sin()), self.case.weights
        if self.form == "fused":
            new = mhc.post_pre(x, residual, last.post_mix, last.comb_mix, *weights)
            return between(self.residuals.watch(new.residual)), new
        if self.form == "carried":
            new = mhc.post_collapse(x, residual, last.post_mix, last.comb_mix, last.pre_mix)
            residual = between(self.residuals.watch(new.residual))
            return residual, mhc.Pre(new.layer_input, *mhc.coefficients(residual, *weights))
        residual = mhc.post(x, residual, last.post_mix, last.comb_mix)
        residual = between(self.residuals.watch(residual))
        if self.form == "seam":
            return pre_with_residual(residual, *weights)
        return residual, mhc.pre(residual, *weights)

    def end(self, state):
        return mhc.head(state[0], *self.case.head_weights).float().cos().sum()

    def run(self, steps=8, *between):
        self.residuals.clear()
        state = self.start()
        for _ in range(steps):
            state = self.step(state, *between)
        return self.end(state)

    def recomputed(self, *arguments, every=4):
        with mhc.recompute_residuals(every):
            return self.run(*arguments)

    def assert_gradients(self, loss, *arguments):
        got = torch.autograd.grad(loss, self.inputs)
        assert_same_bits(got, torch.autograd.grad(self.run(*arguments), self.inputs))


FORMS = ["fused", "carried", "apart", "seam"]


@emulate
@pytest.mark.parametrize("comb", [True, False])
@pytest.mark.parametrize("form", FORMS)
def test_one_residual_in_four_is_kept_and_no_bit_changes(form, comb, device, replays):
    chain = Chain(form, device, torch.bfloat16, comb)
    loss = chain.recomputed(9)
    assert chain.residuals.alive() == [3, 7]
    chain.assert_gradients(loss, 9)
    assert len(replays) == 7


@pytest.mark.gpu
@pytest.mark.parametrize("plan", ["sm90_fused", "splitk"])
def test_a_replay_has_the_bits_of_each_fused_kernel(plan, force_plan):
    chain = Chain(device=GPU)
    chain.case = case = make_case(600, 1024)
    chain.inputs = [t.requires_grad_() for t in (case.residual, *case.weights)]
    force_plan(plan)
    chain.assert_gradients(chain.recomputed())


@pytest.mark.gpu
@emulate
@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("n", "hidden", "dtype"),
    [
        (4, 516, torch.bfloat16),
        (4, 64, torch.float32),
        (4, 8, torch.float16),
        (3, 64, torch.bfloat16),
        (4, 37, torch.bfloat16),
    ],
)
def test_posts_in_a_row_have_the_bits_of_each_alone(n, hidden, dtype):
    """More steps than a launch takes, from an expanded residual, and through views."""
    views = {10: lambda r: r.transpose(0, 1), 12: lambda r: r[:2], 13: lambda r: r.flatten(0, 1)}
    residual = torch.randn(3, 3, 1, hidden).to(GPU, dtype).expand(-1, -1, n, -1)
    calls = []
    for step in range(15):
        residual = views.get(step, lambda r: r)(residual)
        tokens = residual.shape[:-2]
        x = torch.randn(*tokens, hidden).to(
            GPU, torch.bfloat16 if dtype == torch.float32 and step % 2 else dtype
        )
        comb_mix = torch.randn(*tokens, n, n).softmax(-1).to(GPU) if step % 3 else None
        out = residual.new_full(residual.shape, torch.nan)
        calls.append(((x, residual, torch.rand(*tokens, n).to(GPU), comb_mix), out))
        residual = out
    _recompute.run_posts(calls)
    for arguments, out in calls:
        assert_same_bits(out, mhc.post(*arguments))


def test_fp32_streams_around_bf16_sublayers(device, replays):
    case = make_case(3, 64, dtype=torch.float32, device=device)
    inputs = case.x.bfloat16().requires_grad_(), case.fn.requires_grad_()

    def run():
        residual = mhc.post(inputs[0], *case.post_args[1:])
        step = mhc.pre(residual, *case.weights, layer_input_dtype=torch.bfloat16)
        return gradients(step, inputs)

    with mhc.recompute_residuals():
        got = run()
    assert len(replays) == 1
    assert_same_bits(got, run())


@pytest.mark.parametrize(("every", "kept"), [(1, range(8)), (3, [2, 5]), (100, [])])
def test_every(every, kept):
    chain = Chain()
    loss = chain.recomputed(every=every)
    assert chain.residuals.alive() == list(kept)
    chain.assert_gradients(loss)


def test_a_chain_longer_than_pythons_stack():
    chain, steps = Chain("apart"), sys.getrecursionlimit() + 1
    x, residual, *mixes = chain.case.post_args

    def run(residual):
        for _ in range(steps):
            residual = mhc.post(x, residual, *mixes)
        return gradients(residual, mixes[1].requires_grad_())

    mixes[1].requires_grad_()
    with mhc.recompute_residuals(steps):
        got = run(residual)
    assert_same_bits(got, run(residual))


@pytest.mark.parametrize(
    ("every", "error"), [(0, ValueError), (-1, ValueError), (True, TypeError), (4.0, TypeError)]
)
def test_a_bad_every_is_refused(every, error):
    with pytest.raises(error, match=r"^mhc\.recompute_residuals: every must be"):
        mhc.recompute_residuals(every)


@pytest.mark.parametrize("retain_graph", [False, True])
@pytest.mark.parametrize("form", ["fused", "apart"])
def test_a_replay_lasts_until_its_last_user_is_done(form, retain_graph, replays):
    chain, seen = Chain(form), []

    def between(residual):
        residual.register_hook(lambda _: seen.append(len(replays.alive())))
        return residual

    loss = chain.recomputed(8, between)
    first = torch.autograd.grad(loss, chain.inputs, retain_graph=retain_graph)
    assert (seen, len(replays), replays.alive()) == ([0, 2, 1, 0] * 2, 6, [])
    if retain_graph:
        assert_same_bits(torch.autograd.grad(loss, chain.inputs), first)
        assert (len(replays), replays.alive()) == (12, [])
    assert chain.residuals.alive() == chain.outputs.alive() == []  # though `loss` is alive


def test_a_residual_that_outlives_its_graph_holds_nothing_else():
    chain, logged = Chain(), []
    with mhc.recompute_residuals():
        chain.run(3, lambda residual: logged.append(residual.detach()) or residual)
        del logged[:2]
        assert (chain.residuals.alive(), chain.outputs.alive()) == ([2], [])


def test_micro_batches_may_take_turns_each_in_a_scope_of_its_own():
    chains = Chain(), Chain("seam")
    states = [chain.start() for chain in chains]
    for _ in range(8):
        for i, chain in enumerate(chains):
            with mhc.recompute_residuals():
                states[i] = chain.step(states[i])
    for chain, state in zip(chains, states, strict=True):
        assert chain.residuals.alive() == [3, 7]
        chain.assert_gradients(chain.end(state))


def test_the_innermost_scope_counts_and_an_error_ends_it():
    chain = Chain()
    with mhc.recompute_residuals(2):
        with pytest.raises(ZeroDivisionError), mhc.recompute_residuals(1):
            loss = chain.run(4)
            assert chain.residuals.alive() == [0, 1, 2, 3]
            raise ZeroDivisionError
        loss = chain.run(4)
        assert chain.residuals.alive() == [1, 3]
    loss = chain.run(4)  # noqa: F841 (it holds the graph)
    assert chain.residuals.alive() == [0, 1, 2, 3]


def test_other_threads_save_as_usual_and_may_run_the_backward_pass():
    chain, barrier = Chain(), threading.Barrier(2)

    def differentiate(loss):
        barrier.wait()
        return torch.autograd.grad(loss, chain.inputs, retain_graph=True)

    with ThreadPoolExecutor(2) as pool, mhc.recompute_residuals():
        usual = pool.submit(chain.run).result()
        assert len(chain.residuals.alive()) == 8
        for got in pool.map(differentiate, [chain.run()] * 2):
            assert_same_bits(got, torch.autograd.grad(usual, chain.inputs, retain_graph=True))


class Alias(torch.autograd.Function):
    """The same memory under a version counter of its own, as Megatron hands it on."""

    @staticmethod
    def forward(ctx, tensor):
        return tensor.data

    @staticmethod
    def backward(ctx, grad):
        return grad


VIEWS = {
    "flattened": lambda r: r.flatten(-2).unflatten(-1, (4, -1)),
    "fewer tokens": lambda r: r[1:],
    "transposed": lambda r: r.view(4, 6, -1).transpose(0, 1) if r.is_contiguous() else r,
    "alias": Alias.apply,
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_a_view_of_a_residual_is_that_residual(view):
    chain = Chain("apart")
    loss = chain.recomputed(5, view)
    assert chain.residuals.alive() == [3]
    chain.assert_gradients(loss, 5, view)


def change_without_grad(residual):
    residual.detach()[0].neg_()
    return residual


CHANGES = {
    "itself": lambda r: r.mul_(0.5),
    "through a view": change_without_grad,
    "and then aliased": lambda r: Alias.apply(r.mul_(0.5)),
    "through its alias": lambda r: Alias.apply(r).mul_(0.5),
    "negated lazily": torch._neg_view,
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize("form", ["fused", "seam"])
def test_a_residual_that_was_changed_is_kept(form, change):
    chain = Chain(form)
    loss = chain.recomputed(3, change)
    assert chain.residuals.alive() == [0, 1, 2]
    chain.assert_gradients(loss, 3, change)


def test_the_same_bytes_in_another_dtype_are_kept():
    case = make_case(3, 64, dtype=torch.bfloat16, device="cpu")
    case.x.requires_grad_(), case.fn.requires_grad_()

    def run():
        residual = mhc.post(*case.post_args)
        return gradients(mhc.pre(residual.view(torch.float16), *case.weights), case.fn)

    with mhc.recompute_residuals():
        got = run()
    assert_same_bits(got, run())


@emulate
def test_a_new_tensor_at_a_residuals_address_is_not_taken_for_it(device):
    case = make_case(3, 64, dtype=torch.float32, device=device)
    case.x.requires_grad_(), case.fn.requires_grad_()
    with mhc.recompute_residuals():
        residual = mhc.post(*case.post_args)
        other = torch.from_dlpack(residual.detach()).copy_(case.residual).data
        assert other.data_ptr() == residual.data_ptr()
        got = gradients(mhc.pre(other, *case.weights), case.fn)
    assert_same_bits(got, gradients(mhc.pre(case.residual, *case.weights), case.fn))


HARMS = {"changed": lambda t: t.detach().mul_(2), "freed": lambda t: t.untyped_storage().resize_(0)}


@pytest.mark.parametrize("harm", HARMS.values(), ids=HARMS)
@pytest.mark.parametrize("name", ["x", "residual", "post_mix", "comb_mix"])
def test_harm_to_what_made_a_residual_is_never_silent(name, harm):
    """Only `fn`'s gradient is asked for, so autograd's own checks of `post` never run."""
    case = make_case(3, 64, dtype=torch.float32, device="cpu")
    case.x.requires_grad_(), case.fn.requires_grad_()
    expected = gradients(mhc.pre(mhc.post(*case.post_args), *case.weights), case.fn)
    with mhc.recompute_residuals():
        residual = mhc.post(*case.post_args)
        before = mhc.pre(residual, *case.weights)
        harm(getattr(case, name))
        after = mhc.pre(residual, *case.weights)
    assert_same_bits(gradients(after, case.fn), expected)
    with pytest.raises(RuntimeError, match=f"needs an mHC call's {name}, which has since been"):
        gradients(before, case.fn)


def test_storages_may_be_freed_and_refilled():
    chain, held = Chain("apart"), []
    loss = chain.recomputed(8, lambda residual: held.append(residual) or residual)
    storages = [storage() for storage in (*chain.residuals, *chain.outputs)]
    contents = [storage.clone() for storage in storages]
    for storage in storages:
        storage.resize_(0)
    for storage, content in zip(storages, contents, strict=True):
        storage.resize_(content.nbytes()).copy_(content)
    chain.assert_gradients(loss)


def test_a_detached_stage_may_run_backward_after_the_stage_before_it():
    chain = Chain("apart")

    def run():
        residual, _ = chain.step(chain.step(chain.start()))
        cut = residual.detach().requires_grad_()
        loss = chain.end((cut, None))
        return *gradients(residual, chain.inputs), *gradients(loss, cut)

    with mhc.recompute_residuals():
        got = run()
    assert_same_bits(got, run())


@emulate
@pytest.mark.parametrize("form", ["fused", "seam"])
def test_second_derivatives(form, device):
    chain = Chain(form, device)
    # Autograd adds gradients in the order of its nodes' numbers, which each thread counts apart.
    with torch.autograd.set_multithreading_enabled(False):
        got, expected = (
            gradients(gradients(run(3), chain.inputs, create_graph=True), chain.inputs)
            for run in (chain.recomputed, chain.run)
        )
    assert_same_bits(got, expected)


@pytest.mark.parametrize("where", ["inference mode", "compiled autograd"])
def test_the_backward_pass_may_run_anywhere(where, device):
    torch.compiler.reset()
    chain = Chain("apart", device)
    loss = chain.recomputed(2)
    compiler = torch.compile(backend="aot_eager")
    with (
        torch.inference_mode()
        if where == "inference mode"
        else torch._dynamo.compiled_autograd._enable(compiler)
    ):
        loss.backward()
    expected = torch.autograd.grad(chain.run(2), chain.inputs)
    torch.testing.assert_close([t.grad for t in chain.inputs], list(expected), rtol=1e-4, atol=1e-4)


@pytest.mark.gpu
def test_both_passes_in_a_cuda_graph():
    chain = Chain(device=GPU)
    graph, got = capture(lambda: torch.autograd.grad(chain.recomputed(), chain.inputs))
    graph.replay()
    assert_same_bits(got, torch.autograd.grad(chain.run(), chain.inputs))


@pytest.mark.gpu
def test_a_residual_that_passes_to_another_stream_is_kept():
    chain, other = Chain(device=GPU), torch.cuda.Stream()
    with mhc.recompute_residuals():
        state = chain.step(chain.step(chain.start()))
        other.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(other):
            loss = chain.end(state)
    torch.cuda.synchronize()
    del state
    assert chain.residuals.alive() == [1]
    chain.assert_gradients(loss, 2)


def our_lines(caplog):
    return [record for record in caplog.record_tuples if record[0].startswith("slotmap")]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.connection, self.sublayer = mhc.HyperConnection(32), nn.Linear(32, 32)
        nn.init.ones_(self.connection.scale)

    def forward(self, x, *streams):
        x, *streams = self.connection(x, *streams)
        return self.sublayer(x), *streams


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks, self.head = nn.ModuleList(Block() for _ in range(9)), mhc.HyperHead(32)

    def forward(self, x, call=lambda block, *state: block(*state)):
        self.residuals, state = Storages(), (x,)
        for block in self.blocks:
            state = call(block, *state)
            self.residuals.watch(state[1])
        return self.head(*state).float().cos().sum()

    def differentiate(self, scope, *arguments):
        """The gradients, and the blocks whose residual was kept."""
        self.zero_grad()
        with scope:
            loss = self(*arguments)
        kept = self.residuals.alive()
        loss.backward()
        return [parameter.grad for parameter in self.parameters()], kept


@pytest.mark.parametrize("autocast", [False, True])
def test_the_modules(autocast, device, caplog):
    model, x = Model().to(device), torch.randn(2, 3, 32, device=device)
    with torch.autocast(device.type, torch.bfloat16, autocast, cache_enabled=False):
        got, kept = model.differentiate(mhc.recompute_residuals(), x)
        expected, _ = model.differentiate(nullcontext(), x)
    assert_same_bits(got, expected)
    assert kept == [3, 7]  # after the embedding
    assert not our_lines(caplog)


def offloaded(block, *state):
    with torch.autograd.graph.save_on_cpu():
        return block(*state)


def compiled(block, *state):
    return torch.compile(block, backend="aot_eager", fullgraph=True)(*state)


OBSTACLES = {
    "checkpoint": (lambda *call: checkpoint(*call, use_reentrant=False), "saved-tensor hooks"),
    "reentrant": (lambda *call: checkpoint(*call, use_reentrant=True), "reentrant checkpoint"),
    "offload": (offloaded, "saved-tensor hooks"),
    "compile": (compiled, "torch.compile"),
}


def assert_one_line(caplog, cause):
    ((logger, level, line),) = our_lines(caplog)
    assert (logger, level) == ("slotmap.mhc", logging.WARNING) and cause in line


@pytest.mark.parametrize(("call", "cause"), OBSTACLES.values(), ids=OBSTACLES)
def test_where_it_cannot_apply_calls_save_as_usual_and_one_line_says_so(call, cause, caplog):
    torch.compiler.reset()
    model, x = Model(), torch.randn(3, 32, requires_grad=True)
    expected, usual = model.differentiate(nullcontext(), x, call)
    assert not our_lines(caplog)
    got, kept = model.differentiate(mhc.recompute_residuals(), x, call)
    assert_same_bits(got, expected)
    assert kept[:8] == usual[:8]  # the head runs outside
    assert_one_line(caplog, cause)


@pytest.mark.parametrize("breaks", [False, True])
def test_a_scope_inside_compiled_code(breaks, caplog):
    torch.compiler.reset()
    block, x = Block(), torch.randn(3, 32)

    def run(x):
        with mhc.recompute_residuals():
            state = block(x)
            if breaks:
                torch._dynamo.graph_break()
            return block(*state)

    got = torch.compile(run, backend="aot_eager", fullgraph=not breaks)(x)
    assert_same_bits(got, block(*block(x)))
    assert _recompute.SCOPE.every == 0
    assert_one_line(caplog, "torch.compile")


def test_a_torch_without_the_private_names_keeps_every_residual(monkeypatch, caplog):
    monkeypatch.setattr(_torch, "CAN_REPLACE_SAVED", False)
    chain = Chain()
    loss = chain.recomputed(3)
    assert chain.residuals.alive() == [0, 1, 2]
    chain.assert_gradients(loss, 3)
    assert_one_line(caplog, "lacks a name")


def check_fsdp(mesh):
    stock, x = Model(), torch.randn(2, 3, 32)[mesh.get_rank()]
    for policy in MixedPrecisionPolicy(), MixedPrecisionPolicy(torch.bfloat16):
        model = copy.deepcopy(stock)
        for module in (*(block.connection for block in model.blocks[::2]), *model.blocks, model):
            fully_shard(module, mesh=mesh, mp_policy=policy)
        got, kept = model.differentiate(mhc.recompute_residuals(), x)
        expected, usual = model.differentiate(nullcontext(), x)
        assert_same_bits(*([grad.to_local() for grad in each] for each in (got, expected)))
        assert (kept, len(usual)) == ([3, 7], 9)


def test_fsdp2_on_two_processes():
    run_on_two_processes(check_fsdp)
