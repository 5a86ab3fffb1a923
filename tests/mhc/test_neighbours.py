"""Our kernels beside other people's. These tests need nvcc, for the kernels in neighbours.cu."""

import contextlib
import ctypes
import shutil
import subprocess
import threading
import time
from pathlib import Path

import pytest
import torch

import slotmap
from slotmap import mhc
from tests.mhc.calls import gradients, need_gradients
from tests.mhc.cases import assert_same_bits, capture, make_case
from tests.support.gpu import has_hopper

pytestmark = pytest.mark.gpu
RESIDENT, LEAVE, GAVE_UP = range(3)


@pytest.fixture(scope="module")
def foreign(tmp_path_factory):
    """Calls a function of neighbours.cu, with tensors for pointers."""
    nvcc = Path(shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc").resolve()
    path = tmp_path_factory.mktemp("neighbours") / "neighbours.so"
    options = ["-arch=native", "-shared", "-Xcompiler=-fPIC"]
    subprocess.run(
        [nvcc, *options, Path(__file__).with_name("neighbours.cu"), "-o", path], check=True
    )
    ctypes.CDLL("libcuda.so.1", ctypes.RTLD_GLOBAL)  # not every toolkit has a stub to link to
    library = ctypes.CDLL(str(path))
    slotmap.warmup()  # loading a kernel may wait for those that are running

    def call(name, *values):
        numbers = (v.data_ptr() if torch.is_tensor(v) else v for v in values)
        assert getattr(library, name)(*map(ctypes.c_size_t, numbers)) == 0

    return call


@pytest.fixture
def pdl():
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("PDL needs Hopper")


def current():
    return torch.cuda.current_stream().cuda_stream


def slot_mapping():
    table, starts = torch.tensor([[7, 2]], dtype=torch.int32).cuda(), torch.tensor([0, 2]).cuda()
    positions = torch.tensor([15, 16]).cuda()
    return lambda: slotmap.compute_slot_mapping(table, starts, positions, 16)


def mhc_calls(tokens, **options):
    case = make_case(tokens, 4096)
    return {
        "pre": lambda: case.pre(**options),
        "post_pre": lambda: case.post_pre(**options),
        "carried": lambda: case.post_pre("carried", **options),
        "coefficients": lambda: mhc.coefficients(case.residual, *case.weights, **options),
        "post_collapse": lambda: mhc.post_collapse(
            *case.post_args, case.pre_mix, norm_weight=case.gain, **options
        ),
    }


@pytest.mark.parametrize("static_weights", [False, True])
def test_the_kernel_ahead_of_ours_has_ended_before_the_one_behind_starts(
    mhc_gpu, pdl, foreign, static_weights
):
    calls = mhc_calls(8, config=mhc.Config(static_weights=static_weights))
    counter, seen = torch.zeros(2, 1, dtype=torch.int32, device="cuda")

    def between(call):
        foreign("write_late", current(), counter)
        results = call()
        foreign("read_early", current(), counter, seen, 1)
        return results

    def stale_reads(call):
        graph, _ = capture(lambda: between(call))
        return sum(graph.replay() or int(seen != counter) for _ in range(20))

    assert stale_reads(lambda: None) > 0, "the foreign kernels alone must show the fault"
    for name, call in (calls | {"slot mapping": slot_mapping()}).items():
        assert stale_reads(call) == 0, name


@pytest.mark.parametrize("form", ["coefficients", "own", "carried"])
def test_the_mixes_are_complete_after_a_join(mhc_gpu, pdl, foreign, form):
    case, side = make_case(8, 4096), torch.cuda.Stream()
    config = mhc.Config(sinkhorn_iters=2000)
    seen = torch.empty_like(case.comb_mix)

    def run():
        if form == "coefficients":
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                mixes = mhc.coefficients(case.residual, *case.weights, config=config)
        else:
            mixes = case.post_pre(form, side_stream=side, config=config)
        torch.cuda.current_stream().wait_stream(side)
        foreign("read_early", current(), mixes.comb_mix, seen, seen.numel())
        return mixes

    graph, mixes = capture(run)
    for _ in range(50):
        case.residual.normal_()
        graph.replay()
        assert_same_bits(seen, mixes.comb_mix)


@contextlib.contextmanager
def squatter(foreign, stream):
    """Holds some SMs meanwhile, and fails if it tires of waiting to be told to leave."""
    flags = torch.zeros(3, dtype=torch.int32, pin_memory=True)
    torch.cuda.synchronize()
    foreign("squat", stream.cuda_stream, flags)
    while not flags[RESIDENT]:
        time.sleep(0.001)
    try:
        yield flags
    finally:
        flags[LEAVE] = 1
        torch.cuda.synchronize()
    assert not flags[GAVE_UP]


@pytest.mark.parametrize(("tokens", "shares_gpu"), [(1, False), (256, False), (4096, True)])
def test_no_call_waits_for_a_long_kernel_of_another_stream(foreign, tokens, shares_gpu):
    config = mhc.Config(shares_gpu=shares_gpu)
    calls, trained = mhc_calls(tokens, config=config), make_case(tokens, 4096)
    inputs = need_gradients([*trained.post_args, *trained.weights])

    def run_all():
        for call in calls.values():
            call()
        gradients(trained.post_pre(config=config), inputs)
        torch.cuda.current_stream().synchronize()

    run_all()  # so that the allocator and torch's kernels need nothing of the driver later
    with squatter(foreign, torch.cuda.Stream()):
        run_all()
    if shares_gpu and has_hopper():
        assert slotmap._C.mhc_last_plan() == "sm90_fused"


@pytest.mark.parametrize("product", ["mhc", "slot mapping"])
def test_a_blocked_launch_lets_other_threads_run(foreign, product):
    call = mhc_calls(1)["post_pre"] if product == "mhc" else slot_mapping()
    call()
    with squatter(foreign, torch.cuda.current_stream()) as flags:
        releaser = threading.Timer(2, flags.__setitem__, (LEAVE, 1))
        releaser.start()
        for _ in range(5000):  # more than a stream's queue holds
            call()
        releaser.join()


@pytest.mark.parametrize("sms", [8, 16, 64])
@pytest.mark.parametrize("tokens", [8, 32, 700])
def test_a_green_context_gets_kernels_that_fit_and_the_same_bits(foreign, tokens, sms):
    handle, context = torch.zeros(2, 1, dtype=torch.int64)
    foreign("make_green_stream", handle, context, torch.cuda.current_device(), sms)
    green = torch.cuda.ExternalStream(handle.item())
    for call in mhc_calls(tokens).values():
        expected = call()
        plan = slotmap._C.mhc_last_plan()
        torch.cuda.synchronize()
        with torch.cuda.stream(green):
            got = call()
        green.synchronize()
        assert_same_bits(got, expected)
        call()
        assert slotmap._C.mhc_last_plan() == plan
