"""What the plugin replaces in SGLang: module -> name -> replacement.

A function that chooses among SGLang's backends is replaced along with the kernels, so that no
`SGLANG_OPT_*` setting takes a model off slotmap while the log says that it is live.
"""

from pathlib import Path

from slotmap.integrations._digests import Digests, Part
from slotmap.integrations._patching import Around, Targets, Used, do_nothing
from slotmap.integrations.sglang import _fp8, _mhc_hy, _mhc_v4, _mhc_v41

_KERNELS = "sglang.kernels.ops.layernorm"
_MODELS = "sglang.srt.models"
_QUANTIZATION = "sglang.srt.layers.quantization"

_READ_WITH_COPY = Around(_fp8.read_with_copy, needs_known_code=True)

# They choose among the kernels that are replaced.
OVERRIDDEN_SETTINGS = (
    "SGLANG_OPT_DEEPGEMM_HC_PRENORM",
    "SGLANG_OPT_USE_FLASHINFER_MHC",
    "SGLANG_OPT_USE_TILELANG_MHC_POST",
    "SGLANG_OPT_USE_TILELANG_MHC_PRE",
)

_MHC: Targets = {
    f"{_KERNELS}.mhc": {
        "mhc_pre": _mhc_v4.pre,
        "mhc_post": _mhc_v4.post,
        "mhc_fused_post_pre": _mhc_v4.post_pre,
        "mhc_combine": _mhc_v41.collapse,
        "_mhc_pre_dispatch": _mhc_v4.pre_on_any_backend,
        "_mhc_post_dispatch": _mhc_v4.post,
        "prewarm_mhc_pre": do_nothing,
        # SGLang refuses to update weights online while it holds such copies of `fn`.
        "split_bf16_hc_weight": do_nothing,
        "split_tf32_hc_weight": do_nothing,
    },
    f"{_KERNELS}.mhc_head": {"fused_hc_head": _mhc_v4.head},
    f"{_MODELS}.deepseek_v4": {
        "DeepseekV4DecoderLayerBase.hc_pre": _mhc_v4.deepseek_pre,
        "hc_head_torch": _mhc_v4.dspark_head,
    },
    f"{_MODELS}.deepseek_v4_nextn": {"DeepseekV4ModelNextN.hc_head": _mhc_v4.nextn_head},
    f"{_MODELS}.deepseek_v4_mhc": {
        "post": _mhc_v4.deepseek_post,
        "_mix_stats_impl": _mhc_v41.coefficients,
        "_combine": Around(_mhc_v41.collapse_and_norm),
        "_post_fusion": Around(_mhc_v41.post_and_more),
        "run_attn_post": Around(_mhc_v41.leave_mixes_to_the_stream),
        "run_moe_post": Around(_mhc_v41.leave_mixes_to_the_stream),
        "_can_use_mega_mhc": Used("cfg"),
        "HcConfig": Used("mult sinkhorn_iters eps rms_eps hidden pre_from_prev cp_prefill"),
        "HcSubLayer": Used("cfg fn scale base norm tf32_parts bf16_parts"),
        "HcState": Used("streams pre input stats"),
        "HcNormed": Used("rows"),
        # A new field here might be one more quantizer.
        "HcNextBoundary": Used(
            "norm accepts_mxfp8 norm_fusable hc accepts_mxfp8_deepgemm mega_moe_input extend"
        ),
    },
    # The FP8 copy.
    f"{_MODELS}.deepseek_v4_boundary": {
        "HcReadCall.read": _READ_WITH_COPY,
        "HcReadCall.update_and_read": _READ_WITH_COPY,
        "ReadState": Used("streams post comb quantized stats stats_stream call"),
    },
    f"{_QUANTIZATION}.fp8_utils": {"_fp8_block_gemv_enabled": Used()},
    f"{_MODELS}.glm5_next": {"Glm5NextDecoderLayer.hc_ffn_post_pre": _mhc_v4.glm_post_pre},
    f"{_MODELS}.xing4_0": {"mHCModule.hc_pre": _mhc_v4.xing_pre},
    f"{_MODELS}.hunyuan_v4": {
        "HYV4HCLayer.pre": _mhc_hy.pre,
        "HYV4HCLayer.post": _mhc_hy.post,
        "HYV4HCLayer.post_pre": _mhc_hy.post_pre,
        "HYV4HCHeadLayer.forward": _mhc_hy.head,
    },
    # Flash's cluster kernel, which fuses a quantizer, is chosen above these and so stays.
    f"{_KERNELS}.hy4_ihc": {
        "_hy4_ihc_post_pre_norm_triton": Around(_mhc_hy.faster_flash_boundary),
        "fused_hy4_ihc_post": _mhc_hy.post,
    },
    "sglang.srt.batch_invariant_ops.batch_invariant_ops": {
        "is_batch_invariant_mode_enabled": Used(),
    },
    "sglang.srt.distributed.device_communicators.pynccl_allocator": {
        "use_symmetric_memory": Used("group_coordinator disabled"),
    },
    "sglang.srt.layers.dp_attention": {"is_allocation_symmetric": Used()},
    "sglang.srt.layers.moe.utils": {"is_tbo_enabled": Used()},
    "sglang.srt.runtime_context": {"get_parallel": Used()},
}

_LAYERS = (
    f"{_MODELS}.deepseek_v4.DeepseekV4DecoderLayerBase.refresh_mhc_norm_weight_cache",
    f"{_MODELS}.hunyuan_v4.HYV4DecoderLayer.forward",
    f"{_MODELS}.hunyuan_v4_flash.HYV4FlashDecoderLayer._ihc_pre",
)

# They take a quantized input to the GEMM that they would have quantized it for.
_FP8_CONSUMERS = (
    f"{_MODELS}.deepseek_v4.DeepseekV4CudaDecoderLayer.forward",
    f"{_QUANTIZATION}.fp8.Fp8LinearMethod.apply",
    f"{_QUANTIZATION}.fp8_utils.{_fp8.DEEPGEMM}",
    f"{_QUANTIZATION}.fp8_utils.{_fp8.TRITON}",
    f"sglang.kernels.ops.quantization.fp8_kernel.{_fp8.QUANTIZER}",
)

PARTS = {"mhc": Part(_MHC, _LAYERS + _FP8_CONSUMERS)}

DIGESTS = Digests(
    Path(__file__).with_name("digests.ini"),
    general=(
        # Settings, devices, batches and the compilers' plumbing.
        "sglang.kernels.arch", "sglang.kernels.jit", "sglang.srt.distributed", "sglang.srt.environ",
        "sglang.srt.layers.dp_attention", "sglang.srt.model_executor", "sglang.srt.runtime_context",
        "sglang.srt.server_args", "sglang.srt.utils", "sglang.test", "*.batch_invariant_ops",
        "*.deep_gemm_wrapper.configurer", "*.deepseek_common.utils", "sglang.srt.layers.attention",
        # Only the type of an argument, whose gain and epsilon we take.
        "sglang.srt.layers.layernorm.RMSNorm",
        # Other hardware.
        "*.amd", "*.hardware_backend", "*.npu",
        # A whole model calls only the last post step and the head.
        "*Model._forward_impl",
    ),
)  # fmt: skip
