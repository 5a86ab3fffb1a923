import pytest
import torch
from hypothesis import HealthCheck, settings

from slotmap import _C
from tests.support import gpu

pytest.register_assert_rewrite("tests.mhc.cases")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--require-gpu", action="store_true", help="fail the GPU tests if there is no GPU"
    )


def pytest_runtest_setup(item):
    if not item.get_closest_marker("gpu"):
        return
    if gpu.emulator:
        if not item.get_closest_marker("emulate"):
            pytest.skip("needs a real GPU")
    elif not torch.cuda.is_available():
        if item.config.getoption("--require-gpu"):
            pytest.fail("this test needs a GPU, and torch sees none", pytrace=False)
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def _emulate(request, monkeypatch):
    if gpu.emulator and request.node.get_closest_marker("gpu"):
        gpu.emulate(monkeypatch)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return gpu.GPU if request.param == "cuda" else torch.device("cpu")


@pytest.fixture
def force_plan(_emulate):
    """Makes the mHC ops take the named plan of csrc/mhc/plan.cpp wherever it can serve."""

    def force(name="", **options):
        if name == "sm90_fused" and not gpu.has_hopper():
            pytest.skip("needs a Hopper GPU")
        _C.mhc_force_plan(name, **options)

    yield force
    _C.mhc_force_plan()


def _select(plan, force_plan):
    if plan in ("sm90_fused", "splitk"):
        force_plan(plan)
    return torch.device("cpu") if plan == "cpu" else gpu.GPU


PLANS = [pytest.param(name, marks=pytest.mark.gpu) for name in ("chosen", "sm90_fused", "splitk")]


@pytest.fixture(params=PLANS)
def mhc_gpu(request, force_plan):
    """The GPU, with the plan that it would choose, and with two others at every size."""
    return _select(request.param, force_plan)


@pytest.fixture(params=["cpu", *PLANS])
def mhc_device(request, force_plan):
    """As `mhc_gpu`, and the CPU."""
    return _select(request.param, force_plan)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
