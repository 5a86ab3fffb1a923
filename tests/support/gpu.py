"""The GPU of the mHC tests: a real one, or the emulator in the folder SLOTMAP_EMULATOR names."""

import importlib
import os
import sys

import torch

from slotmap import _C
from slotmap.mhc import _eager

emulator = None
if folder := os.environ.get("SLOTMAP_EMULATOR"):
    sys.path.append(folder)
    emulator = importlib.import_module("emulated")

GPU = torch.device("cpu" if emulator else "cuda")


def emulate(monkeypatch):
    """Sends mHC calls on CPU tensors to the emulated kernels."""
    monkeypatch.setattr(_eager, "NATIVE", _eager.bind(emulator))
    monkeypatch.setattr(_eager, "runs_kernels", lambda residual: True)
    for name in ("mhc_force_plan", "mhc_last_plan"):
        monkeypatch.setattr(_C, name, getattr(emulator, name))
    emulator.use(0, False)
    emulator.set_capture_id(0)
    emulator.take_launches()


def has_hopper():
    return emulator is not None or torch.cuda.get_device_capability() == (9, 0)
