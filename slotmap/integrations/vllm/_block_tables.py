"""vLLM 0.35's `BlockTables`, on slotmap's native table."""

from collections.abc import Sequence

import torch
from torch import Tensor

from slotmap import _C
from slotmap.block_table import _layout
from slotmap.block_table._base import Buffer, TableBase
from slotmap.block_table._layout import MAX_WIDTH, flag, integer, per_group


class BlockTables(TableBase):
    """Takes the place of `vllm.v1.worker.gpu.block_table.BlockTables`, for all code outside it."""

    # While vLLM sets this, appended ids are stored as 0, so that a warm-up writes to no real block.
    redirect_writes_to_null_block = False

    def __init__(
        self,
        block_sizes: list[int],
        max_num_reqs: int,
        max_num_batched_tokens: int,
        max_num_blocks_per_group: list[int],
        device: torch.device,
        cp_size: int = 1,
        cp_rank: int = 0,
        cp_interleave: int = 1,
        slot_mapping_enabled: list[bool] | None = None,
        dcp_sharded: list[bool] | None = None,
        sliding_window_reach: list[int] | None = None,
    ) -> None:
        ranks = _layout.check_ranks(
            ("cp_size", "cp_rank", "cp_interleave"), cp_size, cp_rank, cp_interleave
        )
        n = _layout.count_groups(block_sizes, at_least=0)
        self.block_sizes = [integer("each of block_sizes", size, 1) for size in block_sizes]
        groups = [
            _layout.lay_out_group(
                block_size,
                block_size,
                integer("each of max_num_blocks_per_group", num_blocks, 0, MAX_WIDTH),
                flag("each of slot_mapping_enabled", has_slots),
                ranks,
                flag("each of dcp_sharded", is_sharded),
                integer("each of sliding_window_reach", reach, 0),
            )
            for block_size, num_blocks, has_slots, is_sharded, reach in zip(
                self.block_sizes,
                per_group("max_num_blocks_per_group", max_num_blocks_per_group, n),
                per_group("slot_mapping_enabled", slot_mapping_enabled, n, True),
                per_group("dcp_sharded", dcp_sharded, n, True),
                per_group("sliding_window_reach", sliding_window_reach, n, 0),
                strict=True,
            )
        ]
        super().__init__(groups, max_num_reqs, max_num_batched_tokens, device)

        self.max_num_reqs = self._num_rows
        self.max_num_batched_tokens = self._slots.shape[1]
        self.device = self._slots.device
        self.cp_size, self.cp_rank, self.cp_interleave = ranks
        self.num_kv_cache_groups = n
        self.block_tables = [Buffer(table[...]) for table in self._tables]
        self.input_block_tables = [table[...] for table in self._gathered]
        self.slot_mappings = self._slots[...]

    def append_block_ids(
        self, req_index: int, new_block_ids: Sequence[Sequence[int]], overwrite: bool
    ) -> None:
        if self.redirect_writes_to_null_block:
            new_block_ids = [[0] * len(ids) for ids in new_block_ids]
        try:
            if overwrite:
                self._native.add_row(new_block_ids, req_index)
            else:
                self._native.append_row(new_block_ids, req_index)
        except _C.RowFull as error:
            raise RuntimeError(f"the write exceeds row capacity: {error}") from None

    def apply_staged_writes(self) -> None:
        self._native.commit_tables()

    def gather_block_tables(
        self,
        idx_mapping: Tensor,
        num_reqs_padded: int,
        out: tuple[Tensor, ...] | None = None,
        out_ptrs: Tensor | None = None,
        num_computed_tokens: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        """`out_ptrs` is not read: the addresses come from `out` itself."""
        return self._native.gather(idx_mapping, num_reqs_padded, num_computed_tokens, out)

    def compute_slot_mappings(
        self,
        idx_mapping: Tensor,
        query_start_loc: Tensor,
        positions: Tensor,
        num_tokens_padded: int,
        out: Tensor | None = None,
    ) -> Tensor:
        return self._native.map_padded_slots(
            idx_mapping, query_start_loc, positions, num_tokens_padded, out
        )

    def get_dummy_block_tables(self, num_reqs: int) -> tuple[Tensor, ...]:
        num_reqs = self._check_num_reqs(num_reqs)
        self._native.gather_nothing(num_reqs)
        self._native.mark_gathered_dirty(num_reqs)  # profiling fills these rows with ids
        return self._first_gathered(num_reqs)

    def get_dummy_slot_mappings(self, num_tokens: int) -> Tensor:
        num_tokens = self._check_num_tokens(num_tokens)
        self._native.pad_slots()
        return self._slots[:, :num_tokens]

    def clear_input_block_tables(self) -> None:
        self._native.zero_gathered()
