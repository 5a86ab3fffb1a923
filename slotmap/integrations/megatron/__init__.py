"""Puts megatron-core's models with hyper-connections on slotmap's mHC kernels."""

from slotmap.integrations.megatron._patch import patch

__all__ = ["patch"]
