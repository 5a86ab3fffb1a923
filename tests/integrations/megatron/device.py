"""Lets Megatron run on the CPU where there is no GPU. Nothing here touches its mHC."""

from contextlib import ExitStack, contextmanager, nullcontext
from unittest import mock

import torch

HAS_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if HAS_GPU else "cpu")
_RANDOM = "megatron.core.tensor_parallel.random."


def _nothing(*args, **kwargs):
    return nullcontext()


def _on_cpu(factory):
    def make(*args, **kwargs):
        return factory(*args, **kwargs | ({"device": "cpu"} if "device" in kwargs else {}))

    return make


@contextmanager
def on_the_device():
    """Megatron runs eagerly, or most of the time would go to compiling its small functions."""
    replacements = {
        "torch.cuda.current_device": lambda: "cpu",
        "torch.cuda.current_stream": torch.cpu.current_stream,
        "torch.cuda.is_current_stream_capturing": lambda: False,
        "torch.cuda.synchronize": _nothing,
        "torch.cuda.nvtx.range": _nothing,
        "torch.zeros": _on_cpu(torch.zeros),
        "torch.tensor": _on_cpu(torch.tensor),
        f"{_RANDOM}CudaRNGStatesTracker.fork": _nothing,
        f"{_RANDOM}_get_cuda_rng_state": lambda *_, **__: torch.get_rng_state(),
        f"{_RANDOM}_set_cuda_rng_state": _nothing,
    }
    with torch.device("cpu"):  # its first use lists torch's factories for good, so do that now
        torch.zeros(0)
    with ExitStack() as stack, torch.compiler.set_stance("force_eager"):
        for name, replacement in () if HAS_GPU else replacements.items():
            stack.enter_context(mock.patch(name, replacement))
        yield


def passing_for_gpu_tensors():
    """The distributed optimizer checks the name of each parameter's type."""
    real = torch.Tensor.type

    def named(tensor, *args):
        return real(tensor, *args) if args else real(tensor).replace("torch.", "torch.cuda.")

    return nullcontext() if HAS_GPU else mock.patch.object(torch.Tensor, "type", named)
