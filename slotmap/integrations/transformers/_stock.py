"""Tells whether a module is still as transformers made it, so that a kernel may stand in for it.

Anything can be done to a model between two calls, so every call asks. Dynamo traces these checks.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from slotmap import _torch

# Each class that `patch` has made, and the class that its instances had before.
UNPATCHED: dict[type, type] = {}


class Stock(NamedTuple):
    """A class of transformers', and its `forward` unless someone else's was in its place."""

    cls: Any
    forward: Callable[..., Any] | None

    @classmethod
    def of(cls, stock_class: Any) -> "Stock":
        forward = stock_class.forward
        return cls(stock_class, forward if is_from_transformers(forward) else None)

    def is_intact(self) -> bool:
        return self.cls.forward is self.forward

    def is_all_that_runs(
        self, module: nn.Module, device: torch.device, is_idle: Callable[[Any], bool] | None = None
    ) -> bool:
        """Whether calling `module`, with tensors on `device`, would run our `forward` and no more.

        `is_idle` picks out forward hooks and pre-hooks that are known to do nothing.
        """
        cls = type(module)
        return (
            (cls is self.cls or UNPATCHED.get(cls) is self.cls)
            and self.is_intact()
            and not _torch.has_hooks(module, is_idle)
            and (
                "forward" not in module.__dict__
                or is_own_forward(module.forward, module)
                or _only_aligns_devices(module, device)
            )
        )


def is_from_transformers(function: Any) -> bool:
    """Its decorators included. A wrapper can borrow a function's name, but not its globals."""
    while getattr(function, "__globals__", {}).get("__name__", "").startswith("transformers."):
        if not hasattr(function, "__wrapped__"):
            return True
        function = function.__wrapped__
    return False


def is_own_forward(forward: Any, module: nn.Module) -> bool:
    return getattr(forward, "__func__", None) is type(module).forward and forward.__self__ is module


def is_recorder(hook: Any) -> bool:
    """transformers leaves these in place for good. A layer's is idle unless it records."""
    return getattr(hook, "__module__", None) == "transformers.utils.output_capturing"


def is_zero3_hook(hook: Any) -> bool:
    """DeepSpeed's ZeRO-3 hooks every module, to gather its weights. One without any needs none."""
    if getattr(hook, "__module__", None) == "deepspeed.utils.nvtx":  # a wrapper that hides the name
        return any(is_zero3_hook(cell.cell_contents) for cell in hook.__closure__ or ())
    return getattr(hook, "__module__", None) == "deepspeed.runtime.zero.parameter_offload"


def _only_aligns_devices(module: Any, device: torch.device) -> bool:
    """A `device_map` has accelerate wrap each `forward`, to move inputs to where they now are."""
    wrapper = getattr(module.forward, "func", None)
    if getattr(wrapper, "__module__", None) != "accelerate.hooks":
        return False
    hook = module._hf_hook
    return (
        type(hook).__name__ == "AlignDevicesHook"
        and not (hook.offload or hook.no_grad)
        and (hook.execution_device is None or torch.device(hook.execution_device) == device)
        and is_own_forward(module._old_forward, module)
    )
