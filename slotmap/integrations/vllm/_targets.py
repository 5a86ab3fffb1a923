"""What the plugin replaces in vLLM: part -> module -> name -> replacement.

V4.1's `mhc_shifted_post_pre` stays vLLM's, so it still decides where the all-reduce runs, and then
calls ours. So do `hc_expand` and `hc_collapse_triton`, which ours do not beat.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from slotmap.integrations._digests import Digests, Part
from slotmap.integrations._patching import Around, Class, Targets, Used, do_nothing
from slotmap.integrations.vllm import _fp8, _mhc_hy, _mhc_v4, _mhc_v41, _neighbours, _side_stream
from slotmap.integrations.vllm._block_tables import BlockTables
from slotmap.integrations.vllm._twin_tables import TwinTables


def _never_split(residual: Any, width: int, norm_weight: Any) -> bool:
    """Keeps SM80's prefill off a path that calls the TileLang epilogue directly."""
    return False


def _run_v4_layer(forward: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    return _fp8.offer_within(partial(_side_stream.fork_within, forward), self, *args, **kwargs)


_KERNELS = "vllm.model_executor.kernels.mhc"
_V41 = "vllm.models.deepseek_v41.nvidia"

# A changed layer might read the mixes where we do not join, and keep its signature.
_FORKING_LAYER = Around(_side_stream.fork_within, needs_known_code=True)

_BLOCK_TABLES: Targets = {
    "vllm.v1.worker.gpu.block_table": {
        "BlockTables": Class(
            BlockTables, internal=("init_block_table_layout_tensors",), verified=TwinTables.of
        ),
    },
}

_MHC: Targets = {
    f"{_KERNELS}.tilelang": {
        "mhc_pre_tilelang": _mhc_v4.pre,
        "mhc_pre_broadcast_tilelang": _mhc_v4.pre_broadcast,
        "mhc_post_tilelang": _mhc_v4.post,
        "mhc_fused_post_pre_tilelang": _mhc_v4.post_pre,
        "mhc_fused_post_pre_tilelang_reuse_residual": _mhc_v4.post_pre_in_place,
        "hc_head_fused_kernel_tilelang": _mhc_v4.head,
        "mhc_pre_delayed_tilelang": _mhc_v41.pre_delayed,
        "mhc_fused_post_pre_delayed_tilelang": _mhc_v41.post_pre_delayed,
    },
    # GLM reaches the functions above through torch ops, which hold on to the originals.
    "vllm.model_executor.layers.mhc": {
        "MHCPreOp.forward_cuda": _mhc_v4.pre_op,
        "MHCPostOp.forward_cuda": _mhc_v4.post,
        "MHCFusedPostPreOp.forward_cuda": _mhc_v4.post_pre_op,
    },
    f"{_V41}.ops.mhc": {
        "mhc_pre_delayed_ampere": _mhc_v41.pre_delayed,
        "mhc_pre_delayed_overlap": _mhc_v41.pre_delayed,
        "prepare_ampere_mhc": do_nothing,
        "_split_projection": _never_split,
        "mhc_shifted_post_pre": Around(_side_stream.join_before),
    },
    f"{_V41}.specialized_decode.ampere.mhc": {
        "mhc_post_pre": _mhc_v41.post_pre_small_batch,
        "mhc_coefficients": _mhc_v41.coefficients,
    },
    "vllm.models.hy_v4.nvidia.hc": {
        "IHCBoundary.supported": _mhc_hy.is_supported,
        "IHCBoundary.forward": _mhc_hy.boundary,
        "HYV4HCLayer.post": _mhc_hy.post,
        "HYV4HCHeadLayer.fused_post": _mhc_hy.post_and_head,
    },
    # The FP8 copy.
    "vllm.model_executor.layers.quantization.utils.fp8_utils": {
        _fp8.QUANTIZER: Around(_fp8.hand_over, needs_known_code=True),
    },
    "vllm.utils.deep_gemm": {"is_deep_gemm_e8m0_used": Used()},
    # The side stream.
    "vllm.models.deepseek_v4.nvidia.model": {
        "DeepseekV4DecoderLayer.forward": Around(_run_v4_layer, needs_known_code=True),
    },
    f"{_V41}.model": {"DeepseekV4DecoderLayer.forward": _FORKING_LAYER},
    "vllm.models.glm5next.common.model": {
        "Glm5NextDecoderLayer.forward": _FORKING_LAYER,
        "Glm5NextDecoderLayer.hc_fused_post_pre": Around(_side_stream.join_before),
    },
    "vllm.config.compilation": {"CUDAGraphMode": Used()},
    "vllm.forward_context": {"get_forward_context": Used(), "is_forward_context_available": Used()},
    "vllm.v1.worker.ubatching": {"dbo_enabled": Used("schedule")},
    "vllm.models.deepseek_v41.common.engram": {
        "Engram.prepare_embeddings": Around(_neighbours.start_lookup),
        "Engram._ready_rows": Around(_neighbours.join_lookup),
    },
    # The warm-ups of kernels that nothing calls any more.
    f"{_V41}.specialized_decode.runtime.warmup": {"_warm_up_mhc": do_nothing},
    f"{_KERNELS}.tilelang_kernels": {
        "_HC_PRENORM_GEMM_TILELANG_KERNEL.register_warmup": do_nothing,
        "_MHC_PRE_BIG_FUSE_TILELANG_KERNEL.register_warmup": do_nothing,
        "_MHC_POST_TILELANG_KERNEL.register_warmup": do_nothing,
        "_MHC_FUSED_TILELANG_KERNEL.register_warmup": do_nothing,
        "_HC_HEAD_FUSED_TILELANG_KERNEL.register_warmup": do_nothing,
    },
    f"{_KERNELS}.warmup": {
        "MHC_PRE_NORM_KERNEL.register_warmup": do_nothing,
        "HC_PRENORM_GEMM_KERNEL.register_warmup": do_nothing,
    },
}

_HY_LAYERS = tuple(
    f"vllm.models.hy_v4.nvidia.model.HYV4DecoderLayer.{method}"
    for method in ("init_ihc_boundaries", "forward_ihc_fused", "_forward_ihc")
)

# They carry V4's layer input towards the quantizer, and write nothing to it.
_V4_SUBLAYERS = (
    "vllm.models.deepseek_v4.attention.DeepseekV4Attention.forward",
    "vllm.models.deepseek_v4.attention.DeepseekV4Attention._run_parallel_input_projections",
    "vllm.models.deepseek_v4.attention.DeepseekV4Attention._fused_wqa_wkv_gemm",
    "vllm.models.deepseek_v4.nvidia.model.DeepseekV4MoE.forward",
    "vllm.models.deepseek_v4.nvidia.model.DeepseekV4MoE._forward_fused_moe",
)

PARTS = {"block_tables": Part(_BLOCK_TABLES), "mhc": Part(_MHC, _HY_LAYERS + _V4_SUBLAYERS)}

DIGESTS = Digests(
    Path(__file__).with_name("digests.ini"),
    general=(
        # Settings, devices, memory and the compilers' plumbing.
        "vllm.config", "vllm.distributed", "vllm.envs", "vllm.logger", "vllm.platforms",
        "vllm.model_executor.warmup", "vllm.triton_utils", "vllm.utils.deep_gemm._*",
        "vllm.utils.import_utils", "vllm.utils.platform_utils", "vllm.utils.torch_utils",
        "vllm.v1.worker.gpu.buffer_utils.Uva*",
        # Other hardware.
        "*.amd", "*.cpu", "*.xpu",
        # A whole model calls only the last post step and the head, outside every fork.
        "*Model.forward",
    ),
)  # fmt: skip
