"""vLLM's own decoder layers, with random mHC weights and one-line sublayers."""

import importlib
from types import SimpleNamespace

import torch

from benchmarks.models.stand_ins import attention, feed_forward
from slotmap import mhc, reference
from tests.integrations.vllm.source import GLM_MODEL, MOE_OUTPUT, V4_MODEL, V41_MODEL
from tests.support.decoder import assert_near

STREAMS = 4
HIDDEN = 1024
TOLERANCE = 1e-2  # for four boundaries, each of which rounds to bf16


def activations(device, *shape):
    return torch.randn(*shape, HIDDEN, device=device, dtype=torch.bfloat16)


def _make_layer(module, name, hidden, device, config, **attributes):
    cls = getattr(importlib.import_module(module), name)
    layer = cls.__new__(cls)
    torch.nn.Module.__init__(layer)
    for part in ("attn", "ffn"):
        fn = torch.randn(24, STREAMS * hidden, device=device) * (STREAMS * hidden) ** -0.5
        gain = (torch.rand(hidden, device=device) + 0.5).bfloat16()
        attributes |= {
            f"hc_{part}_fn": fn,
            f"hc_{part}_fn_broadcast": fn.view(24, STREAMS, hidden).sum(1),
            f"hc_{part}_scale": torch.rand(3, device=device) + 0.5,
            f"hc_{part}_base": torch.randn(24, device=device),
            f"{part}_norm": SimpleNamespace(weight=gain, variance_epsilon=config.norm_eps),
        }
    vars(layer).update(
        attributes, config=config, rms_norm_eps=config.rms_eps, hc_eps=config.pre_eps
    )
    return layer


def _deepseek_layer(module, hidden, device, config, **attributes):
    defaults = {
        "hc_mult": STREAMS,
        "hc_post_alpha": config.post_multiplier,
        "hc_sinkhorn_iters": config.sinkhorn_iters,
        "use_sequence_parallel": False,
        "attn": lambda positions, x, scaling: attention(x),
        "ffn": lambda x, input_ids, metadata: feed_forward(x),
    }
    return _make_layer(
        module, "DeepseekV4DecoderLayer", hidden, device, config, **defaults | attributes
    )


def v4_layer(hidden, device, config):
    return _deepseek_layer(V4_MODEL, hidden, device, config)


def v41_layer(hidden, device, config, **attributes):
    defaults = {
        "engram": None,
        "mhc_stream": None,
        "mhc_overlap_max_tokens": 48,
        "ampere_mhc": False,
        "fuse_mhc_all_reduce": False,
        "hc_attn_boundary_weight": None,
        "hc_ffn_boundary_weight": None,
    }
    return _deepseek_layer(V41_MODEL, hidden, device, config, **defaults | attributes)


def glm_layer(hidden, device, config, index):
    """Layer `index` of two."""
    ops = importlib.import_module("vllm.model_executor.layers.mhc")

    def forward_of(op):
        return op.__new__(op).forward_cuda

    layer = _make_layer(
        GLM_MODEL, "Glm5NextDecoderLayer", hidden, device, config,
        mhc=True, n=STREAMS, layer_idx=index, num_hidden_layers=2,
        is_mtp_layer=False, is_sequence_parallel=False, use_mega_mhc=False, _mlp_is_moe=False,
        mhc_post_mult_value=config.post_multiplier, mhc_sinkhorn_iterations=config.sinkhorn_iters,
        hc_attn_fn_split=None, hc_ffn_fn_split=None,
        mhc_pre_op=forward_of(ops.MHCPreOp),
        mhc_post_op=forward_of(ops.MHCPostOp),
        mhc_fused_post_pre_op=forward_of(ops.MHCFusedPostPreOp),
        self_attn=lambda hidden_states, positions: attention(hidden_states),
        mlp=feed_forward,
    )  # fmt: skip
    vars(layer).update(input_layernorm=layer.attn_norm, post_attention_layernorm=layer.ffn_norm)
    return layer


