"""Moves a NeMo model's modules to subclasses that call slotmap."""

from typing import Any, TypeVar

from torch import nn

from slotmap.integrations._tally import start_over
from slotmap.integrations._trainers import SOURCES, is_from, mixed, unknown_model
from slotmap.integrations.nemo import _blocks, _check, _heads, _lenders, _models
from slotmap.integrations.nemo._check import Mixins

_Model = TypeVar("_Model", bound=nn.Module)
_Verdicts = dict[Any, str | None]  # each module with the reason to leave it, if there is one

_MIXINS: dict[str, type] = {
    "DeepseekV4Model": _models.Decoder,
    "DeepseekV4Block": _blocks.V4Block,
    "DeepseekV4MTPBlock": _blocks.V4DraftBlock,
    "DeepseekV4HyperConnection": _lenders.V4Connection,
    "DeepseekV4HyperHead": _heads.V4Head,
    "DeepseekV41Model": _models.V41Decoder,
    "DeepseekV41Block": _blocks.V41Block,
    "DeepseekV41HyperConnection": _lenders.V41Connection,
    "Glm5NextTextModel": _models.GlmDecoder,
    "Glm5NextDecoderLayer": _blocks.GlmBlock,
    "Glm5NextHyperConnection": _lenders.GlmConnection,
    "Glm5NextHyperConnectionFp32Params": _lenders.GlmGates,
    "Glm5NextUnweightedRMSNorm": _lenders.GlmInputNorm,
}
_OURS = _models.Model, _blocks.Block, _lenders.Lender, _heads.V4Head


def patch(model: _Model) -> _Model:
    """Runs the mHC of NeMo's DeepSeek-V4, V4.1 or GLM on slotmap, in place, and returns `model`.

    Call it before or after NeMo shards the model, checkpoints its activations or cuts it into
    stages. Its parameters and its checkpoints stay, other instances are left alone, and patching
    twice does no harm. If the model is refused, none of it is patched. One log line says what was
    fused, and what was left and why.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"patch: model must be a torch.nn.Module, got {type(model).__name__}")
    if not any(map(_runs_streams, model.modules())):
        raise unknown_model("nemo", "NeMo AutoModel's DeepSeek-V4, V4.1 or GLM-5.3", model)
    mixins, verdicts = _judge(model)
    blocks = [why for module, why in verdicts.items() if issubclass(mixins[module], _blocks.Block)]
    if blocks and all(blocks) and not any(isinstance(m, _blocks.Block) for m in model.modules()):
        reasons = "; ".join(sorted(set(map(str, blocks))))
        raise ValueError(f"patch: no block of this model can be fused, since {reasons}")

    start_over()
    for module, mixin in mixins.items():
        module.__class__ = mixed(mixin, type(module))
    for module, reason in verdicts.items():
        if reason is not None:
            module._slotmap_verdict = reason
    return model


def _judge(model: nn.Module) -> tuple[Mixins, _Verdicts]:
    """The mixin for each module that needs one and has none yet. Changes nothing."""
    mixins: Mixins = {}
    verdicts: _Verdicts = {}
    for module in model.modules():
        mixin = None if isinstance(module, _OURS) else _find_mixin(module)
        if mixin is None or issubclass(mixin, _lenders.Lender):  # those go with their block
            continue
        mixins[module] = mixin
        if issubclass(mixin, _blocks.Block):
            parts = _connection_mixins(module)
            verdicts[module] = _check.judge_block(module, {module: mixin} | parts)
            if verdicts[module] is None:
                mixins |= parts | _norm_mixins(module, mixin)
        elif mixin is _heads.V4Head:
            verdicts[module] = _check.judge_head(module)
        elif mixin is _models.V41Decoder:
            verdicts[module] = _check.judge_last_collapse(module)
    return mixins, verdicts


def _connection_mixins(block: Any) -> Mixins:
    parts = *block.attn_hc.modules(), *block.ffn_hc.modules()
    return {part: mixin for part in parts if (mixin := _known_mixin(part))}


def _norm_mixins(block: Any, mixin: type[_blocks.Block]) -> Mixins:
    """Any class of norm will do, if its maths is ours."""
    found = (getattr(block, name) for name in mixin._slotmap_norms)
    norms = (getattr(norm, "_checkpoint_wrapped_module", norm) for norm in found)
    return {norm: _lenders.Norm for norm in norms if _check.judge_norm(norm) is None}


def _find_mixin(module: nn.Module) -> type | None:
    is_whole_model = is_from("nemo", module) and any(map(_is_decoder, module.modules()))
    return _known_mixin(module) or (_models.Model if is_whole_model else None)


def _known_mixin(module: nn.Module) -> type | None:
    """`fully_shard` and a fork both derive a class of another name."""
    names = (cls.__name__ for cls in type(module).__mro__ if cls.__module__ in SOURCES["nemo"])
    return next(filter(None, map(_MIXINS.get, names)), None)


def _is_decoder(module: nn.Module) -> bool:
    return issubclass(_known_mixin(module) or object, _models.Decoder)


def _runs_streams(module: nn.Module) -> bool:
    """A pipeline's stage counts even if it has no block."""
    return issubclass(_known_mixin(module) or object, (_models.Decoder, _blocks.Block))
