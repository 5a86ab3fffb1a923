"""Paged-KV block tables and mHC kernels for LLM model runners, compiled ahead of time."""

from pkgutil import extend_path as _extend_path

# In a clone's root this folder hides the installed package: look there too, for the extension.
__path__ = _extend_path(__path__, __name__)

from slotmap import _extension, mhc, reference  # noqa: F401 (the first checks the build)
from slotmap._warmup import warmup
from slotmap.block_table import PAD_SLOT_ID, BlockTable, MultiGroupBlockTable, SlotMappingMode
from slotmap.block_table._slot_mapping import compute_slot_mapping

__version__ = "0.2.0"  # the build reads it from here

__all__ = [
    "PAD_SLOT_ID",
    "BlockTable",
    "MultiGroupBlockTable",
    "SlotMappingMode",
    "compute_slot_mapping",
    "mhc",
    "reference",
    "warmup",
]
