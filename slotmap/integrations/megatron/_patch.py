"""Moves a Megatron model's connections and heads to subclasses that call slotmap."""

from typing import Any, TypeVar

from torch import nn

from slotmap.integrations._coverage import HEAD, POST, PRE, Coverage
from slotmap.integrations._trainers import is_from, mixed, unknown_model
from slotmap.integrations.megatron._check import judge_connection, judge_head
from slotmap.integrations.megatron._connection import Connection
from slotmap.integrations.megatron._heads import Head, find_head, their_contract
from slotmap.integrations.megatron._limits import refuse_untested

_Model = TypeVar("_Model", bound=nn.Module)
_Connections = dict[Any, str | None]  # each with the reason to leave it, if there is one
_Heads = dict[Any, tuple[type[Head], str | None]]


def patch(model: _Model) -> _Model:
    """Runs the mHC of a `HybridModel` or a `GPTModel` on slotmap, in place, and returns it.

    `model` may be a pipeline's stage, and may be inside Megatron's `Float16Module` or
    `DistributedDataParallel`. Its parameters and its checkpoints stay, other instances are left
    alone, and patching twice does no harm. If the model is refused, none of it is patched. One log
    line says what was fused, and what was left and why.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"patch: model must be a torch.nn.Module, got {type(model).__name__}")
    roots = [module for module in model.modules() if _is_model_with_mhc(module)]
    if not roots:
        raise unknown_model("megatron", "a Megatron HybridModel or GPTModel with mHC", model)
    verdicts = {root: _judge(root) for root in roots if not hasattr(root, "_slotmap_coverage")}
    for root, (connections, heads) in verdicts.items():
        _take_over(root, connections, heads)
    return model


def _is_model_with_mhc(module: Any) -> bool:
    """A pipeline's stage counts even if it has no layer."""
    names = {c.__name__ for c in type(module).__mro__ if c.__module__.startswith("megatron.")}
    is_model = not names.isdisjoint(("HybridModel", "GPTModel"))
    return is_model and getattr(module.config, "enable_mhc_connections", False)


def _judge(root: nn.Module) -> tuple[_Connections, _Heads]:
    """Changes nothing."""
    refuse_untested(root)
    found = (m for m in root.modules() if is_from("megatron", m) and hasattr(m, "mapping_proj"))
    connections = {module: judge_connection(module) for module in found}
    if connections and all(connections.values()):
        reasons = "; ".join(sorted(set(map(str, connections.values()))))
        raise ValueError(f"patch: no hyper-connection of this model can be fused, since {reasons}")
    heads = {m: (mixin, judge_head(m, mixin)) for m in root.modules() if (mixin := find_head(m))}
    return connections, heads


def _take_over(root: Any, connections: _Connections, heads: _Heads) -> None:
    root._slotmap_coverage = coverage = Coverage("megatron")
    root.register_forward_hook(coverage.log)
    for module, reason in connections.items():
        parts = coverage.add(PRE, reason), coverage.add(POST, reason)
        if reason is None:
            module._slotmap_pre, module._slotmap_post = parts
            module.__class__ = mixed(Connection, type(module))
    for module, (mixin, reason) in heads.items():
        part = coverage.add(HEAD, reason)
        if reason is None:
            module._slotmap_head = part
            module._slotmap_checked = their_contract(getattr(type(module), mixin.method))
            module.__class__ = mixed(mixin, type(module))
