"""Small random DeepSeek-V4 and V4.1 models, and the requests that they are served.

They have the real hidden sizes and attention shapes, but six layers and eight experts.

    v4, v41            FP8 in blocks of 128, and no Engram
    v4-bf16, v41-bf16  the same in bf16
    v41-engram         v41 with two Engram layers, whose rows are real but few, on the host
    v41-mx             that with the checkpoint's formats: FP8 in blocks of 32, and FP4 experts.
                       On Hopper vLLM needs its Humming kernels for them.
"""

import math
import random
import re
import zlib
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

BATCHES = (1, 8, 32, 128)
PREFILL = 4096

VOCABULARY = 4096
_EXPERTS = 8
_FP8_BLOCK, _MX_BLOCK = 128, 32
_E8M0_ONE = 127
_FP4_MEAN_SQUARE = 8.5625  # of its sixteen numbers
_SHARDED = r"attn\.w(q_b|o_)|experts\.|embed_tokens|lm_head"

_SHARED: dict[str, Any] = {
    "num_hidden_layers": 6, "vocab_size": VOCABULARY, "dtype": "bfloat16", "rms_norm_eps": 1e-6,
    "hc_mult": 4, "hc_sinkhorn_iters": 20, "hc_eps": 1e-6,
    "num_attention_heads": 64, "num_key_value_heads": 1, "head_dim": 512, "qk_rope_head_dim": 64,
    "o_groups": 8, "o_lora_rank": 1024, "sliding_window": 128, "index_head_dim": 128,
    "index_topk": 512, "max_position_embeddings": 32768, "rope_theta": 1e4,
    "compress_rope_theta": 1.6e5, "rope_parameters": {"rope_type": "default"},
    "n_routed_experts": _EXPERTS, "num_experts_per_tok": 6, "n_shared_experts": 1,
    "hidden_act": "silu", "swiglu_limit": 10.0, "scoring_func": "sqrtsoftplus",
    "topk_method": "noaux_tc", "norm_topk_prob": True, "routed_scaling_factor": 1.5,
    "num_nextn_predict_layers": 0,
}  # fmt: skip
_V4 = _SHARED | {
    "model_type": "deepseek_v4", "architectures": ["DeepseekV4ForCausalLM"],
    "hidden_size": 4096, "q_lora_rank": 1024, "index_n_heads": 64, "moe_intermediate_size": 2048,
    "compress_ratios": [0, 0, 4, 128, 4, 128], "num_hash_layers": 1,
}  # fmt: skip
_V41 = _SHARED | {
    "model_type": "deepseek_v41", "architectures": ["DeepseekV41ForCausalLM"],
    "hidden_size": 5120, "q_lora_rank": 1280, "index_n_heads": 32, "moe_intermediate_size": 2304,
    "compress_ratios": [0, 2, 2, 2, 1, 1], "kv_source_layer_ids": [1, 4],
    "index_source_layer_ids": [1, 4, 5], "candidate_source_layer_id": 4,
    "candidate_topk_blocks": 2048, "candidate_block_size": 8,
}  # fmt: skip
_FP8: dict[str, Any] = {
    "expert_dtype": "fp8",
    "quantization_config": {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [_FP8_BLOCK, _FP8_BLOCK],
    },
}
_MX = {
    "expert_dtype": "fp4",
    "quantization_config": _FP8["quantization_config"] | {"weight_block_size": [_MX_BLOCK] * 2},
}
# A table has 24 hash heads, each with a prime number of rows a little over `engram_vocab_size`.
# Its 100 MB outgrow L2, as the checkpoint's 100 GB do.
_ENGRAM = {
    "engram_layer_ids": [1, 3], "engram_max_ngram_size": 4, "engram_n_heads": 8,
    "engram_head_dim": 256, "engram_vocab_size": 16_000, "engram_num_embeddings": [24 * 17_000] * 2,
    "engram_compressed_vocab_size": VOCABULARY, "engram_pad_token_id": 2,
}  # fmt: skip

MODELS = {
    "v4": _V4 | _FP8,
    "v41": _V41 | _FP8,
    "v4-bf16": _V4,
    "v41-bf16": _V41,
    "v41-engram": _V41 | _FP8 | _ENGRAM,
    "v41-mx": _V41 | _MX | _ENGRAM,
}


def prompt(seed: int, length: int) -> dict[str, list[int]]:
    return {"prompt_token_ids": random.Random(seed).choices(range(VOCABULARY), k=length)}


def save_tokenizer(folder: Path, size: int = VOCABULARY) -> None:
    """Of words that stay distinct when Engram normalizes them."""
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    words = models.WordLevel({f"w{i}": i for i in range(size)}, unk_token="w0")
    PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words)).save_pretrained(folder)


def register_random_loader() -> None:
    """Gives vLLM the `load_format` "random"."""
    from vllm.distributed import get_ep_group, get_tp_group
    from vllm.model_executor.model_loader import DummyModelLoader, register_model_loader

    @register_model_loader("random")
    class RandomLoader(DummyModelLoader):
        def load_weights(self, model: torch.nn.Module, model_config: Any) -> None:
            for name, weight in model.named_parameters():
                group = get_ep_group() if ".experts." in name else get_tp_group()
                shard = group.rank_in_group if re.search(_SHARDED, name) else 0
                randomize(name, weight, shard, model_config.hf_config.n_routed_experts)
            torch.cuda.empty_cache()


def randomize(name: str, weight: Tensor, shard: int = 0, experts: int = _EXPERTS) -> None:
    """Fills a parameter by its name and shard alone, so that every engine has the same model.

    Activations stay near unit size.
    """
    if weight.is_meta:  # as some of V4.1's are
        return
    generator = torch.Generator(weight.device).manual_seed(zlib.crc32(name.encode()) + shard)
    options: dict[str, Any] = {"generator": generator, "device": weight.device}
    noise = torch.randn(weight.shape, dtype=torch.float32, **options)
    if name.endswith("tid2eid"):  # distinct experts for each token
        noise = torch.rand(len(weight), experts, **options).argsort()[:, : weight.shape[1]]
    elif weight.dtype == torch.uint8 and "scale" not in name:  # pairs of FP4
        noise = torch.randint(256, weight.shape, **options)
    elif weight.dtype == torch.uint8:  # the exponent of a power of two near 1 / sqrt(fan-in)
        fan_in = 1 if "embed" in name else _MX_BLOCK * weight.shape[-1]
        power = fan_in * (_FP4_MEAN_SQUARE if ".experts." in name else 1)
        noise.fill_(_E8M0_ONE - round(math.log2(power) / 2))
    elif name.endswith("scale_inv"):  # a power of two near 1 / sqrt(fan-in)
        noise.fill_(2.0 ** -round(math.log2(_FP8_BLOCK * weight.shape[-1]) / 2))
    elif re.search(r"hc_\w+_scale|norm\.weight", name):
        noise = 1 + 0.1 * noise
    elif name.endswith("correction_bias"):
        noise *= 0.1
    elif weight.dim() > 1 and weight.element_size() > 1 and "embed" not in name:
        noise *= weight.shape[-1] ** -0.5
    weight.data.copy_(noise)
