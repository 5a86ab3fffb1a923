"""Which plan of csrc/mhc/plan.cpp a call takes."""

import pytest
import torch

from slotmap import _C, mhc
from tests.mhc.cases import make_case, small
from tests.support.gpu import has_hopper

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("tokens", "hidden", "n", "dtype", "plan"),
    [
        small(1, 128, 4, torch.bfloat16, "splitk"),
        small(256, 128, 4, torch.bfloat16, "splitk"),
        small(257, 128, 4, torch.bfloat16, "sm90_fused"),
        small(1, 136, 4, torch.bfloat16, "splitk"),
        small(1, 128, 2, torch.bfloat16, "splitk"),
        small(1, 128, 4, torch.float32, "splitk"),
        small(257, 128, 4, torch.float32, "sm90_fused"),
        small(257, 128, 4, torch.float16, "splitk"),
        (8, 8192, 4, torch.bfloat16, "splitk"),
        (300, 2816, 4, torch.bfloat16, "sm90_fused"),
        (300, 4096, 4, torch.bfloat16, "splitk"),  # whose residual stays in L2
        (700, 4096, 4, torch.bfloat16, "sm90_fused"),
        (400, 7168, 4, torch.bfloat16, "sm90_fused"),
        (400, 8192, 4, torch.bfloat16, "sm90_fused"),
        (300, 8256, 4, torch.bfloat16, "splitk"),
    ],
)
def test_the_plan_of_a_boundary(tokens, hidden, n, dtype, plan):
    case = make_case(tokens, hidden, n, dtype)
    for op in case.pre, case.post_pre:
        op()
        assert _C.mhc_last_plan() == (plan if has_hopper() else "splitk")


@pytest.mark.emulate
def test_ops_with_fewer_stages():
    case = make_case(2, 128)
    mhc.post_collapse(*case.post_args, case.pre_mix)
    assert _C.mhc_last_plan() == "post_collapse"
    mhc.coefficients(case.residual, *case.weights)
    assert _C.mhc_last_plan() == "splitk"


@pytest.mark.emulate
def test_a_shared_gpu_gets_no_whole_gpc_cluster_even_by_force(force_plan):
    force_plan("sm90_fused")
    make_case(2, 4160).post_pre(config=mhc.Config(shares_gpu=True))
    assert _C.mhc_last_plan() == "splitk"


@pytest.mark.emulate
def test_an_unknown_plan_is_refused(force_plan):
    with pytest.raises(ValueError, match="mhc has no plan named ampere"):
        force_plan("ampere")
