"""The engines' entry points. They lie outside the package, which loads its extension on import.

So a plugin that is off loads nothing. And an engine only logs an entry point that fails to import,
whereas a failure in one of these calls stops it.
"""

import os


def _is_on(switch: str) -> bool:
    return os.environ.get(switch, "").strip() not in ("", "0")


def register_vllm() -> None:
    if _is_on("SLOTMAP_VLLM"):
        from slotmap.integrations.vllm._plugin import register

        register()


def register_sglang() -> None:
    """SGLang logs any `Exception` from a plugin and serves without it, so a failure exits."""
    if _is_on("SLOTMAP_SGLANG"):
        try:
            from slotmap.integrations.sglang._plugin import register

            register()
        except Exception as error:
            raise SystemExit(f"slotmap: {type(error).__name__}: {error}") from error
