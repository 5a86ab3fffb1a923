"""A patched model inside mhc.recompute_residuals."""

import torch

from slotmap import mhc
from tests.integrations.transformers.twins import every_model, make_twins, prompts, train_step
from tests.support.residuals import kept_residuals


@every_model
def test_one_residual_in_four_is_kept_and_no_bit_changes(name):
    _, model = make_twins(name)
    ids = prompts()
    with kept_residuals() as usual:
        expected = train_step(model, ids)
    with kept_residuals() as kept, mhc.recompute_residuals():
        got = train_step(model, ids)
    torch.testing.assert_close(got, expected, rtol=0, atol=0)
    assert (usual[:5], kept) == ([0, 1, 2, 3, 4], [3])
