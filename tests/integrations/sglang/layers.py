"""SGLang's own decoder layers, built by their constructors, around one-line sublayers.

Each class is two layers and what its model does before and after them.
"""

import importlib

import torch

from benchmarks.models.sglang_source import BOUNDARIES
from benchmarks.models.stand_ins import Attention, FeedForward, RMSNorm, Settings
from tests.integrations.sglang.source import kernels, model
from tests.support.decoder import randomize

STREAMS = 4
DEPTH = 2


def make_config(hidden, **fields):
    """The constants are large and unlike, so that one in the wrong place shows."""
    shared = {
        "hidden_size": hidden, "hc_mult": STREAMS, "num_hidden_layers": DEPTH,
        "rms_norm_eps": 0.3, "hc_eps": 0.05, "hc_sinkhorn_iters": 3,
        "hc_post_mult_value": 1.5, "hc_magnitude": 1.5,
        "n_routed_experts": None, "first_k_dense_replace": DEPTH, "moe_layer_freq": 1,
        "mlp_layer_types": ["dense"] * DEPTH, "mla_layer_ids": [], "vision_n_layers": 0,
    }  # fmt: skip
    return Settings(**shared | fields)


def make_batch(mode):
    modes = importlib.import_module("sglang.srt.model_executor.forward_mode").ForwardMode
    return Settings(forward_mode=modes[mode], residual_stream=None, attn_cp_metadata=None)


def _residual_batch():
    return importlib.import_module(f"{BOUNDARIES}.residual.batch")


def _stack(make_layer, **options):
    with importlib.import_module(BOUNDARIES).layer_stack(**options):
        return torch.nn.ModuleList(make_layer(index) for index in range(DEPTH))


class Model(torch.nn.Module):
    def __init__(self, hidden, device="cpu", **fields):
        super().__init__()
        self.config = make_config(hidden, **fields)
        self.build()
        randomize(self).to(device)

    @torch.no_grad()
    def forward(self, embedding, mode="DECODE"):
        batch = make_batch(mode)
        _residual_batch().start(batch)
        return self.run(embedding, torch.arange(len(embedding)), batch)


class DeepSeekV4(Model):
    carries_mix = False

    def build(self):
        v4 = model("deepseek_v4")
        v4.MQALayer = Attention
        self.config.hc_pre_from_prev_sublayer = self.carries_mix
        self.layers = _stack(
            lambda index: v4.DeepseekV4CudaDecoderLayer(self.config, index),
            final_read=v4.hc_boundary.FinalRead(),
        )
        self.hc_head_fn, self.hc_head_base, self.hc_head_scale = v4.make_hc_head_params(
            STREAMS, self.config.hidden_size
        )
        self.norm_eps = self.rms_norm_eps = self.config.rms_norm_eps
        self.hc_eps = self.config.hc_eps

    def run_layers(self, x, positions, batch):
        for layer in self.layers:
            x = layer(positions, x, None, batch, None)
        final_read = model("deepseek_v4_boundary").FinalRead()
        return _residual_batch().read_output(x, batch, final_read, None)

    def run(self, x, positions, batch):
        """Ends with the heads of the model, of its MTP draft and of its DSpark draft."""
        v4 = model("deepseek_v4")
        x = self.run_layers(x[:, None].repeat(1, STREAMS, 1), positions, batch)
        weights = self.hc_head_fn, self.hc_head_scale, self.hc_head_base
        heads = [
            v4.DeepseekV4Model.hc_head(self, x, *weights),
            model("deepseek_v4_nextn").DeepseekV4ModelNextN.hc_head(self, x, *weights),
            v4.hc_head_torch(x, *weights, norm_eps=self.norm_eps, hc_eps=self.hc_eps),
        ]
        return torch.stack(heads, 1)


class DeepSeekV41(DeepSeekV4):
    carries_mix = True

    def run(self, x, positions, batch):
        state = model("deepseek_v4_mhc").HcState(x[:, None].repeat(1, STREAMS, 1))
        state = self.run_layers(_residual_batch().set_written(state, batch), positions, batch)
        return kernels().mhc_combine(state.residual.flatten(1), state.pre, STREAMS, x.dtype)


class Glm(Model):
    def build(self):
        self.config.mhc = True
        self.layers = _stack(lambda i: model("glm5_next").Glm5NextDecoderLayer(self.config, i))

    def run(self, x, positions, batch):
        for layer in self.layers:
            x, _ = layer(positions, x, batch, None)
        return _residual_batch().take_output(x, batch)


class Xing(Glm):
    def build(self):
        self.layers = _stack(lambda i: model("xing4_0").Xing4_0DecoderLayer(self.config, i))


class Ernie(Model):
    def build(self):
        ernie = model("ernie55")
        ernie.Ernie5_5HcaAttention, ernie.Ernie5_5MLP = Attention, FeedForward
        self.layers = torch.nn.ModuleList(
            ernie.Ernie5_5DecoderLayer(self.config, index, None, "") for index in range(DEPTH)
        )
        self.head = ernie.Ernie5_5HcHead(self.config)

    def run(self, x, positions, batch):
        x = x[:, None].repeat(1, STREAMS, 1)
        for layer in self.layers:
            x = layer(positions, x, batch, None)
        return self.head(x)


class Hy(Model):
    def build(self):
        hy = model("hunyuan_v4")
        hy.HYV4Attention = Attention
        self.layers = _stack(lambda index: hy.HYV4DecoderLayer(self.config, index))
        self.build_head()

    def build_head(self):
        self.head = model("hunyuan_v4").HYV4HCHeadLayer(self.config, "")
        self.norm = RMSNorm(self.config.hidden_size, self.config.rms_norm_eps)

    def run(self, x, positions, batch):
        for layer in self.layers:
            x, _ = layer(positions, x, batch, None)
        return self.head(_residual_batch().take_output(x, batch), self.norm)


class HyFlash(Hy):
    def build(self):
        flash = model("hunyuan_v4_flash")
        flash.HYV4FlashAttention, flash.HYV4FlashDenseMLP = Attention, FeedForward
        self.layers = torch.nn.ModuleList(
            flash.HYV4FlashDecoderLayer(self.config, index, None, "", None)
            for index in range(DEPTH)
        )
        for sublayer in (self.layers[0].self_attn, self.layers[0].mlp, self.layers[1].mlp):
            sublayer.out_norm = RMSNorm(self.config.hidden_size, self.config.rms_norm_eps)
        self.build_head()

    def run(self, x, positions, batch):
        pending = None
        for layer in self.layers:
            x, pending = layer(positions, x, batch, None, None, pending)
        return self.head(layer._finish_post(x, pending), self.norm)


MODELS = [DeepSeekV4, DeepSeekV41, Glm, Xing, Ernie, Hy, HyFlash]
