"""`BlockTable` and `MultiGroupBlockTable`."""

import enum
import math
from collections.abc import Sequence
from typing import Generic, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from slotmap.block_table import _layout
from slotmap.block_table._base import Buffer, TableBase
from slotmap.block_table._layout import MAX_WIDTH, flag, integer, per_group

PAD_SLOT_ID = -1

_BlockIds = Sequence[int] | NDArray[np.integer] | Tensor
_RowIds = TypeVar("_RowIds")  # the ids of one group, or those of each
_RANK_NAMES = ("cp_world_size", "cp_rank", "cp_kv_cache_interleave_size")
_WIDTH_ALIGNMENT = 128  # in tokens


class SlotMappingMode(enum.Enum):
    """Whether a group's tokens have slots. A state-space group has blocks, but no slots."""

    TOKEN_TO_KV_SLOT = "token_to_kv_slot"
    NONE = "none"


def _has_slots(name: str, mode: SlotMappingMode) -> bool:
    if not isinstance(mode, SlotMappingMode):
        raise TypeError(f"{name} must be a slotmap.SlotMappingMode, got {type(mode).__name__}")
    return mode is SlotMappingMode.TOKEN_TO_KV_SLOT


class _Table(TableBase, Generic[_RowIds]):
    """The methods that both classes have. An edit that raises has changed nothing, in any group."""

    @property
    def slot_mapping(self) -> Buffer:
        """`.gpu` is the whole slot buffer."""
        return Buffer(self._slots[...])

    def add_row(self, block_ids: _RowIds, row_idx: int) -> None:
        """Replaces a row's blocks."""
        self._native.add_row(block_ids, row_idx)

    def append_row(self, block_ids: _RowIds, row_idx: int) -> None:
        """Adds blocks to the end of a row."""
        self._native.append_row(block_ids, row_idx)

    def set_rows(self, rows: Sequence[_RowIds]) -> None:
        """Makes row i hold `rows[i]`, and empties the rows after them.

        The next commit uploads each row from its first id that differs, and no other row.
        """
        self._native.set_rows(rows)

    def truncate_row(self, row_idx: int, num_blocks: int | Sequence[int]) -> None:
        """Keeps at most `num_blocks` of the ids that the row was given.

        With several groups, `num_blocks` is one count for all, or a list with a count for each.
        """
        self._native.truncate_row(row_idx, num_blocks)

    def clear_row(self, row_idx: int) -> None:
        """Empties a row."""
        self._native.clear_row(row_idx)

    def move_row(self, src: int, tgt: int) -> None:
        """Replaces row `tgt` by row `src`, which is left empty."""
        self._native.move_row(src, tgt)

    def swap_row(self, src: int, tgt: int) -> None:
        """Exchanges two rows."""
        self._native.swap_row(src, tgt)

    def clear(self) -> None:
        """Returns the table to its state when built, whatever its device memory holds."""
        self._native.clear()

    def commit_block_table(self, num_reqs: int | None = None) -> None:
        """Uploads every pending edit, on the current stream. `num_reqs` is only checked.

        It also undoes any write that torch has made to the device's table since the last commit.
        """
        self._native.commit(num_reqs)

    def compute_slot_mapping(
        self,
        num_reqs: int,
        query_start_loc: Tensor | None,
        positions: Tensor,
        *,
        idx_mapping: Tensor | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        """Maps a batch to slots through the committed rows, and pads the whole buffer with -1.

        Args:
            query_start_loc: Request i has the tokens from entry i up to entry i + 1. With None it
                has token i alone, as in decoding.
            positions: Each token's position in its request.
            idx_mapping: Each request's row, or -1 for none. By default request i has row i.
            out: An int64 or int32 tensor to write in place of the slot buffer. A slot too large for
                it gets -1, and is counted.

        Returns:
            `[len(positions)]`, or `[groups, len(positions)]` from a table of groups. int64 unless
            `out` is int32.
        """
        return self._native.map_slots(num_reqs, query_start_loc, positions, idx_mapping, out)

    def get_slot_mapping(self, num_tokens: int) -> Tensor:
        """The slot buffer's first `num_tokens` entries."""
        return self._slots[..., : self._check_num_tokens(num_tokens)]

    def warmup_compute_slot_mapping(self) -> None:
        """Readies the buffers for a dummy run: slots become -1 and gathered tables 0.

        The rows are kept, and pending edits stay pending. Nothing is compiled.
        """
        self._native.pad_slots()
        self._native.zero_gathered()
        self._native.mark_gathered_dirty(self._num_rows)  # the dummy run may write to any row

    def num_unmapped(self) -> int:
        """How many tokens got -1 for want of a block or a row, summed over groups. Synchronizes."""
        return self._native.num_unmapped()


class BlockTable(_Table[_BlockIds]):
    """The blocks of up to `max_num_reqs` requests in one KV-cache group.

    Args:
        pin_memory: Has no effect: edits travel as kernel parameters, not through host memory.
        device: By default the current GPU, or the CPU if there is none.
        kernel_block_size: The attention kernel's block size, a divisor of `block_size`. The table
            holds each id as the kernel blocks that it splits into.
        cp_kv_cache_interleave_size: Under context parallelism, runs of this many tokens go to the
            `cp_world_size` ranks in turn. Other ranks' tokens get -1.
    """

    def __init__(
        self,
        block_size: int,
        max_num_reqs: int,
        max_num_blocks_per_req: int,
        max_num_batched_tokens: int,
        pin_memory: bool = True,
        device: torch.device | str | int | None = None,
        kernel_block_size: int | None = None,
        cp_kv_cache_interleave_size: int = 1,
        slot_mapping_mode: SlotMappingMode = SlotMappingMode.TOKEN_TO_KV_SLOT,
        *,
        cp_world_size: int = 1,
        cp_rank: int = 0,
    ) -> None:
        flag("pin_memory", pin_memory)
        if kernel_block_size is None:
            kernel_block_size = block_size
        group = _layout.lay_out_group(
            integer("block_size", block_size, 1),
            integer("kernel_block_size", kernel_block_size, 1),
            integer("max_num_blocks_per_req", max_num_blocks_per_req, 1, MAX_WIDTH),
            _has_slots("slot_mapping_mode", slot_mapping_mode),
            _layout.check_ranks(_RANK_NAMES, cp_world_size, cp_rank, cp_kv_cache_interleave_size),
        )
        super().__init__([group], max_num_reqs, max_num_batched_tokens, device, is_grouped=False)

    @property
    def block_table(self) -> Buffer:
        """`.gpu` is the device's table: int32 `[max_num_reqs, width]`, in kernel blocks."""
        return Buffer(self._tables[0][...])

    @property
    def num_blocks_per_row(self) -> NDArray[np.int32]:
        """A read-only view of each row's count of kernel blocks, pending edits included."""
        return self._native.lengths(0)

    def get_device_tensor(self, num_reqs: int) -> Tensor:
        """The first rows of the device's table, as last committed."""
        return self._tables[0][: self._check_num_reqs(num_reqs)]

    def get_numpy_array(self) -> NDArray[np.int32]:
        """A read-only view of the host's table, pending edits included."""
        return self._native.ids(0)

    def get_cpu_tensor(self) -> Tensor:
        """A copy of the host's table, which no other thread's edit can tear."""
        return torch.from_numpy(self._native.copy_ids()[0])


class MultiGroupBlockTable(_Table[Sequence[_BlockIds]]):
    """A `BlockTable` for each of a model's KV-cache groups. One launch serves up to 128 of them.

    Edits take a list of ids for each group, and `tables[g]` is one group's `BlockTable`.

    Args:
        max_num_blocks: Each group's width. That of a group with slots is rounded up to cover a
            multiple of 128 tokens.
        cp_sharded: Whether context parallelism shards each group; by default it does.
        sliding_window_reach: How many tokens before a request's first new one each group's
            attention can read, or 0 for all of them. See `prepare`.
    """

    def __init__(
        self,
        max_num_reqs: int,
        max_num_batched_tokens: int,
        pin_memory: bool,
        device: torch.device | str | int | None,
        block_sizes: Sequence[int],
        kernel_block_sizes: Sequence[int],
        max_num_blocks: Sequence[int],
        cp_kv_cache_interleave_size: int = 1,
        slot_mapping_modes: Sequence[SlotMappingMode] | None = None,
        *,
        cp_world_size: int = 1,
        cp_rank: int = 0,
        cp_sharded: Sequence[bool] | None = None,
        sliding_window_reach: Sequence[int] | None = None,
    ) -> None:
        flag("pin_memory", pin_memory)
        ranks = _layout.check_ranks(
            _RANK_NAMES, cp_world_size, cp_rank, cp_kv_cache_interleave_size
        )
        n = _layout.count_groups(block_sizes, at_least=1)
        groups = []
        for block_size, kernel_block_size, num_blocks, mode, is_sharded, reach in zip(
            block_sizes,
            per_group("kernel_block_sizes", kernel_block_sizes, n),
            per_group("max_num_blocks", max_num_blocks, n),
            per_group(
                "slot_mapping_modes", slot_mapping_modes, n, SlotMappingMode.TOKEN_TO_KV_SLOT
            ),
            per_group("cp_sharded", cp_sharded, n, True),
            per_group("sliding_window_reach", sliding_window_reach, n, 0),
            strict=True,
        ):
            block_size = integer("each of block_sizes", block_size, 1)
            num_blocks = integer("each of max_num_blocks", num_blocks, 1, MAX_WIDTH)
            has_slots = _has_slots("each of slot_mapping_modes", mode)
            if has_slots:
                num_blocks += -num_blocks % (math.lcm(block_size, _WIDTH_ALIGNMENT) // block_size)
            group = _layout.lay_out_group(
                block_size,
                integer("each of kernel_block_sizes", kernel_block_size, 1),
                num_blocks,
                has_slots,
                ranks,
                flag("each of cp_sharded", is_sharded),
                integer("each of sliding_window_reach", reach, 0),
            )
            groups.append(group)
        super().__init__(groups, max_num_reqs, max_num_batched_tokens, device)

        self._groups = tuple(BlockTable.__new__(BlockTable) for _ in groups)
        for g, table in enumerate(self._groups):
            table._adopt(self._native.select(g), self._num_rows)

    def __len__(self) -> int:
        return len(self._groups)

    def __getitem__(self, group_idx: int) -> BlockTable:
        try:
            return self._groups[group_idx]
        except IndexError:
            last = len(self) - 1
            raise IndexError(f"the group must be 0 to {last}, got {group_idx}") from None

    def prepare(
        self,
        idx_mapping: Tensor,
        query_start_loc: Tensor,
        positions: Tensor,
        *,
        num_reqs_padded: int | None = None,
        num_computed_tokens: Tensor | None = None,
    ) -> tuple[tuple[Tensor, ...], Tensor]:
        """A whole step in one launch: commits, gathers the batch's rows, maps its slots, and pads.

        Args:
            idx_mapping: The row of each request in the batch, or -1 for none.
            num_reqs_padded: How many gathered rows to return; those past the batch are 0.
            num_computed_tokens: `[max_num_reqs]`, by row. If given, a group with a sliding window
                gathers 0 for the blocks wholly below it, except under context parallelism.

        Returns:
            Each group's table in batch order, and the slots, `[groups, len(positions)]`.
        """
        return self._native.prepare(
            idx_mapping, query_start_loc, positions, num_reqs_padded, num_computed_tokens
        )

    def get_input_block_tables(self, num_reqs: int) -> tuple[Tensor, ...]:
        """The first rows of the tables that `prepare` returns, for a graph to capture.

        The caller may write to them until the next `prepare`, which rewrites them in full.
        """
        num_reqs = self._check_num_reqs(num_reqs)
        self._native.mark_gathered_dirty(num_reqs)
        return self._first_gathered(num_reqs)

    def get_device_tensor(self, num_reqs: int) -> tuple[Tensor, ...]:
        """`BlockTable.get_device_tensor` of each group."""
        return tuple(table.get_device_tensor(num_reqs) for table in self._groups)

    def get_numpy_array(self) -> tuple[NDArray[np.int32], ...]:
        """`BlockTable.get_numpy_array` of each group."""
        return tuple(table.get_numpy_array() for table in self._groups)

    def get_cpu_tensor(self) -> tuple[Tensor, ...]:
        """`BlockTable.get_cpu_tensor` of each group, all between the same two edits."""
        return tuple(map(torch.from_numpy, self._native.copy_ids()))
