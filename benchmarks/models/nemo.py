"""Whole NeMo AutoModel models with random weights, on the backends that need only torch."""

from functools import partial
from typing import Any

import torch
from nemo_automodel.components.models.common import BackendConfig
from nemo_automodel.components.models.deepseek_v4.config import DeepseekV4Config
from nemo_automodel.components.models.deepseek_v4.model import DeepseekV4ForCausalLM
from nemo_automodel.components.models.deepseek_v41.config import DeepseekV41Config
from nemo_automodel.components.models.deepseek_v41.model import DeepseekV41ForCausalLM
from nemo_automodel.components.models.glm5_next.config import Glm5NextConfig
from nemo_automodel.components.models.glm5_next.model import Glm5NextForConditionalGeneration
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from torch import Tensor, nn
from transformers import PreTrainedTokenizerFast

from slotmap.integrations.nemo import patch

VOCABULARY = 128
# Without TileLang, NeMo's attention is dense and quadratic. At this length a query meets about as
# many keys as under V4's sparse kernel. A longer one would slow every form, and so hide mHC.
LONGEST_SEQUENCE = 512

_SMALL = dict(
    vocab_size=VOCABULARY, hidden_size=64, num_hidden_layers=3, num_attention_heads=4,
    q_lora_rank=32, moe_intermediate_size=32, n_routed_experts=4, num_experts_per_tok=4,
    index_head_dim=32, index_n_heads=2, index_topk=64, max_position_embeddings=LONGEST_SEQUENCE,
)  # fmt: skip
_DEEPSEEK = dict(head_dim=32, qk_rope_head_dim=16, o_lora_rank=16, o_groups=2, sliding_window=8)


def _v4(dtype: str, settings: dict[str, Any]) -> tuple[Any, Any]:
    own = dict(compress_ratios=[0, 4, 128, 0], num_hash_layers=1, num_nextn_predict_layers=1)
    config = DeepseekV4Config(**_SMALL | _DEEPSEEK | own | settings, torch_dtype=dtype)
    return DeepseekV4ForCausalLM, config


def _v41(dtype: str, settings: dict[str, Any]) -> tuple[Any, Any]:
    own: dict[str, Any] = dict(
        compress_ratios=[0, 2, 2], kv_source_layer_ids=[1], index_source_layer_ids=[1],
        candidate_source_layer_id=-1, engram_layer_ids=[], engram_num_embeddings=[], dtype=dtype,
    )  # fmt: skip
    text, vision = _SMALL | _DEEPSEEK | own | settings, {"num_hidden_layers": 0}
    config = DeepseekV41Config(text_config=text, vision_config=vision, dtype=dtype)
    words = WordLevel({f"w{index}": index for index in range(config.text_config.vocab_size)}, "w0")
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words))  # for an Engram
    return partial(DeepseekV41ForCausalLM, tokenizer=tokenizer), config


def _glm(dtype: str, settings: dict[str, Any]) -> tuple[Any, Any]:
    own = dict(
        num_key_value_heads=4, kv_lora_rank=32, v_head_dim=32, qk_nope_head_dim=32,
        linear_head_dim=16, linear_num_heads=2, intermediate_size=64, index_kpool=4,
        pad_token_id=0, mlp_layer_types=["dense", "sparse", "sparse"],
        layer_types=["linear_attention", "deepseek_sparse_attention", "deepseek_sparse_attention"],
        dtype=dtype,
    )  # fmt: skip
    vision = dict(
        depth=1, hidden_size=32, num_heads=2, intermediate_size=32, out_hidden_size=32,
        projection_intermediate_size=32, dtype=dtype,
    )  # fmt: skip
    config = Glm5NextConfig(text_config=_SMALL | own | settings, vision_config=vision)
    return Glm5NextForConditionalGeneration, config


MODELS = {"V4": _v4, "V4.1": _v41, "GLM": _glm}


def make_model(
    name: str,
    device: torch.device,
    dtype: str = "float32",
    backend: dict[str, Any] | None = None,
    **settings: Any,
) -> Any:
    """Small, but for the `settings` of its config, and initialized as NeMo does it."""
    cls, config = MODELS[name](dtype, settings)
    plain = dict(attn="sdpa", linear="torch", experts="torch", dispatcher="torch")
    with device:
        model = cls(config, backend=BackendConfig(**plain | (backend or {}), rope_fusion=False))
    model.initialize_weights(device, getattr(torch, dtype))
    return model.to(device).train()


def whole_model(
    form: str, *, hidden: int, layers: int, vocabulary: int, sequence: int, device: torch.device
) -> nn.Module:
    """DeepSeek-V4 in bf16. At H = 4096 its widths are V4-Flash's.

    To fit one GPU it has 32 of the 64 heads, and 16 of the 256 experts, of which 6 still run.
    """
    if form == "fused":
        raise NotImplementedError("NeMo fuses only Sinkhorn, and only with its TileLang backend")
    model = make_model(
        "V4", device, "bfloat16",
        {"rms_norm": "torch", "experts": "torch_mm" if device.type == "cuda" else "torch"},
        vocab_size=vocabulary, hidden_size=hidden, num_hidden_layers=layers,
        hc_mult=1 if form == "plain" else 4, num_hash_layers=0, num_nextn_predict_layers=0,
        num_attention_heads=hidden // 128, head_dim=512, qk_rope_head_dim=64, sliding_window=128,
        q_lora_rank=hidden // 4, o_lora_rank=hidden // 4, o_groups=max(hidden // 512, 1),
        compress_ratios=[(0, 4, 128, 4)[layer % 4] for layer in range(layers)],
        index_head_dim=128, index_n_heads=hidden // 64, index_topk=512,
        moe_intermediate_size=hidden // 2, n_routed_experts=16, num_experts_per_tok=6,
    )  # fmt: skip
    if form == "plain":
        model.model.hc_head = nn.Flatten(2)
        for name, block in model.model.layers.items():
            model.model.layers[name] = _PlainBlock(block)
    return patch(model) if form == "patched" else model


class _PlainBlock(nn.Module):
    """A V4 block's sublayers around a plain residual, which arrives as one stream."""

    def __init__(self, block: Any) -> None:
        super().__init__()
        self.attention, self.attention_norm = block.self_attn, block.input_layernorm
        self.mlp, self.mlp_norm = block.mlp, block.post_attention_layernorm

    def forward(self, x: Tensor, padding_mask: Any, input_ids: Any, **kwargs: Any) -> Tensor:
        x = x.squeeze(2)
        x = x + self.attention(self.attention_norm(x), **kwargs)[0]
        return (x + self.mlp(self.mlp_norm(x), padding_mask)).unsqueeze(2)


def loss(model: nn.Module, ids: Tensor, labels: Tensor) -> Tensor:
    logits = model(ids.view(-1, min(ids.shape[1], LONGEST_SEQUENCE))).logits
    return nn.functional.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())
