"""transformers' mHC models, random and small in all but their width."""

from typing import Any

import torch
import transformers

VOCABULARY = 512


def _deepseek(**shared: Any) -> Any:
    config = transformers.DeepseekV4Config(
        head_dim=64, partial_rotary_factor=0.25, o_groups=2, o_lora_rank=32, sliding_window=16,
        mlp_layer_types=["hash_moe", "moe", "moe"],
        layer_types=[
            "sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"
        ],
        **shared,
    )  # fmt: skip
    return transformers.DeepseekV4ForCausalLM(config)


def _glm(**shared: Any) -> Any:
    text = dict(
        num_key_value_heads=4, kv_lora_rank=32, v_head_dim=32, qk_nope_head_dim=32,
        linear_head_dim=16, linear_num_heads=2, intermediate_size=64, index_kpool=4,
        pad_token_id=0, mlp_layer_types=["dense", "sparse", "sparse"],
        layer_types=["linear_attention", "full_attention", "full_attention"],
        indexer_types=["full", "full", "shared"],
        **shared,
    )  # fmt: skip
    vision = dict(depth=1, hidden_size=32, num_heads=2, intermediate_size=32, out_hidden_size=32)
    config = transformers.Glm5NextConfig(text_config=text, vision_config=vision)
    return transformers.Glm5NextForConditionalGeneration(config)


_HY: dict[str, Any] = dict(
    kv_lora_rank=32, qk_nope_head_dim=16, qk_rope_head_dim=16, v_head_dim=32, intermediate_size=64,
    initializer_range=0.02, pad_token_id=0, bos_token_id=0, eos_token_id=1,
)  # fmt: skip


def _hy(**shared: Any) -> Any:
    return transformers.HYV4ForCausalLM(transformers.HYV4Config(**_HY, **shared))


def _hy_vl(**shared: Any) -> Any:
    vision = dict(
        num_hidden_layers=1, hidden_size=32, num_attention_heads=2, intermediate_size=32,
        out_hidden_size=shared["hidden_size"], max_image_size=64,
    )  # fmt: skip
    rope = dict(rope_type="default", rope_theta=1e4, mrope_section=[4, 2, 2])
    text = dict(rope_parameters=rope, **_HY, **shared)
    config = transformers.HYV4VLConfig(text_config=text, vision_config=vision)
    return transformers.HYV4VLForConditionalGeneration(config)


MODELS = {"DeepSeek-V4": _deepseek, "GLM-5.3": _glm, "HY-V4": _hy}
if hasattr(transformers, "HYV4VLConfig"):  # from 5.24
    MODELS["HY-V4-VL"] = _hy_vl


def make_model(name: str, hidden: int, device: Any, **settings: Any) -> Any:
    """Three layers in fp32, whose mHC weights and norms all bear on the result."""
    torch.manual_seed(0)
    with torch.device(device):
        model = MODELS[name](
            vocab_size=VOCABULARY, hidden_size=hidden, num_hidden_layers=3, num_attention_heads=4,
            q_lora_rank=64, moe_intermediate_size=64, n_routed_experts=4, num_experts_per_tok=4,
            index_n_heads=2, index_head_dim=32, index_topk=512, max_position_embeddings=4096,
            **settings,
        )  # fmt: skip
    for key, weight in model.requires_grad_(False).named_parameters():
        if key.endswith("fn"):
            weight.normal_(std=weight.shape[1] ** -0.5)
        elif key.endswith("base"):
            weight.normal_()
        elif key.endswith(("hc.scale", "hc_scale", "layernorm.weight")):
            weight.uniform_(0.5, 1.5)
    for key, table in model.named_buffers():
        if key.endswith("tid2eid"):  # with one expert for all, the router's gradient is rounding
            table.copy_(torch.rand(table.shape, device=device).argsort())
    return model.eval()


def relative_error(got: torch.Tensor, expected: torch.Tensor) -> float:
    return ((got.double() - expected.double()).norm() / expected.double().norm()).item()
