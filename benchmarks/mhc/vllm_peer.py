"""One boundary of the chain on vLLM's own kernels."""

import importlib
import importlib.util
from functools import cache
from types import ModuleType

from torch import Tensor
from torch.cuda import Stream

from slotmap._chain import CONFIG, Form, State, Weights

_CONSTANTS = (
    CONFIG.rms_eps,
    CONFIG.pre_eps,
    CONFIG.sinkhorn_eps,
    CONFIG.post_multiplier,
    CONFIG.sinkhorn_iters,
)


def forms() -> dict[str, Form]:
    found = {"plain_vllm": Form(plain, is_mhc=False), "vllm": Form(on_one_stream)}
    if importlib.util.find_spec("cutlass"):
        found["vllm_side"] = Form(as_v41_runs)
    return found


def plain(x: Tensor, state: State, weights: Weights, side: Stream) -> tuple[Tensor, State]:
    """The boundary of a model without mHC, in one kernel."""
    from vllm._custom_ops import fused_add_rms_norm

    fused_add_rms_norm(x, state.residual, weights.gain, CONFIG.norm_eps)
    return x, state


def on_one_stream(x: Tensor, state: State, weights: Weights, side: Stream) -> tuple[Tensor, State]:
    """TileLang and DeepGEMM."""
    kernels = importlib.import_module("vllm.model_executor.kernels.mhc.tilelang")
    arguments = x, *state[:3], *weights[:3], *_CONSTANTS
    norm = {"norm_weight": weights.gain, "norm_eps": CONFIG.norm_eps}
    if state.pre_mix is None:
        residual, post, comb, layer_input = kernels.mhc_fused_post_pre_tilelang(*arguments, **norm)
        return layer_input, State(residual, post, comb, None)
    residual, post, comb, layer_input, pre, _ = kernels.mhc_fused_post_pre_delayed_tilelang(
        *arguments, pre_mix=state.pre_mix, **norm
    )
    return layer_input, State(residual, post, comb, pre)


@cache
def _v41_ops(hidden: int) -> ModuleType:
    ops = importlib.import_module("vllm.models.deepseek_v41.nvidia.ops.mhc")
    if ops.use_ampere_mhc():
        ops.prepare_ampere_mhc(hidden)
    return ops


def as_v41_runs(x: Tensor, state: State, weights: Weights, side: Stream) -> tuple[Tensor, State]:
    """vLLM's own choice: for a small batch, the CuTe DSL kernels with a side stream."""
    ops = _v41_ops(x.shape[1])
    most = ops.ampere_mhc_max_tokens() or ops.MHC_OVERLAP_MAX_TOKENS
    stream = side if len(x) <= most else None
    residual, post, comb, layer_input, pre, _ = ops.mhc_shifted_post_pre(
        *(x, *state[:3], *weights[:3], *_CONSTANTS),
        pre_mix=state.pre_mix,
        norm_weight=weights.gain,
        norm_eps=CONFIG.norm_eps,
        stream=stream,
    )
    return layer_input, State(residual, post, comb, pre, stream)
