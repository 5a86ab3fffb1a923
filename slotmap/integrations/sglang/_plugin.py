"""The plugin for SGLang, which registers it in each of its processes."""

import logging

from slotmap.integrations._engine import Engine
from slotmap.integrations.sglang import _schedulers
from slotmap.integrations.sglang._targets import DIGESTS, PARTS

SGLANG = Engine("SGLang", "sglang", "SLOTMAP_SGLANG", PARTS, DIGESTS, _schedulers.hooks)


def register() -> None:
    """SGLang's `HookRegistry` is not used: it logs a hook that fails, and applies the rest.

    Other plugins' hooks still apply, on top of our replacements.
    """
    if plugin := SGLANG.activate():
        plugin.logger.setLevel(logging.WARNING)  # by default `sglang.Engine` logs only errors
