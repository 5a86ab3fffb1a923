"""Puts NeMo AutoModel's models with hyper-connections on slotmap's mHC kernels."""

from slotmap.integrations.nemo._patch import patch

__all__ = ["patch"]
