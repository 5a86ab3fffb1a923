"""The benchmark of HY-Flash's single pass checks what it times."""

import pytest
import torch

from benchmarks.mhc import hy_flash
from tests.integrations.sglang.source import kernels
from tests.integrations.sglang.test_kernels import triton_device  # noqa: F401 (a fixture)


@pytest.mark.parametrize("norms_output", [True, False])
def test_flashs_single_pass_as_the_benchmark_times_it(norms_output, triton_device):  # noqa: F811
    boundaries = hy_flash.contenders()
    kernels("hy4_ihc_single_pass")._tickets = lambda _: tickets  # theirs asks for a GPU's index
    tickets = torch.zeros(64, dtype=torch.int32, device=triton_device)
    arguments = hy_flash.draw(3, norms_output, triton_device)
    hy_flash.check(boundaries, arguments)
    ours = boundaries["slotmap"]
    boundaries["slotmap"] = lambda **given: ours(**given | {"magnitude": 1.9})
    with pytest.raises(RuntimeError, match="result 2 of 3 tokens differs"):
        hy_flash.check(boundaries, arguments)
