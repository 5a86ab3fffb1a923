import importlib.util

import pytest
import torch.distributed as dist

collect_ignore_glob = [] if importlib.util.find_spec("megatron") else ["test_*.py"]


@pytest.fixture(scope="module")
def one_rank(tmp_path_factory):
    from tests.integrations.megatron import cpu

    store = (tmp_path_factory.mktemp("gloo") / "store").as_uri()
    with pytest.MonkeyPatch.context() as patches, cpu.without_a_gpu():
        patches.setenv("GLOO_SOCKET_IFNAME", "lo")
        dist.init_process_group("gloo", store, rank=0, world_size=1)
        with cpu.model_parallel():
            yield
        dist.destroy_process_group()
