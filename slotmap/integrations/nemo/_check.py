"""Judges NeMo's modules by their numbers, since a fork's version says nothing of them.

Each function returns the reason to leave a module as it is, or None. It runs copies with large
random weights, since the real ones may be fresh, sharded or absent.
"""

import inspect
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from slotmap import mhc
from slotmap.integrations._tally import uncounted
from slotmap.integrations._trainers import Draw, blank_copy, find_disagreement, magnitudes, mixed
from slotmap.integrations.nemo._blocks import Block, GlmBlock, V4DraftBlock, V41Block
from slotmap.integrations.nemo._heads import V4Head, V41Head
from slotmap.integrations.nemo._lenders import Norm
from slotmap.integrations.nemo._models import last_collapse_class

_TOKENS = len(magnitudes(1)), 2  # the batch and the sequence
_MASKS = {
    "attention_mask": ((1, 1), (1, 0), (0, 1), (1, 1)),
    "image_mask": ((0, 1), (0, 0), (1, 0), (0, 0)),
}

Mixins = dict[nn.Module, type]


def judge_norm(norm: Any) -> str | None:
    def run(is_ours: bool, draw: Draw) -> list[Tensor]:
        copy = _random_copy(norm, {norm: Norm}, draw)
        x = draw(*_TOKENS, len(norm.weight)) * magnitudes(3)
        if not is_ours:
            return [copy(x)]
        config = mhc.Config(**copy._slotmap_constants())
        return [mhc.collapse(x[:, :, None], "first", norm_weight=copy.weight, config=config)]

    return find_disagreement(run, False, True)


