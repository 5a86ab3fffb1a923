"""Whole megatron-core models with mHC and random weights. They need no TransformerEngine."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.models.hybrid.hybrid_block import HybridStack, HybridStackSubmodules
from megatron.core.models.hybrid.hybrid_model import HybridModel
from megatron.core.ssm.mlp_layer import MLPLayer
from megatron.core.tensor_parallel import ColumnParallelLinear, model_parallel_cuda_manual_seed
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer import multi_token_prediction as mtp
from megatron.core.transformer.hyper_connection import HyperConnectionModule
from megatron.core.transformer.hyper_connection_transformer_layer import (
    HyperConnectionTransformerLayer,
)
from megatron.core.transformer.module import Float16Module
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from megatron.core.transformer.transformer_layer import TransformerLayer, TransformerLayerSubmodules
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention, silu

from slotmap.integrations.megatron import patch

VOCABULARY, TOKENS = 128, 16
SMALL = {
    "num_layers": 4,
    "hidden_size": 64,
    "num_attention_heads": 4,
    "normalization": "RMSNorm",
    "add_bias_linear": False,
    "hidden_dropout": 0.0,
    "attention_dropout": 0.0,
    "transformer_impl": "local",
    "use_cpu_initialization": True,
    "enable_mhc_connections": True,
    "mhc_init_gating_factor": 1.0,  # at the default, a transposed comb gives the same loss
}


class Norm(nn.RMSNorm):
    """Megatron's own wrapper of this class refuses sequence parallelism."""

    def __init__(self, config: Any, hidden_size: int, eps: float = 1e-5, **_: Any) -> None:
        super().__init__(hidden_size, eps)


class LinearOverStreams(ColumnParallelLinear):
    """MTP hands it [s, b, n, H], and the local linear's backward pass takes three dimensions."""

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        y, bias = super().forward(x.flatten(1, -2))
        return y.unflatten(1, x.shape[1:-1]), bias


class CausalAttention(nn.Module):
    """Flash attention, as TransformerEngine would give. The local one stores every score."""

    def __init__(self, **_: Any) -> None:
        super().__init__()

    def forward(self, query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> Tensor:
        q, k, v = (t.permute(1, 2, 0, 3) for t in (query, key, value))  # from [s, b, h, d]
        result = scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return result.permute(2, 0, 1, 3).flatten(2)


@contextmanager
def model_parallel(**sizes: int) -> Iterator[None]:
    """Inside a process group. MTP asks whether a linear is of a class of TransformerEngine's."""
    parallel_state.initialize_model_parallel(**sizes)
    with mock.patch.object(mtp, "is_inference_column_parallel_linear", lambda _: False):
        yield
    dist.barrier()  # or one rank may close its groups while another still uses them
    parallel_state.destroy_model_parallel()


@contextmanager
def process_groups(device: torch.device) -> Iterator[None]:
    """Megatron needs its process groups, even on one rank."""
    loopback = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    loopback |= {"NCCL_IB_DISABLE": "1", "NCCL_RAS_ENABLE": "0"}
    backend = "nccl" if device.type == "cuda" else "gloo"
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, loopback):
        dist.init_process_group(backend, Path(folder, "store").as_uri(), rank=0, world_size=1)
        with model_parallel():
            yield
        dist.destroy_process_group()


def _local_spec(experts: int | None = None) -> Any:
    layer = get_gpt_layer_local_spec(normalization="RMSNorm", num_experts=experts)
    layer.submodules.self_attention.submodules.core_attention = CausalAttention
    return layer


