"""The features of Megatron's that the patch has not been tested with, and so refuses."""

from typing import Any

from torch import Tensor, nn

# Fields of `TransformerConfig`, each with the value that turns it off.
_OFF = {
    "use_fused_mhc": False,
    "cuda_graph_impl": "none",
    "context_parallel_size": 1,
    "fp8": None,
    "fp4": None,
    "cpu_offloading": False,
    "fine_grained_activation_offloading": False,
    "overlap_moe_expert_parallel_comm": False,
}
# Attributes that torch's FSDP2 sets on a module, and that Megatron's two FSDPs set on a weight.
_FSDP_MARKS = {"_is_fsdp_managed_module", "__fsdp_param__", "_mfsdp_parameter_group"}


def refuse_untested(model: Any) -> None:
    for name, off in _OFF.items():
        if (value := getattr(model.config, name, off)) != off:
            raise ValueError(
                f"patch: slotmap has not been tested with Megatron's {name}={value!r}. "
                f"Set it to {off!r}, or leave the model unpatched"
            )
    for module in model.modules():
        for weight in module.parameters(recurse=False):
            refuse_fsdp(module, weight)


def refuse_fsdp(module: nn.Module, weight: Tensor) -> None:
    """Each call asks too, since a model is usually wrapped after it is patched."""
    if not (_FSDP_MARKS.isdisjoint(vars(module)) and _FSDP_MARKS.isdisjoint(vars(weight))):
        raise ValueError(
            "patch: slotmap has not been tested with a Megatron model under FSDP. "
            "Use Megatron's DistributedDataParallel, or leave the model unpatched"
        )
