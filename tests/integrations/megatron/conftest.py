import importlib.util

import pytest

collect_ignore_glob = [] if importlib.util.find_spec("megatron") else ["test_*.py"]


@pytest.fixture(scope="module")
def one_rank():
    from benchmarks.models.megatron import session
    from tests.integrations.megatron.device import DEVICE, on_the_device

    with on_the_device(), session(DEVICE):
        yield
