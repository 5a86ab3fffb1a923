"""What `SLOTMAP_VERIFY=1` compares, where SGLang's function may do less of a step than ours.

Each view finishes the step as the function's caller would, with SGLang's own code.
"""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from slotmap.integrations._verify import View
from slotmap.integrations.sglang._mhc_v4 import Tensors, gain_and_eps


def _normed(x: Tensor, is_normed: bool, gain: Tensor | None, eps: float | None) -> Tensor:
    if is_normed or gain is None:
        return x
    return F.rms_norm(x.float(), x.shape[-1:], gain.float(), eps).to(x.dtype)


def _pre(results: Any, norm_weight: Tensor | None, norm_eps: float | None, **_: Any) -> Tensors:
    *mixes, x, is_normed = results
    return *mixes, _normed(x, is_normed, norm_weight, norm_eps)


def _layer_pre(
    results: Any, out_norm_weight: Tensor | None, out_norm_eps: float | None, **_: Any
) -> Tensors:
    x, *others, is_normed = results
    return _normed(x, is_normed, out_norm_weight, out_norm_eps), *others


def _deepseek_pre(results: Any, norm: Any, **_: Any) -> Tensors:
    return _layer_pre(results, *gain_and_eps(norm))


def _glm_post_pre(
    results: Any, self: Any, out_norm_weight: Tensor | None, out_norm_eps: float | None, **post: Any
) -> Tensors:
    if results is None:  # SGLang fuses only small batches
        residual = self.hc_post(**post)
        x, *others = self.hc_ffn_pre(residual, out_norm_weight, out_norm_eps)
        results = x, residual, *others
    return _layer_pre(results, out_norm_weight, out_norm_eps)


def _collapse(layer_input: Tensor, **_: Any) -> Tensors:
    return (layer_input,)


def _as_they_are(results: Tensors, **_: Any) -> Tensors:
    return results


def _post_and_more(state: Any, hc: Any, next: Any, **_: Any) -> Tensors:
    from sglang.srt.models.deepseek_v4_mhc import combine, mix_stats

    layer_input = combine(hc._replace(norm=next.norm), state)
    mixes = () if next.hc is None else state.stats or mix_stats(next.hc, state.residual)
    return state.residual, state.pre, layer_input, *mixes


VIEWS: dict[str, View] = {
    "_mhc_pre_dispatch": _pre,
    "DeepseekV4DecoderLayerBase.hc_pre": _deepseek_pre,
    "Glm5NextDecoderLayer.hc_ffn_post_pre": _glm_post_pre,
    "mHCModule.hc_pre": _layer_pre,
    "_hy4_ihc_post_pre_norm_triton": _as_they_are,
    "_combine": _collapse,
    "_post_fusion": _post_and_more,
}