def gpt(stage: dict[str, Any] | None = None, **settings: Any) -> Any:
    """`stage` has the model's arguments for a part of a pipeline, and `settings` its config's."""
    config = TransformerConfig(**SMALL | settings)
    layer = _local_spec(config.num_moe_experts)
    parts = layer.submodules
    parts.input_layernorm = parts.pre_mlp_layernorm = Norm
    if config.enable_mhc_connections:
        layer.module = HyperConnectionTransformerLayer
        parts.self_attention_hyper_connection = parts.mlp_hyper_connection = HyperConnectionModule
    chunks = config.pipeline_model_parallel_size * (
        config.virtual_pipeline_model_parallel_size or 1
    )
    block = TransformerBlockSubmodules([layer] * (config.num_layers // chunks), Norm)
    return GPTModel(config, block, VOCABULARY, TOKENS, **stage or {})


def hybrid(
    pattern: str = "*-*-",
    stage: dict[str, Any] | None = None,
    vocabulary: int = VOCABULARY,
    sequence: int = TOKENS,
    **settings: Any,
) -> Any:
    """In `pattern`, * is attention, - an MLP and E experts. MTP's layers follow a /."""

    def layer(kind: type, **parts: Any) -> Any:
        return ModuleSpec(kind, submodules=TransformerLayerSubmodules(**parts))

    config = TransformerConfig(**SMALL | settings)
    dense, sparse = _local_spec().submodules, _local_spec(config.num_moe_experts).submodules
    draft = mtp.MultiTokenPredictionLayerSubmodules(
        mtp_model_layer=None,
        **dict.fromkeys(["enorm", "hnorm", "layer_norm"], Norm),
        **dict.fromkeys(["eh_proj", "e_proj", "h_proj"], LinearOverStreams),
    )
    drafts = mtp.MultiTokenPredictionBlockSubmodules(
        [ModuleSpec(mtp.MultiTokenPredictionLayer, submodules=draft)]
    )
    attention = {"self_attention": dense.self_attention, "self_attn_bda": dense.self_attn_bda}
    around_mlp = {"pre_mlp_layernorm": Norm, "mlp_bda": dense.mlp_bda}
    stack = HybridStackSubmodules(
        attention_layer=layer(TransformerLayer, input_layernorm=Norm, **attention),
        mlp_layer=layer(MLPLayer, mlp=dense.mlp, **around_mlp),
        moe_layer=layer(TransformerLayer, mlp=sparse.mlp, **around_mlp),
        mtp_block_spec=ModuleSpec(mtp.MultiTokenPredictionBlock, submodules=drafts),
        final_norm=Norm,
    )
    return HybridModel(
        config,
        ModuleSpec(HybridStack, submodules=stack),
        vocab_size=vocabulary,
        max_sequence_length=sequence,
        hybrid_layer_pattern=pattern,
        **stage or {},
    )


def whole_model(
    form: str, *, hidden: int, layers: int, vocabulary: int, sequence: int, device: torch.device
) -> nn.Module:
    """Llama 3's proportions in bf16. It has no RoPE, which is slow without TransformerEngine."""
    if device.type == "cuda":
        model_parallel_cuda_manual_seed(torch.initial_seed())
    model = hybrid(
        "*-" * layers,
        vocabulary=vocabulary,
        sequence=sequence,
        num_layers=2 * layers,
        hidden_size=hidden,
        ffn_hidden_size=hidden * 7 // 2,
        num_attention_heads=max(hidden // 128, 4),
        num_query_groups=max(hidden // 512, 1),
        gated_linear_unit=True,
        activation_func=silu,
        bias_activation_fusion=True,
        bf16=True,
        params_dtype=torch.bfloat16,
        use_cpu_initialization=device.type == "cpu",
        enable_mhc_connections=form != "plain",
        use_fused_mhc=form == "fused",
    )
    model = Float16Module(model.config, model.to(device))
    return patch(model) if form == "patched" else model


def loss(model: nn.Module, ids: Tensor, labels: Tensor) -> Tensor:
    return model(ids, None, None, labels=labels).mean()


def run(model: Any, seed: int = 1, batch: int = 2) -> Tensor:
    """Each token's loss on a random batch, or the streams that an earlier stage sends on."""
    torch.manual_seed(seed)
    device = next(model.parameters()).device
    ids, labels = torch.randint(VOCABULARY, (2, batch, TOKENS)).to(device)
    positions = torch.arange(TOKENS, device=device).expand(batch, -1)
    return model(ids, positions, None, labels=labels, loss_mask=torch.ones_like(ids).float())
