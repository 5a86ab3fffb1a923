"""vLLM's own HY-V4 models with the plugin, against themselves in plain torch."""

import importlib

import pytest
import torch

from benchmarks.models.stand_ins import Attention, FeedForward, RMSNorm, Settings
from tests.integrations.vllm import source as vllm_source
from tests.support.decoder import assert_near, randomize, record_calls

pytestmark = pytest.mark.emulate

HIDDEN = 256
CONFIG = Settings(
    hidden_size=HIDDEN, enable_ihc=True, hc_mult=4, mlp_layer_types=["dense"] * 2,
    rms_norm_eps=0.3, hc_eps=0.05, hc_magnitude=1.5,
)  # fmt: skip


@torch.no_grad()
def run(x, is_flash, is_last_stage):
    hy = importlib.import_module(vllm_source.HY_MODEL)
    flash = importlib.import_module(vllm_source.HY_FLASH_MODEL)
    hy.HYV4MLAAttention = flash.HYV4FlashAttention = Attention
    hy.HYV4DecoderLayer.feed_forward_cls = flash.HYV4FlashFeedForward = FeedForward
    hy.get_pp_group = lambda: Settings(is_first_rank=True, is_last_rank=is_last_stage)
    hy.IntermediateTensors = lambda tensors: tensors["hidden_states"]
    layer = flash.HYV4FlashDecoderLayer if is_flash else hy.HYV4DecoderLayer

    model = hy.HYV4Model.__new__(hy.HYV4Model)
    torch.nn.Module.__init__(model)
    vars(model).update(
        start_layer=0, end_layer=2, enable_ihc=True, ihc_sequence_parallel=False, pp_buffers={}
    )
    model.ihc_sp_min_tokens = 0
    model.layers = torch.nn.ModuleList(layer(CONFIG, None, prefix=f"layers.{i}") for i in range(2))
    model.hc_head = hy.HYV4HCHeadLayer(CONFIG, HIDDEN, hc_eps=CONFIG.hc_eps)
    model.norm = RMSNorm(HIDDEN, CONFIG.rms_norm_eps)
    return randomize(model).to(x.device)(None, torch.arange(len(x)), inputs_embeds=x)


@pytest.mark.parametrize("is_last_stage", [True, False], ids=["last stage", "earlier stage"])
@pytest.mark.parametrize("is_flash", [False, True], ids=["HY-V4", "Flash"])
def test_hy(is_flash, is_last_stage, device, monkeypatch):
    x, calls = torch.randn(5, HIDDEN).bfloat16(), record_calls(monkeypatch)
    with vllm_source.imported("0"):
        expected = run(x, is_flash, is_last_stage)
    assert not calls
    with vllm_source.imported("mhc"):
        assert_near(run(x.to(device), is_flash, is_last_stage), expected, 1e-2)
    assert calls == ["pre", *["post_pre"] * 3, "post", *["head"] * is_last_stage]
