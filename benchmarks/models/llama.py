"""A small random Llama, for what needs no mHC."""

from pathlib import Path
from typing import Any

import torch

VOCABULARY = 256  # small, so that n-grams recur


def save_llama(folder: Path, **fields: Any) -> None:
    import transformers

    torch.manual_seed(0)
    config = transformers.LlamaConfig.from_dict(
        {"vocab_size": VOCABULARY, "hidden_size": 512, "intermediate_size": 1024}
        | {"num_hidden_layers": 2, "num_attention_heads": 8, "num_key_value_heads": 2}
        | {"initializer_range": 0.1}
        | fields
    )
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(folder)
