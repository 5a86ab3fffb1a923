"""Overrides that put torchtitan's DeepSeek-V4 on slotmap's mHC kernels.

    --override slotmap.integrations.torchtitan.pre
    --override slotmap.integrations.torchtitan.post
    --override slotmap.integrations.torchtitan.head

torchtitan knows each by the module that defines it, so they cannot move from this file.
"""

from typing import Any

from torchtitan.config import derive, override
from torchtitan.models.deepseek_v4 import mhc as theirs

from slotmap.integrations._coverage import HEAD, POST, PRE, announce
from slotmap.integrations.torchtitan._check import judge
from slotmap.integrations.torchtitan._modules import HcHead, HcPost, HcPre

__all__ = ["head", "post", "pre"]


@override(target=theirs.HcPre.Config, description="slotmap's pre step")
def pre(config: Any) -> Any:
    return _replace(config, HcPre, PRE)


@override(target=theirs.HcPost.Config, description="slotmap's post step")
def post(config: Any) -> Any:
    return _replace(config, HcPost, POST)


@override(target=theirs.HcHead.Config, description="slotmap's head")
def head(config: Any) -> Any:
    return _replace(config, HcHead, HEAD)


def _replace(config: Any, ours: Any, kind: str) -> Any:
    """torchtitan logs what each override has matched, so we log only what stays as it was."""
    if isinstance(config, ours.Config):
        return config
    if reason := judge(config, ours):
        announce("torchtitan", type(config), f"slotmap in torchtitan: left {kind}, since {reason}")
        return config
    return derive(config, ours.Config)
