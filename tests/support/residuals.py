"""Which residuals a training step keeps for its backward pass."""

import weakref
from contextlib import contextmanager
from unittest import mock

import torch

from slotmap.mhc import _eager
from slotmap.mhc._ops import OPS


@contextmanager
def kept_residuals():
    """Numbers the results of the post steps, and lists those alive when `backward` is called."""
    storages, kept = [], []
    run_eager, backward = _eager.run_eager, torch.Tensor.backward

    def run(op, *arguments, **options):
        results = run_eager(op, *arguments, **options)
        if OPS[op].results[0] == "new_residual":
            storages.append(weakref.ref(results[0].untyped_storage()))
        return results

    def count(loss):
        kept.extend(index for index, storage in enumerate(storages) if storage() is not None)
        backward(loss)

    with mock.patch.object(_eager, "run_eager", run), mock.patch("torch.Tensor.backward", count):
        yield kept
