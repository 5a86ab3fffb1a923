"""One boundary of the chain on SGLang's own kernels, chosen as SGLang chooses them on Hopper.

SGLang and vLLM pin different versions of torch, so the kernels run from SGLang's published source,
in $SLOTMAP_SGLANG_SOURCE. They need Triton, TileLang and DeepGEMM, which vLLM brings along.
"""

import importlib
from functools import cache
from types import SimpleNamespace
from typing import Any

from torch import Tensor
from torch.cuda import Stream

from slotmap._chain import CONFIG, State, Weights

_KERNELS = "sglang.kernels.ops.layernorm.mhc"
_V41 = "sglang.srt.models.deepseek_v4_mhc"
_DECODE = SimpleNamespace(forward_mode=SimpleNamespace(is_decode=lambda: True))


def boundary(x: Tensor, state: State, weights: Weights, side: Stream) -> tuple[Tensor, State]:
    """SGLang's modules must be importable: see `benchmarks.models.sglang_source`."""
    if state.pre_mix is not None:
        return _as_v41_runs(x, state, weights, side)
    residual, post, comb, layer_input = importlib.import_module(_KERNELS).mhc_fused_post_pre(
        *(x, *state[:3], *weights[:3]),
        rms_eps=CONFIG.rms_eps,
        hc_pre_eps=CONFIG.pre_eps,
        hc_sinkhorn_eps=CONFIG.sinkhorn_eps,
        hc_post_mult_value=CONFIG.post_multiplier,
        sinkhorn_repeat=CONFIG.sinkhorn_iters,
        norm_weight=weights.gain,
        norm_eps=CONFIG.norm_eps,
    )
    return layer_input, State(residual, post, comb, None)


def _as_v41_runs(x: Tensor, state: State, weights: Weights, side: Stream) -> tuple[Tensor, State]:
    v41, hc = importlib.import_module(_V41), _prepare(weights)
    residual = v41.post(hc.cfg, x, state.residual, state.post_mix.flatten(1), state.comb_mix)
    stream = side if v41.use_stats_stream(hc.cfg, _DECODE, residual) else None
    v41.fork_stats_stream(stream)
    # Between 96 and 4,096 tokens SGLang's `combine` goes on to a norm from another package. Its
    # kernel for the other sizes, which fuses the two, stands in there.
    fused = importlib.import_module("sglang.kernels.ops.layernorm.hc_combine_norm").hc_combine_norm
    layer_input = fused(residual.flatten(1), state.pre_mix, weights.gain, CONFIG.norm_eps)
    pre, post, comb = v41.mix_stats(hc, residual, stream)
    return layer_input, State(residual, post, comb, pre, stream)


@cache
def _prepare(weights: Weights) -> Any:
    """What SGLang makes of a sublayer's weights once they are loaded."""
    v41, hidden = importlib.import_module(_V41), len(weights.gain)
    config = v41.HcConfig(
        4, CONFIG.sinkhorn_iters, CONFIG.pre_eps, CONFIG.rms_eps, hidden, True, False
    )
    norm = SimpleNamespace(weight=weights.gain, variance_epsilon=CONFIG.norm_eps)
    parts = importlib.import_module(_KERNELS).split_bf16_hc_weight(weights.fn)
    return v41.HcSubLayer(config, *weights[:3], norm, bf16_parts=parts)
