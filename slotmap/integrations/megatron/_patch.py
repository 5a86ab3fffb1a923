"""Moves a Megatron model's connections, stacks and MTP layers to subclasses that call slotmap."""

from typing import Any, NamedTuple, TypeVar

from torch import nn

from slotmap.integrations._coverage import HEAD, PAIR, POST, PRE, Coverage, Part
from slotmap.integrations._trainers import is_from, mixed, unknown_model
from slotmap.integrations.megatron._check import judge_connection, judge_end
from slotmap.integrations.megatron._connection import Connection
from slotmap.integrations.megatron._ends import EXPAND, LEARNED, MEAN, called_by
from slotmap.integrations.megatron._limits import refuse_unsupported
from slotmap.integrations.megatron._relay import connections_in_order
from slotmap.integrations.megatron._stacks import Draft, Ends, Stack

_Model = TypeVar("_Model", bound=nn.Module)


class _Verdicts(NamedTuple):
    """On one model. Each is the reason to leave something as it is, or None."""

    connections: dict[Any, str | None]
    ends: dict[Any, dict[str, str | None]]  # for each stack or MTP layer, by the function's name


def patch(model: _Model) -> _Model:
    """Runs the mHC of a `HybridModel` or a `GPTModel` on slotmap, in place, and returns it.

    `model` may be a pipeline's stage, and may be inside Megatron's `Float16Module` or
    `DistributedDataParallel`. Its parameters and its checkpoints stay, other instances are left
    alone, and patching twice does no harm. If the model is refused, none of it is patched. One log
    line says what was fused, and what was left and why.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"patch: model must be a torch.nn.Module, got {type(model).__name__}")
    roots: list[Any] = [module for module in model.modules() if _is_model_with_mhc(module)]
    if not roots:
        raise unknown_model("megatron", "a Megatron HybridModel or GPTModel with mHC", model)
    judged = {root: _judge(root) for root in roots if not hasattr(root, "_slotmap_coverage")}
    for root, verdicts in judged.items():
        root._slotmap_coverage = coverage = Coverage("megatron")
        root.register_forward_hook(coverage.log)
        _take_connections(verdicts, coverage)
        _take_ends(verdicts, coverage)
    return model


def _is_a(module: nn.Module, *names: str) -> bool:
    classes = type(module).__mro__
    return any(c.__name__ in names and c.__module__.startswith("megatron.") for c in classes)


def _is_model_with_mhc(module: Any) -> bool:
    """A pipeline's stage counts even if it has no layer."""
    is_model = _is_a(module, "HybridModel", "GPTModel")
    return is_model and getattr(module.config, "enable_mhc_connections", False)


def _mixin(module: nn.Module) -> type[Ends] | None:
    if _is_a(module, "HybridStack", "TransformerBlock"):
        return Stack
    return Draft if _is_a(module, "MultiTokenPredictionLayer") else None


def _head(module: Any) -> str | None:
    """The name of the function with which a stack or an MTP layer ends the streams, if it does."""
    if _is_a(module, "TransformerBlock"):
        return MEAN if module.has_final_layernorm_in_this_stage() else None
    if _is_a(module, "HybridStack") and (module.is_mtp_layer or not module.post_process):
        return None
    return LEARNED if module.config.mhc_learned_output_contract else MEAN


def _judge(root: Any) -> _Verdicts:
    """Changes nothing."""
    refuse_unsupported(root)
    found = (m for m in root.modules() if is_from("megatron", m) and hasattr(m, "mapping_proj"))
    connections = {module: judge_connection(module) for module in found}
    if connections and all(connections.values()):
        reasons = "; ".join(sorted(set(map(str, connections.values()))))
        raise ValueError(f"patch: no hyper-connection of this model can be fused, since {reasons}")
    ends = {}
    for module in root.modules():
        if (mixin := _mixin(module)) and module.config.enable_mhc_connections:
            names = filter(None, (EXPAND, _head(module)))
            ends[module] = {name: judge_end(module, mixin.method, name) for name in names}
    return _Verdicts(connections, ends)


def _take_connections(verdicts: _Verdicts, coverage: Coverage) -> None:
    stacks = [module for module in verdicts.ends if _mixin(module) is Stack]
    followed = {module for stack in stacks for module in list(connections_in_order(stack))[:-1]}
    for module, reason in verdicts.connections.items():
        pre, post = coverage.add(PRE, reason), coverage.add(POST, reason)
        pair = coverage.add(PAIR, reason) if module in followed else Part(PAIR)
        if reason is None:
            module._slotmap_pre, module._slotmap_post, module._slotmap_pair = pre, post, pair
            module.__class__ = mixed(Connection, type(module))
    for module in (module for stack in stacks for module in stack.modules()):
        # A GPT layer would drop the residual that the pre step hands on, and use its input.
        if getattr(module, "use_input_residual", False):
            module.use_input_residual = False


def _take_ends(verdicts: _Verdicts, coverage: Coverage) -> None:
    for module, reasons in verdicts.ends.items():
        mixin: Any = _mixin(module)
        if head := _head(module):
            module._slotmap_head = coverage.add(HEAD, reasons[head])
        theirs = called_by(getattr(type(module), mixin.method, None))
        module._slotmap_checked = {name: theirs[name] for name, why in reasons.items() if not why}
        module.__class__ = mixed(mixin, type(module))
