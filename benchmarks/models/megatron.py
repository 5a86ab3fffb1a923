"""Small whole megatron-core models with mHC and random weights. They need no TransformerEngine."""

from typing import Any

import torch
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.models.hybrid.hybrid_block import HybridStack, HybridStackSubmodules
from megatron.core.models.hybrid.hybrid_model import HybridModel
from megatron.core.ssm.mlp_layer import MLPLayer
from megatron.core.tensor_parallel import ColumnParallelLinear
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer import multi_token_prediction as mtp
from megatron.core.transformer.hyper_connection import HyperConnectionModule
from megatron.core.transformer.hyper_connection_transformer_layer import (
    HyperConnectionTransformerLayer,
)
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from megatron.core.transformer.transformer_layer import TransformerLayer, TransformerLayerSubmodules
from torch import Tensor, nn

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


def _local_spec(experts: int | None = None) -> Any:
    return get_gpt_layer_local_spec(normalization="RMSNorm", num_experts=experts)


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


def hybrid(pattern: str = "*-*-", stage: dict[str, Any] | None = None, **settings: Any) -> Any:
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
        vocab_size=VOCABULARY,
        max_sequence_length=TOKENS,
        hybrid_layer_pattern=pattern,
        **stage or {},
    )


def run(model: Any, seed: int = 1) -> Tensor:
    """Each token's loss on a random batch of two, or the streams that an earlier stage sends on."""
    torch.manual_seed(seed)
    with torch.device(next(model.parameters()).device):
        ids, labels = torch.randint(VOCABULARY, (2, 2, TOKENS))
        positions = torch.arange(TOKENS).expand(2, -1)
        mask = torch.ones(1, 1, TOKENS, TOKENS).triu(1).bool()
    return model(ids, positions, mask, labels=labels, loss_mask=torch.ones_like(ids).float())
