"""A patched model inside mhc.recompute_residuals."""

import pytest
import torch

from slotmap import mhc
from slotmap.integrations.megatron import patch
from tests.integrations.megatron.test_models import MODELS
from tests.integrations.megatron.twins import FULL, SELECTIVE, build, step
from tests.support.residuals import kept_residuals

pytestmark = pytest.mark.usefixtures("one_rank")


@pytest.mark.parametrize("name", ["gpt", "hybrid", "mtp"])
@pytest.mark.parametrize("theirs", [{}, FULL, SELECTIVE], ids=["alone", "full", "selective"])
def test_one_residual_in_four_is_kept_and_no_bit_changes(name, theirs):
    """Their selective recomputation frees storages, and refills them in the backward pass."""
    model = patch(build(MODELS[name][0], **theirs))
    with kept_residuals() as usual:
        expected = step(model)
    with kept_residuals() as kept, mhc.recompute_residuals():
        got = step(model)
    torch.testing.assert_close(got, expected, rtol=0, atol=0)
    if not theirs:
        assert (usual[:4], kept) == ([0, 1, 2, 3], [3])
