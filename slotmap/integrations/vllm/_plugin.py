"""The plugin for vLLM, which registers it in each of its processes."""

import os

from slotmap.integrations._engine import ALLOW_UNTESTED, VERIFY, Engine
from slotmap.integrations.vllm import _workers
from slotmap.integrations.vllm._targets import DIGESTS, PARTS

VLLM = Engine("vLLM", "vllm", "SLOTMAP_VLLM", PARTS, DIGESTS, _workers.hooks)

_COPIED_TO_RAY = "VLLM_RAY_EXTRA_ENV_VARS_TO_COPY"


def register() -> None:
    if VLLM.activate():
        _pass_settings_to_ray()


def _pass_settings_to_ray() -> None:
    """Ray's data-parallel actors inherit only the variables that vLLM knows, and those listed."""
    names = [*os.environ.get(_COPIED_TO_RAY, "").split(","), VLLM.switch, ALLOW_UNTESTED, VERIFY]
    os.environ[_COPIED_TO_RAY] = ",".join(dict.fromkeys(filter(None, names)))