def judge_head(head: Any) -> str | None:
    def run(mixins: Mixins, draw: Draw) -> list[Tensor]:
        n, width = head.hc_fn.shape
        return [_random_copy(head, mixins, draw)(_streams(draw, n, width // n)) / magnitudes(3)]

    with uncounted():
        return find_disagreement(run, {}, {head: V4Head})


def judge_last_collapse(decoder: Any) -> str | None:
    def run(cls: Any, draw: Draw) -> list[Tensor]:
        n = decoder.config.hc_mult
        return [cls.collapse(draw(*_TOKENS, n, decoder.config.hidden_size), draw(*_TOKENS, n))]

    theirs = last_collapse_class(type(decoder).forward)
    if theirs is None:
        return "the decoder's forward is wrapped or replaced"
    with uncounted():
        return find_disagreement(run, theirs, mixed(V41Head, theirs))


def judge_block(block: Any, mixins: Mixins) -> str | None:
    """`mixins` has one for the block, and for each module of its two hyper-connections.

    Its other children are mimicked by functions that note how they are called. It runs twice: with
    every argument, and with as few as it takes.
    """
    mixin: Any = mixins[block]
    if _parameters(type(block).forward) != _parameters(mixin._slotmap_forward):
        return f"{type(block).__name__} takes other arguments than we know"
    for module in (block, *block.attn_hc.modules(), *block.ffn_hc.modules()):
        if any(callable(getattr(type(module), name, None)) for name in vars(module)):
            return "a method is replaced on the instance"
    calls: dict[bool, list[str]] = {False: [], True: []}

    def run(is_ours: bool, draw: Draw) -> list[Tensor]:
        copy = _mimic(block, mixin, mixins if is_ours else {}, draw, calls[is_ours])
        forward = copy._slotmap_forward if is_ours else copy.forward
        results: list[Tensor] = []
        for is_full in True, False:
            result = forward(**_arguments(block, mixin, is_full, draw))
            parts = result if isinstance(result, tuple) else (result,)
            results += [part for part in parts if isinstance(part, Tensor)]
            calls[is_ours].append(f"return {list(map(_spell, parts))}")
        return results

    with uncounted():
        if reason := find_disagreement(run, False, True):
            return reason
    if sorted(calls[False]) != sorted(calls[True]):  # we call a norm sooner than they do
        return "a block calls its sublayers in another way than we know"
    return None


def _random_copy(module: nn.Module, mixins: Mixins, draw: Draw) -> Any:
    cls = type(module)
    copy = blank_copy(module, mixed(mixins[module], cls) if module in mixins else cls)
    if hasattr(module, "sinkhorn_backend"):
        copy.sinkhorn_backend = "torch"  # the others need a GPU
    for name, weight in module.named_parameters(recurse=False):
        values = draw(*weight.shape)
        setattr(copy, name, values / weight.shape[1] ** 0.5 if weight.ndim == 2 else 1 + values / 2)
    for name, child in module.named_children():
        setattr(copy, name, _random_copy(child, mixins, draw))
    return copy


def _mimic(block: Any, mixin: type[Block], mixins: Mixins, draw: Draw, calls: list[str]) -> Any:
    def noting(name: str, function: Callable[..., Any]) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            named = sorted((key, _spell(value)) for key, value in kwargs.items())
            calls.append(f"{name} {list(map(_spell, args))} {named}")
            return function(args[0] if args else kwargs["hidden_states"])

        return call

    copy = blank_copy(block, mixed(mixin, type(block)) if mixins else type(block))
    attributes = vars(copy)
    for index, (name, child) in enumerate(block.named_children()):
        if name in ("attn_hc", "ffn_hc"):
            attributes[name] = _random_copy(child, mixins, draw)
            continue
        function = partial(_child, mixin, name, 1 + index / 8)
        attributes[name] = stand_in = _Function(noting(name, function))
        if (gate := getattr(child, "gate", None)) is not None:
            vars(stand_in)["gate"] = blank_copy(gate, type(gate))
            for method in filter(partial(hasattr, gate), ("set_routing_context", "set_input_ids")):
                setattr(stand_in.gate, method, noting(method, _spell))
    if mixin is V4DraftBlock:
        for name in "_rotary_emb", "_rotary_emb_compress":
            attributes[name] = _Function(noting(name, partial(_spell_as, name)), name)
    return copy


class _Function(nn.Module):
    def __init__(self, function: Callable[..., Any], name: str = "") -> None:
        super().__init__()
        self.forward, self.extra_repr = function, lambda: name  # type: ignore[method-assign]


def _child(mixin: type[Block], name: str, gain: float, x: Tensor) -> Any:
    """Not linear, not the same for two children, and as small as its token."""
    size = magnitudes(x.ndim)
    y = gain * size * torch.tanh(x / size)
    if name == "hc_head":
        return y.sum(2)
    if name == "attn":
        return SimpleNamespace(hidden_states=y, state="the new state")
    return (y, None) if name == "self_attn" and mixin is not GlmBlock else y


def _arguments(block: Any, mixin: Any, is_full: bool, draw: Draw) -> dict[str, Any]:
    """What is only passed on is its own name."""
    n = int((len(block.attn_hc.fn) + 1) ** 0.5) - 1
    hidden = block.attn_hc.fn.shape[1] // n
    arguments: dict[str, Any] = {}
    for name, _, default in _parameters(mixin._slotmap_forward):
        if is_full or default is not None or name in ("attention_mask", "engram_hash_ids"):
            arguments[name] = torch.tensor(_MASKS[name]).bool() if name in _MASKS else name
    arguments[mixin._slotmap_streams] = _streams(draw, n, hidden)
    if mixin is V4DraftBlock:
        arguments["embed_input"] = draw(*_TOKENS, hidden) * magnitudes(3)
    if mixin is V41Block:
        arguments["pre_mix"] = draw(*_TOKENS, n)
    return arguments


def _streams(draw: Draw, n: int, hidden: int) -> Tensor:
    return draw(*_TOKENS, n, hidden) * magnitudes(4)


def _parameters(method: Any) -> list[tuple[str, Any, Any]]:
    parameters = list(inspect.signature(method).parameters.values())[1:]
    return [(parameter.name, parameter.kind, parameter.default) for parameter in parameters]


def _spell(value: Any) -> str:
    """Floating-point values are compared by what they lead to."""
    is_real = isinstance(value, Tensor) and value.is_floating_point()
    return str(value.shape) if is_real else repr(value)


def _spell_as(name: str, _: Any) -> str:
    return f"the result of {name}"
