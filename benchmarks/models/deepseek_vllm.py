"""Starts a random DeepSeek model in vLLM's engine, in this process."""

import importlib
import json
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.models.deepseek import BATCHES, PREFILL, register_random_loader, save_tokenizer

SETTINGS = {
    "VLLM_DEEP_GEMM_WARMUP": "skip",
    "TORCH_COMPILE_DISABLE": "1",  # used only to load FP8 weights
}
OPTIONS = {
    "load_format": "random",
    "skip_tokenizer_init": True,
    "tokenizer_mode": "hf",
    "kernel_config": {"enable_jit_warmup": False},  # of shapes that never run here
    "language_model_only": True,
    "enable_prefix_caching": False,
    "swa_bounded_replay": False,  # or V4.1's last layers would skip most of a prefill
    "max_num_seqs": max(BATCHES),
    "max_num_batched_tokens": PREFILL,
    # A fixed size, since vLLM cannot measure free memory while other engines start.
    "kv_cache_memory_bytes": 2**31,
    "gpu_memory_utilization": 0.05,
    "compilation_config": {
        "mode": 0,
        "cudagraph_mode": "FULL_DECODE_ONLY",
        "decode_cudagraph_capture_request_sizes": list(BATCHES),
    },
}


def greedy(**options: Any) -> Any:
    from vllm import SamplingParams

    return SamplingParams(temperature=0, ignore_eos=True, detokenize=False, **options)


def start_vllm(config: dict[str, Any]) -> Any:
    import vllm.plugins

    vllm.plugins.load_general_plugins()  # before any model is imported, as in vLLM
    register_random_loader()
    # The class that vLLM would choose. Named here, it is not inspected in a further process.
    [name] = config["architectures"]
    module = importlib.import_module(f"vllm.models.{config['model_type']}")
    vllm.ModelRegistry.register_model(name, getattr(module, name))
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        if "engram_layer_ids" in config:
            save_tokenizer(Path(folder))
        return vllm.LLM(folder, **OPTIONS)
