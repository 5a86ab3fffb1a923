import importlib.util

import pytest

collect_ignore_glob = [] if importlib.util.find_spec("megatron") else ["test_*.py"]


@pytest.fixture(scope="module")
def one_rank():
    from benchmarks.models.megatron import process_groups
    from tests.integrations.megatron.device import DEVICE, on_the_device

    with on_the_device(), process_groups(DEVICE):
        yield
