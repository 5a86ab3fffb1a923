"""The plugin for SGLang, which registers it in each of its processes."""

from slotmap.integrations._engine import VERIFY, Engine, read_flag
from slotmap.integrations.sglang._targets import DIGESTS, PARTS

SGLANG = Engine("SGLang", "sglang", "SLOTMAP_SGLANG", PARTS, DIGESTS)


def register() -> None:
    """SGLang's `HookRegistry` is not used: it logs a hook that fails, and applies the rest.

    Other plugins' hooks still apply, on top of our replacements.
    """
    if read_flag(VERIFY):
        raise ValueError(f"{VERIFY}=1 is for vLLM alone: unset it")
    if plugin := SGLANG.activate():
        plugin.announce()
