"""Lets Megatron run on the CPU. Nothing here touches its mHC."""

import sys
import warnings
from contextlib import ExitStack, contextmanager, nullcontext
from unittest import mock

import torch
from megatron.core import parallel_state

_CORE = "megatron.core."
_RANDOM = f"{_CORE}tensor_parallel.random."


def _nothing(*args, **kwargs):
    return nullcontext()


def _on_cpu(factory):
    def make(*args, **kwargs):
        return factory(*args, **kwargs | ({"device": "cpu"} if "device" in kwargs else {}))

    return make


@contextmanager
def without_a_gpu():
    warn = warnings.warn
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
        # It needs a class of TransformerEngine's.
        f"{_CORE}transformer.multi_token_prediction.is_inference_column_parallel_linear": (
            lambda _: False
        ),
    }
    if sys.version_info < (3, 12):
        replacements["warnings.warn"] = lambda *a, skip_file_prefixes=(), **k: warn(*a, **k)
    with ExitStack() as stack, torch.compiler.set_stance("force_eager"):
        for name, replacement in replacements.items():
            stack.enter_context(mock.patch(name, replacement))
        yield


def passing_for_gpu_tensors():
    """The distributed optimizer checks the name of each parameter's type."""
    real = torch.Tensor.type

    def named(tensor, *args):
        return real(tensor, *args) if args else real(tensor).replace("torch.", "torch.cuda.")

    return mock.patch.object(torch.Tensor, "type", named)


@contextmanager
def model_parallel(**sizes):
    parallel_state.initialize_model_parallel(**sizes)
    yield
    torch.distributed.barrier()  # or one rank may close its groups while the other still uses them
    parallel_state.destroy_model_parallel()
