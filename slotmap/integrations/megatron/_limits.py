"""The features of Megatron's that the patch refuses."""

from typing import Any

from torch import Tensor, nn

# Flags of `TransformerConfig`, each with what it does that is in our way.
_FLAGS = {
    "use_fused_mhc": "asks for Megatron's own kernels",
    "overlap_moe_expert_parallel_comm": "runs each layer in pieces and frees their inputs",
}
# Attributes that torch's FSDP2 sets on a module, and that Megatron's two FSDPs set on a weight.
_FSDP_MARKS = {"_is_fsdp_managed_module", "__fsdp_param__", "_mfsdp_parameter_group"}


def refuse_unsupported(model: Any) -> None:
    for name, effect in _FLAGS.items():
        if getattr(model.config, name, False):
            raise ValueError(f"patch: {name} {effect}. Turn it off, or leave the model unpatched")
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
