"""The plugin says `shares_gpu` for each call, and only where there is a neighbour."""

import importlib

import pytest
import torch

from benchmarks.models.stand_ins import Settings
from tests.integrations.vllm import layers
from tests.integrations.vllm import source as vllm_source
from tests.support.decoder import record_calls


@pytest.fixture
def step():
    with vllm_source.imported("mhc") as step:
        yield step


@pytest.fixture
def shares_gpu(step, monkeypatch):
    """Runs a layer, and returns what its calls said."""
    said = record_calls(monkeypatch, lambda name, config=None, **_: config and config.shares_gpu)
    layer = layers.v4_layer(layers.HIDDEN, "cpu", layers.ODD_CONFIG)

    def run():
        said.clear()
        layers.run_v4([layer], layers.activations("cpu", 3))
        return said[:2]

    return run


def test_only_a_micro_batched_step_shares(step, shares_gpu):
    for step.has_micro_batches in False, True, False:
        assert shares_gpu() == [step.has_micro_batches] * 2


@pytest.mark.parametrize("on_the_host", [True, False])
def test_engram_shares_until_its_last_lookup_is_joined(on_the_host, shares_gpu):
    engram = importlib.import_module("vllm.models.deepseek_v41.common.engram").Engram
    first, last = (
        Settings(
            staged_rows=torch.zeros(3, 1),
            embed_tokens=Settings(lookup=lambda *args: None, dp_size=1),
            _prefetch_stream="a stream" if on_the_host else None,
            _prefetch_done=None,
            _start_prefetch=lambda *args: None,
        )
        for _ in range(2)
    )
    for module in first, last:
        engram.prepare_embeddings(module, torch.zeros(3))
    engram._ready_rows(first, 3)
    assert shares_gpu() == [on_the_host] * 2
    engram._ready_rows(last, 3)
    assert shares_gpu() == [False] * 2
