"""What only the emulator can show: how each launch behaves, and GPUs that the machine lacks."""

import pytest

from slotmap import _C, mhc
from tests.mhc.cases import PRE_MIXES, assert_same_bits, make_case
from tests.support.gpu import emulator

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.emulate,
    pytest.mark.skipif(not emulator, reason="needs the emulator"),
]


@pytest.mark.parametrize("form", PRE_MIXES)
@pytest.mark.parametrize("plan", ["sm90_fused", "splitk"])
@pytest.mark.parametrize("op", ["pre", "post_pre"])
def test_no_dependent_can_start_before_the_mixes_are_written(force_plan, op, plan, form):
    force_plan(plan)
    case = make_case(3, 128)
    getattr(case, op)(form)
    *earlier, last = emulator.take_launches()
    assert all(launch.launches_dependents for launch in earlier)
    assert not last.launches_dependents


@pytest.mark.parametrize("where", [(1, False), (0, True)], ids=["A100", "green context"])
@pytest.mark.parametrize("tokens", [3, 17, 513])
def test_without_clusters_the_bits_are_the_same(tokens, where):
    case = make_case(tokens, 1024)

    def run():
        split = mhc.post_collapse(*case.post_args, case.pre_mix, norm_weight=case.gain)
        return *split, *case.post_pre()

    expected = run()
    assert max(launch.cluster_size for launch in emulator.take_launches()) > 1
    emulator.use(*where)
    assert_same_bits(run(), expected)
    assert _C.mhc_last_plan() == "splitk"


@pytest.mark.parametrize("hidden", [4096, 4160])
def test_a_small_gpu_gets_no_cluster_that_it_cannot_run(hidden):
    case = make_case(1, hidden)

    def run():
        collapsed = mhc.collapse(case.residual, case.pre_mix, norm_weight=case.gain)
        return collapsed, max(launch.cluster_size for launch in emulator.take_launches())

    expected, size = run()
    emulator.use(2, False)
    got, small_size = run()
    assert (size, small_size) == (8, 2)
    assert_same_bits(got, expected)


@pytest.mark.parametrize(
    ("wanted", "launches"),
    [(["x", "fn"], 4), (["x"], 3), (["base"], 3)],
    ids=["all", "no sums", "no columns"],
)
def test_a_backward_pass_skips_the_kernels_that_nothing_wants(wanted, launches):
    case = make_case(3, 128)
    for name in wanted:
        getattr(case, name).requires_grad_()
    loss = case.post_pre().layer_input.sum()
    emulator.take_launches()
    loss.backward()
    assert len(emulator.take_launches()) == launches


@pytest.mark.parametrize("hidden", [2560, 4096])
def test_a_shared_gpu_gets_clusters_of_eight(force_plan, hidden):
    force_plan("sm90_fused")
    make_case(3, hidden).post_pre(config=mhc.Config(shares_gpu=True))
    assert [launch.cluster_size for launch in emulator.take_launches()] == [8]
