"""The modules of SGLang that run as published, and a single rank for them to run on."""

import contextlib
import dataclasses
import importlib
import importlib.util
import sys
from contextlib import AbstractContextManager

import torch

from benchmarks.models.published_source import PublishedSource, Values
from benchmarks.models.stand_ins import Attention, Experts, FeedForward, Linear, RMSNorm, Settings
from slotmap.integrations._patching import replaced
from slotmap.integrations.sglang._targets import PARTS

KERNELS = "sglang.kernels.ops.layernorm"
MODELS = "sglang.srt.models"
BOUNDARIES = "sglang.srt.layers.layer_boundary"
LOADER = "sglang.srt.plugins"
ALLOCATOR = "sglang.srt.distributed.device_communicators.pynccl_allocator"

TARGETS = PARTS["mhc"].targets
REPLACED = replaced(TARGETS)

_MODELS = ("deepseek_v4_boundary", "deepseek_common.moe_transport", "ernie55", "hunyuan_v4_flash")
SGLANG = PublishedSource(
    "sglang",
    frozenset(
        {
            *REPLACED,
            *(f"{MODELS}.{name}" for name in _MODELS),
            f"{MODELS}.deepseek_common.amd.deepseek_v4_fused_mhc",
            LOADER,
            f"{LOADER}.hook_registry",
            "sglang.srt.environ",
            "sglang.srt.model_executor.forward_mode",
            "sglang.test.kernels.mhc",
        }
    ),
    real_packages=(BOUNDARIES,),
)


_SIZES = ("tp", "attn_tp", "attn_dp", "attn_cp", "moe_tp", "moe_ep", "moe_dp", "pp")


HOPPER = Settings(is_sm90=True, device_sm=90)
BLACKWELL = Settings(is_blackwell=True, is_sm100=True, device_sm=100)


def on_one_rank(
    platform: Settings = HOPPER, source: PublishedSource = SGLANG, values: Values | None = None
) -> AbstractContextManager[None]:
    """Inside, SGLang is imported afresh, and takes itself to be alone on such a GPU."""
    group = Settings(world_size=1, ranks=[0])
    parallel = Settings(
        **{f"{name}_size": 1 for name in _SIZES},
        **{f"{name}_rank": 0 for name in _SIZES},
        **{f"{name}_group": group for name in _SIZES},
    )
    ours: Values = {
        "sglang.srt.runtime_context": {
            "get_parallel": lambda: parallel,
            "get_platform": lambda: platform,
        },
        f"{MODELS}.deepseek_common.utils": {"_is_cuda": True},
        "sglang.srt.layers.layernorm": {
            "RMSNorm": RMSNorm,
            "exact_rms_norm": lambda x, norm: norm(x),
        },
        f"{KERNELS}.mhc_post_combine_norm_decode": {"MAX_ROWS": 2048},
        "sglang.srt.layers.linear": {"ReplicatedLinear": Linear},
        "sglang.srt.layers.moe": {
            "get_moe_a2a_backend": lambda: Settings(is_none=lambda: True),
        },
        "sglang.srt.layers.moe.utils": {
            "is_tbo_enabled": lambda: False,
            "sum_post_experts_output": lambda x: x,
            "bound_moe_backends": lambda: Settings(boundary_reduction="ar"),
        },
        f"{MODELS}.deepseek_v2": {
            "MoEOutput": type("MoEOutput", (), {}),
            "DeepseekV2AttentionMLA": Attention,
            "DeepseekV2MLP": FeedForward,
            "DeepseekV2MoE": Experts,
        },
        ALLOCATOR: {"use_symmetric_memory": lambda *args, **kwargs: contextlib.nullcontext()},
    }
    return source.imported({**ours, **(values or {})})


_MORE_KERNELS = ("hc_combine_norm", "hy4_ihc_single_pass", "mhc_post_split_h")
_WITH_COMPILERS = dataclasses.replace(
    SGLANG,
    real=SGLANG.real | {f"{KERNELS}.{name}" for name in _MORE_KERNELS},
    stubbed_dependencies=(),
)
_DEEP_GEMM_WRAPPER = "sglang.srt.layers.deep_gemm_wrapper"


def with_triton(values: Values | None = None) -> AbstractContextManager[None]:
    """Without the plugin, and with no stub for the compilers of SGLang's kernels."""
    return on_one_rank(HOPPER, _WITH_COMPILERS, values)


def with_real_kernels() -> AbstractContextManager[None]:
    """As `with_triton`, and with the GPU and the DeepGEMM that the TileLang kernels need."""
    is_installed = "deep_gemm" in sys.modules or importlib.util.find_spec("deep_gemm")
    deep_gemm = importlib.import_module(f"{'' if is_installed else 'vllm.third_party.'}deep_gemm")
    deep_gemm.set_pdl(True)  # as both engines have it
    gpu = torch.cuda.get_device_properties(torch.cuda.current_device())
    arch = Settings(
        num_sms=gpu.multi_processor_count,
        is_sm=lambda *version: version == (gpu.major, gpu.minor)[: len(version)],
    )
    values: Values = {
        "sglang.kernels.arch": {"current_arch": lambda: arch},
        "sglang.kernels.jit.utils": {"is_arch_support_pdl": lambda: gpu.major >= 9},
        f"{_DEEP_GEMM_WRAPPER}.configurer": {"ENABLE_JIT_DEEPGEMM": True},
        f"{_DEEP_GEMM_WRAPPER}.entrypoint": {
            "tf32_hc_prenorm_gemm": lambda *args: deep_gemm.tf32_hc_prenorm_gemm(
                *args[:4], num_splits=args[4]
            )
        },
    }
    sys.modules.setdefault("deep_gemm", deep_gemm)
    return with_triton(values)
