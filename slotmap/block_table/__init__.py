"""Block tables for a paged KV cache, and the mapping from a batch's tokens to its slots.

Edits change the host's rows at once, and reach the device when they are committed. Results are
views of buffers that never move, so CUDA graphs can hold them; the next step overwrites them.
"""

from torch.serialization import add_safe_globals as _add_safe_globals

from slotmap.block_table._tables import (
    PAD_SLOT_ID,
    BlockTable,
    MultiGroupBlockTable,
    SlotMappingMode,
)

__all__ = ["PAD_SLOT_ID", "BlockTable", "MultiGroupBlockTable", "SlotMappingMode"]

SlotMappingMode.__module__ = __name__  # pickles name it, and this name stays when files move
_add_safe_globals([SlotMappingMode])
