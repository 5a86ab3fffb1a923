"""Which row of csrc/mhc/select.cpp a call takes."""

import pytest
import torch

from slotmap import _C, mhc
from tests.mhc.cases import make_case, small
from tests.support.gpu import has_hopper

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("tokens", "hidden", "n", "dtype", "kernel"),
    [
        small(1, 128, 4, torch.bfloat16, "portable"),
        small(256, 128, 4, torch.bfloat16, "portable"),
        small(257, 128, 4, torch.bfloat16, "hopper"),
        small(1, 136, 4, torch.bfloat16, "portable"),
        small(1, 128, 2, torch.bfloat16, "portable"),
        small(1, 128, 4, torch.float32, "portable"),
        small(257, 128, 4, torch.float32, "hopper"),
        small(257, 128, 4, torch.float16, "portable"),
        (8, 8192, 4, torch.bfloat16, "portable"),
        (300, 2816, 4, torch.bfloat16, "hopper"),
        (300, 4096, 4, torch.bfloat16, "portable"),  # whose residual stays in L2
        (700, 4096, 4, torch.bfloat16, "hopper"),
        (400, 7168, 4, torch.bfloat16, "hopper"),
        (400, 8192, 4, torch.bfloat16, "hopper"),
        (300, 8256, 4, torch.bfloat16, "portable"),
    ],
)
def test_the_kernel_of_a_boundary(tokens, hidden, n, dtype, kernel):
    case = make_case(tokens, hidden, n, dtype)
    for op in case.pre, case.post_pre:
        op()
        assert _C.mhc_last_kernel() == (kernel if has_hopper() else "portable")


@pytest.mark.emulate
def test_ops_with_fewer_stages():
    case = make_case(2, 128)
    mhc.post_collapse(*case.post_args, case.pre_mix)
    assert _C.mhc_last_kernel() == "elementwise"
    mhc.coefficients(case.residual, *case.weights)
    assert _C.mhc_last_kernel() == "portable"


@pytest.mark.emulate
def test_a_shared_gpu_gets_no_whole_gpc_cluster_even_by_force(force_kernel):
    force_kernel("hopper")
    make_case(2, 128).post_pre(config=mhc.Config(shares_gpu=True))
    assert _C.mhc_last_kernel() == "portable"


@pytest.mark.emulate
def test_an_unknown_kernel_is_refused(force_kernel):
    with pytest.raises(ValueError, match="mhc has no kernel named ampere"):
        force_kernel("ampere")
