"""The modules of vLLM that the tests run as published."""

import contextlib
import dataclasses
import enum
import os
from unittest import mock

from benchmarks.models.published_source import PublishedSource
from benchmarks.models.stand_ins import Linear, RMSNorm
from slotmap.integrations._patching import merged, replaced
from slotmap.integrations.vllm._plugin import register
from slotmap.integrations.vllm._targets import PARTS

V4_MODEL = "vllm.models.deepseek_v4.nvidia.model"
V41_MODEL = "vllm.models.deepseek_v41.nvidia.model"
V41_OPS = "vllm.models.deepseek_v41.nvidia.ops.mhc"
GLM_MODEL = "vllm.models.glm5next.common.model"
MOE_OUTPUT = "vllm.model_executor.layers.fused_moe.moe_output"
HY_MODEL = "vllm.models.hy_v4.nvidia.model"
HY_FLASH_MODEL = "vllm.models.hy_v4_flash.nvidia.model"
KERNELS = "vllm.model_executor.kernels.mhc.tilelang"
TORCH_CODE = "vllm.model_executor.kernels.mhc.torch"
RAY_ENV = "vllm.ray.ray_env"

TARGETS = merged(part.targets for part in PARTS.values())
REPLACED = replaced(TARGETS)

_ALSO_REAL = HY_MODEL, HY_FLASH_MODEL, TORCH_CODE, MOE_OUTPUT, RAY_ENV, "vllm.envs"
VLLM = PublishedSource("vllm", frozenset({*REPLACED, *_ALSO_REAL}))

GraphMode = enum.Enum("GraphMode", "NONE PIECEWISE FULL")


@dataclasses.dataclass
class Step:
    """What vLLM knows of the step that is running."""

    cudagraph_runtime_mode: GraphMode = GraphMode.FULL
    has_context: bool = True
    has_micro_batches: bool = False


@contextlib.contextmanager
def imported(setting):
    """Inside, vLLM is imported afresh with SLOTMAP_VLLM=`setting`. Yields its `Step`."""
    step = Step()
    values = {
        "vllm.config.compilation": {"CUDAGraphMode": GraphMode},
        "vllm.forward_context": {
            "get_forward_context": lambda: step,
            "is_forward_context_available": lambda: step.has_context,
            "in_piecewise_cudagraph": lambda: step.cudagraph_runtime_mode is GraphMode.PIECEWISE,
        },
        "vllm.v1.worker.ubatching": {"dbo_enabled": lambda: step.has_micro_batches},
        "vllm.model_executor.layers.layernorm": {"RMSNorm": RMSNorm},
        "vllm.model_executor.layers.linear": {"ReplicatedLinear": Linear},
    }
    with VLLM.imported(values), mock.patch.dict(os.environ, SLOTMAP_VLLM=setting):
        register()
        yield step