def run_v4(layers, x, reuse_residual=False):
    """Returns the last residual. `x` is an embedding, or the streams from an earlier stage."""
    positions, post, comb, residual = x[:, 0], None, None, None
    for layer in layers:
        x, residual, post, comb = layer.forward(
            x, positions, None, post, comb, residual, reuse_residual=reuse_residual
        )
    return importlib.import_module(V4_MODEL).mhc_post_tilelang(x, residual, post, comb)


def run_v41(layers, x, pre_mix=None):
    """Returns the last residual, its collapse, and the stream mean that the last layer took."""
    model = importlib.import_module(V41_MODEL)
    positions, post, comb, residual = x[:, 0], None, None, None
    for layer in layers:
        x, residual, post, comb, pre_mix, mean = layer.forward(
            x, positions, None, pre_mix, post, comb, residual, capture_previous_aux=True
        )
    if layer.fuse_mhc_all_reduce:
        x = model.boundary_all_reduce(x)
    residual = model.mhc_post_tilelang(x, residual, post, comb)
    return residual, model.hc_collapse_triton(residual, pre_mix), mean


def run_glm(layers, x):
    """Returns the mean of the last residual's streams."""
    positions, state = x[:, 0], ()
    for layer in layers:
        x, *state = layer.forward(positions, x, *state)
    return x


def run_reference(layers, x, pre_mix="own"):
    """Returns the last residual and mix. Any `pre_mix` but "own" is carried from there on."""
    residual = x if x.dim() == 3 else x[:, None].expand(-1, STREAMS, -1)
    for layer in layers:
        for part, sublayer in (("attn", attention), ("ffn", feed_forward)):
            weights = [getattr(layer, f"hc_{part}_{name}") for name in ("fn", "scale", "base")]
            gain = getattr(layer, f"{part}_norm").weight
            new = reference.pre(
                residual, *weights, pre_mix=pre_mix, norm_weight=gain, config=layer.config
            )
            residual = reference.post(
                sublayer(new.layer_input), residual, new.post_mix, new.comb_mix
            )
            if not (isinstance(pre_mix, str) and pre_mix == "own"):
                pre_mix = new.pre_mix
    return residual, pre_mix


def check_v41(results, stack, x, pre_mix="first"):
    residual, last_mix = run_reference(stack, x, pre_mix)
    mean = run_reference(stack[:1], x, pre_mix)[0].mean(1)
    for got, expected in zip(
        results, (residual, reference.collapse(residual, last_mix), mean), strict=True
    ):
        assert_near(got, expected, TOLERANCE)


class TwoRanks:
    """Stands in for tensor parallelism: a sublayer gives half its output, an all-reduce doubles."""

    capacity = 12

    def __init__(self):
        self.reductions = []

    def all_reduce(self, x, kind="plain"):
        self.reductions.append(kind)
        return 2 * x

    def __call__(self, x, *rest, kind="fused"):
        """The kernel that fuses the all-reduce with the post step and the collapse."""
        *mixes, gain, eps = rest
        assert eps == ODD_CONFIG.norm_eps and all(t.is_contiguous() for t in mixes)
        x = self.all_reduce(x, kind)
        return reference.post_collapse(x, *mixes, norm_weight=gain, config=ODD_CONFIG)[:2]

    def finalize(self, routed, weights, rows, shared, *rest):
        return self(routed + shared, *rest, kind="moe")


class HalfFeedForward:
    def __init__(self, defers):
        self.defers = defers

    def __call__(self, x, input_ids, metadata):
        return feed_forward(x) / 2

    def defers_finalize(self, tokens):
        return self.defers and tokens <= TwoRanks.capacity

    def forward_unfinalized(self, x, input_ids):
        moe = importlib.import_module(MOE_OUTPUT)
        quarter = feed_forward(x) / 4
        return moe.MoEOutput(moe.UnfinalizedMoEOutput(quarter, None, None), quarter)


# Large and unlike, so that a constant in the wrong place shows. vLLM has one `hc_eps` for two.
ODD_CONFIG = mhc.Config(0.3, 0.05, 0.05, 1.5, 3, 0.7)
