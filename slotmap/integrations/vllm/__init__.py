"""slotmap inside vLLM. Importing this package does not import vLLM."""

from slotmap.integrations.vllm._block_tables import BlockTables

__all__ = ["BlockTables"]
