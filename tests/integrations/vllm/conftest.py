import importlib

import pytest
import torch

from benchmarks.models.stand_ins import attention
from slotmap import mhc
from tests.integrations.vllm import layers
from tests.integrations.vllm.layers import HIDDEN, ODD_CONFIG
from tests.integrations.vllm.source import V41_MODEL, V41_OPS


@pytest.fixture
def without_triton(monkeypatch):
    """Stands in for V4.1's two Triton kernels that the plugin leaves."""
    model = importlib.import_module(V41_MODEL)
    monkeypatch.setattr(model, "hc_expand", lambda x, streams: torch.stack([x] * streams, 1))
    monkeypatch.setattr(model, "hc_collapse_triton", mhc.collapse)


@pytest.fixture(params=["hopper", "blackwell"])
def v41_stack(request, monkeypatch, device, without_triton):
    """Makes two layers, on the paths that vLLM takes on that GPU, alone or over `TwoRanks`."""
    ops, is_hopper = importlib.import_module(V41_OPS), request.param == "hopper"
    monkeypatch.setattr(ops, "ampere_mhc_max_tokens", lambda: 48 * is_hopper)

    def make(ranks=None, defers=False, stream=None):
        stack = [
            layers.v41_layer(HIDDEN, device, ODD_CONFIG, ampere_mhc=is_hopper, mhc_stream=stream)
            for _ in range(2)
        ]
        if ranks:
            monkeypatch.setattr(ops, "_all_reduce_mhc", ranks)
            monkeypatch.setattr(ops, "get_tp_group", lambda: ranks)
            for layer in stack:
                layer.fuse_mhc_all_reduce = True
                layer.attn = lambda positions, x, scaling: attention(x) / 2
                layer.ffn = layers.HalfFeedForward(defers and layer is stack[0])
        return stack

    make.is_hopper = is_hopper
    return make
