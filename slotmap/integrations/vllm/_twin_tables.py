"""Our `BlockTables` under `SLOTMAP_VERIFY=1`: a twin of vLLM's own gets every write too.

By design the two differ in a row's stale tail, in row -1 and at positions past a row. So they are
compared on live blocks, real tokens and padding.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from slotmap.integrations._verify import Verifier
from slotmap.integrations.vllm._block_tables import BlockTables


class TwinTables(BlockTables):
    _theirs: type
    _verifier: Verifier

    @classmethod
    def of(cls, theirs: type, verifier: Verifier) -> type:
        return type(theirs.__name__, (cls,), {"_theirs": theirs, "_verifier": verifier})

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._twin = self._theirs(*args, **kwargs)

    def append_block_ids(
        self, req_index: int, new_block_ids: Sequence[Sequence[int]], overwrite: bool
    ) -> None:
        super().append_block_ids(req_index, new_block_ids, overwrite)
        self._twin.redirect_writes_to_null_block = self.redirect_writes_to_null_block
        self._twin.append_block_ids(req_index, new_block_ids, overwrite)

    def apply_staged_writes(self) -> None:
        super().apply_staged_writes()
        self._twin.apply_staged_writes()

    def gather_block_tables(
        self,
        idx_mapping: Tensor,
        num_reqs_padded: int,
        out: tuple[Tensor, ...] | None = None,
        out_ptrs: Tensor | None = None,
        num_computed_tokens: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        ours = super().gather_block_tables(
            idx_mapping, num_reqs_padded, out, out_ptrs, num_computed_tokens
        )
        if self._verifier.is_comparing and ours and num_reqs_padded:
            name = "BlockTables.gather_block_tables"
            theirs = tuple(table.new_zeros(table.shape) for table in ours)
            pointers = torch.tensor([t.data_ptr() for t in theirs], dtype=torch.uint64)
            self._twin.gather_block_tables(
                idx_mapping.clamp(min=0),
                num_reqs_padded,
                theirs,
                pointers.to(self.device),
                num_computed_tokens,
            )
            for mine, table, lengths in zip(ours, theirs, self._lengths(idx_mapping), strict=True):
                counts = torch.ones_like(table, dtype=torch.bool)
                columns = torch.arange(table.shape[1], device=self.device)
                counts[: len(lengths)] = columns < lengths[:, None]
                self._verifier.compare_exactly(name, mine, table, counts)
            self._verifier.count(name)
        return ours

    def compute_slot_mappings(
        self,
        idx_mapping: Tensor,
        query_start_loc: Tensor,
        positions: Tensor,
        num_tokens_padded: int,
        out: Tensor | None = None,
    ) -> Tensor:
        inputs = idx_mapping, query_start_loc, positions, num_tokens_padded
        ours = super().compute_slot_mappings(*inputs, out)
        if self._verifier.is_comparing and len(ours) and len(idx_mapping):
            name = "BlockTables.compute_slot_mappings"
            theirs = self._twin.compute_slot_mappings(
                *inputs, None if out is None else torch.empty_like(out)
            )
            counts = (theirs == -1) | self._within_rows(
                idx_mapping, query_start_loc, positions, ours
            )
            self._verifier.compare_exactly(name, ours, theirs, counts)
            self._verifier.count(name)
        return ours

    def _lengths(self, idx_mapping: Tensor) -> Tensor:
        """The live blocks of each request, `[groups, requests]`, as the twin counts them."""
        return self._twin.num_blocks.gpu[:, idx_mapping.clamp(min=0)] * (idx_mapping >= 0)

    def _within_rows(
        self, idx_mapping: Tensor, query_start_loc: Tensor, positions: Tensor, slots: Tensor
    ) -> Tensor:
        """Whether each token's position lies in a live block, `[groups, tokens]`."""
        tokens = torch.arange(slots.shape[1], device=self.device, dtype=query_start_loc.dtype)
        requests = torch.searchsorted(query_start_loc[1 : len(idx_mapping)], tokens, right=True)
        sizes = torch.tensor(self.block_sizes, device=self.device)
        spans = sizes * torch.where(self._twin.dcp_sharded, self.cp_size, 1)
        ends = self._lengths(idx_mapping)[:, requests] * spans[:, None]
        return positions[tokens.clamp(max=len(positions) - 1)] < ends
