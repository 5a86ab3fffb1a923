"""Our `forward` for each of NeMo's blocks, whose own has the post step inline.

Each `_slotmap_forward` has the parameters of the block's, and gives its sublayers what the block
would, by position or by name alike. `_check` holds it to both.
"""

from typing import Any

import torch
from torch import Tensor

from slotmap.integrations import _steps
from slotmap.integrations._coverage import PAIR, POST, PRE
from slotmap.integrations._tally import count_left
from slotmap.integrations.nemo._boundaries import cross, finish, start
from slotmap.integrations.nemo._lenders import find_obstacle


class Block:
    """Goes before their class. What the kernels cannot do is left to their whole `forward`."""

    _slotmap_streams = "hidden_states"  # the first parameter
    _slotmap_norms = "input_layernorm", "post_attention_layernorm"
    _slotmap_narrows = False  # its streams, to the dtype of a sublayer's output
    _slotmap_verdict: str | None = None  # the reason to leave it for good

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        streams = args[0] if args else kwargs[self._slotmap_streams]
        reason = self._slotmap_obstacle() or _steps.find_obstacle(streams)
        if reason is None:
            return self._slotmap_forward(*args, **kwargs)
        count_left("nemo", reason, PRE, PRE, POST, POST, PAIR)
        theirs: Any = super()
        return theirs.forward(*args, **kwargs)

    def _slotmap_obstacle(self: Any) -> str | None:
        name = "a hyper-connection of their block is"
        return (
            self._slotmap_verdict
            or find_obstacle(self.attn_hc, name)
            or find_obstacle(self.ffn_hc, name)
        )


class V4Block(Block):
    _slotmap_streams = "x"

    def _slotmap_forward(
        self: Any,
        x: Tensor,
        position_embeddings: Any,
        position_ids: Any = None,
        position_embeddings_compress: Any = None,
        rotary_compress: Any = None,
        attention_mask: Any = None,
        padding_mask: Any = None,
        input_ids: Any = None,
        vision_token_types: Any = None,
        **attn_kwargs: Any,
    ) -> Tensor:
        entry = start(self, x)
        attended, _ = self.self_attn(
            hidden_states=entry.layer_input,
            attention_mask=attention_mask,
            position_ids=position_ids,
            position_embeddings=position_embeddings,
            position_embeddings_compress=position_embeddings_compress,
            rotary_compress=rotary_compress,
            vision_token_types=vision_token_types,
            **attn_kwargs,
        )
        entry = cross(self, attended, entry)

        gate: Any = getattr(self.mlp, "gate", None)
        if hasattr(gate, "set_routing_context"):
            gate.set_routing_context(input_ids, vision_token_types)
        elif self.is_hash_routing_layer and hasattr(gate, "set_input_ids"):
            gate.set_input_ids(input_ids)
        if padding_mask is None and attention_mask is not None and attention_mask.dim() == 2:
            padding_mask = ~attention_mask.bool()
        return finish(self, self.mlp(entry.layer_input, padding_mask), entry)


class V4DraftBlock(Block):
    """One depth of multi-token prediction."""

    def _slotmap_forward(
        self: Any,
        hidden_states: Tensor,
        *,
        embed_input: Tensor,
        input_ids: Any = None,
        position_ids: Any = None,
        attention_mask: Any = None,
        padding_mask: Any = None,
        **attn_kwargs: Any,
    ) -> tuple[Tensor, Tensor]:
        if hidden_states.dim() != 4:
            shape = list(hidden_states.shape)
            raise ValueError(f"MTP takes streams of [batch, sequence, n, H], got {shape}")
        if position_ids is None:
            batch, sequence = embed_input.shape[:2]
            position_ids = torch.arange(sequence, device=embed_input.device).expand(batch, -1)
        embedded = self.e_proj(self.enorm(embed_input))
        entry = start(self, embedded[:, :, None] + self.h_proj(self.hnorm(hidden_states)))
        attended, _ = self.self_attn(
            hidden_states=entry.layer_input,
            attention_mask=attention_mask,
            position_ids=position_ids,
            position_embeddings=self._rotary_emb(embed_input, position_ids),
            position_embeddings_compress=self._rotary_emb_compress(embed_input, position_ids),
            rotary_compress=self._rotary_emb_compress,
            **attn_kwargs,
        )
        entry = cross(self, attended, entry)

        if hasattr(self.mlp.gate, "set_routing_context"):
            self.mlp.gate.set_routing_context(input_ids, None)
        residual = finish(self, self.mlp(entry.layer_input, padding_mask), entry)
        return residual, self.norm(self.hc_head(residual))


class V41Block(Block):
    _slotmap_norms = "attn_norm", "ffn_norm"
    _slotmap_narrows = True

    def _slotmap_forward(
        self: Any,
        hidden_states: Tensor,
        pre_mix: Tensor,
        state: Any,
        *,
        position_ids: Any,
        attention_mask: Any = None,
        image_mask: Any = None,
        engram_hash_ids: Any = None,
        cp_group: Any = None,
        packed_seq_ids: Any = None,
    ) -> tuple[Tensor, Tensor, Any]:
        if pre_mix.dtype != torch.float32:
            raise TypeError(
                f"the carried pre_mix must be fp32, got {pre_mix.dtype}. "
                "Shard with cast_forward_inputs=False and output_dtype=None"
            )
        is_real = None if attention_mask is None else attention_mask.bool()
        if self.engram is not None:
            if engram_hash_ids is None:
                raise ValueError("a block with an Engram needs engram_hash_ids")
            is_text = is_real
            if image_mask is not None:
                is_text = ~image_mask if is_real is None else is_real & ~image_mask
            hidden_states = self.engram(hidden_states, engram_hash_ids, token_mask=is_text)

        entry = start(self, hidden_states, pre_mix)
        attended = self.attn(
            entry.layer_input,
            state=state,
            attention_mask=attention_mask,
            position_ids=position_ids,
            packed_seq_ids=packed_seq_ids,
            cp_group=cp_group,
        )
        entry = cross(self, attended.hidden_states, entry, entry.pre_mix)

        if hasattr(self.ffn.gate, "set_routing_context"):
            types = None if image_mask is None else image_mask.int() - 1
            self.ffn.gate.set_routing_context(None, types)
        x = self.ffn(entry.layer_input, None if is_real is None else ~is_real)
        return finish(self, x, entry, entry.pre_mix), entry.pre_mix, attended.state


class GlmBlock(Block):
    _slotmap_streams = "hidden_streams"

    def _slotmap_forward(
        self: Any,
        hidden_streams: Tensor,
        *,
        packed_context: Any,
        padding_mask: Any = None,
        **kwargs: Any,
    ) -> Tensor:
        entry = start(self, hidden_streams)
        attended = self.self_attn(
            entry.layer_input, packed_context=packed_context, padding_mask=padding_mask, **kwargs
        )
        entry = cross(self, attended, entry)
        masks = (padding_mask,) if self.is_moe_layer else ()
        return finish(self, self.mlp(entry.layer_input, *masks), entry)
