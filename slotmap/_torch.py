"""Every private name of torch that slotmap uses, each with a fallback made of public ones.

The private names are here for speed alone. The fallbacks give the same results, more slowly.
"""

from collections.abc import Callable
from functools import reduce
from itertools import count
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

_Function = TypeVar("_Function", bound=Callable[..., Any])

PRIVATE_NAMES: list[str] = []  # below `torch`; the tests take them away


def _private(name: str, fallback: Any = None) -> Any:
    PRIVATE_NAMES.append(name)
    try:
        return reduce(getattr, name.split("."), torch)
    except AttributeError:
        return fallback


def _may_be_so() -> bool:
    """Nothing public tells, so every call goes through its torch op, which is always right."""
    return True


_has_dispatch_mode = _private("_C._len_torch_dispatch_stack", _may_be_so)
_has_function_mode = _private("_C._is_torch_function_mode_enabled", _may_be_so)
_has_transform = _private("_C._are_functorch_transforms_active", _may_be_so)
_is_tracing = _private("_C._is_tracing", torch.jit.is_tracing)


def is_watching() -> bool:
    """Whether anything traces or intercepts calls. Ask this first: Dynamo can trace little else."""
    return bool(
        is_dynamo_compiling()  # first here too
        or _has_dispatch_mode()
        or _has_function_mode()
        or _has_transform()
        or _is_tracing()
    )


def is_transformed(*values: object) -> bool:
    """Whether a call on these values is under one of `torch.func`'s transforms."""
    if _has_transform is not _may_be_so:
        return _has_transform()
    return not is_dynamo_compiling() and any(
        isinstance(value, Tensor) and torch.func.debug_unwrap(value) is not value
        for value in values
    )


is_any_autocast_enabled: Callable[[], bool] = _private(
    "_C._is_any_autocast_enabled",
    lambda: torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu"),
)

if _private("autograd.forward_ad._current_level") is not None:

    def is_in_forward_mode() -> bool:
        return forward_ad._current_level >= 0

else:
    _PROBE = torch.empty(0, device="cpu")

    def is_in_forward_mode() -> bool:
        """Outside a dual level, `unpack_dual` returns its argument and touches nothing."""
        try:
            return forward_ad.unpack_dual(_PROBE).primal is not _PROBE
        except RuntimeError:  # inside one, and inside an op, where autograd is switched off
            return True


# `autograd.Function.apply`, less the Python in front of it that only `torch.func` needs.
untransformed_apply: Any = vars(_private("_C._FunctionBase", torch.autograd.Function))["apply"]

# For csrc/runtime/tensor.cpp, which calls `Tensor.new_empty` if the first is None. It is the
# allocation that Inductor's code uses: the same caching allocator, in a third of the time.
empty_on_current_gpu = _private("_C._dynamo.guards._empty_strided_cuda")
current_gpu = _private("_C._cuda_getDevice", torch.cuda.current_device)

# For csrc/runtime/tensor.cpp too. Both take a tuple of tensors.
increment_version = _private("_C._increment_version", torch.autograd.graph.increment_version)

# For csrc/block_table/buffer.cpp. Nothing public counts a tensor's writes in place, so the fallback
# shows one at every look.
_LOOKS = count(-1, -1)
EVER_NEW_VERSION = property(lambda tensor: next(_LOOKS))
version_property = getattr(Tensor, "_version", EVER_NEW_VERSION)

# For mhc.recompute_residuals. Without all of these, calls keep their residuals, and it says so.
version_of: Callable[[Tensor], int] = version_property.__get__
_top_hooks = _private("_C._autograd._top_saved_tensors_default_hooks")
CAN_REPLACE_SAVED = (
    _top_hooks is not None
    and version_property is not EVER_NEW_VERSION
    and hasattr(torch.autograd.Function, "_raw_saved_tensors")
)


def has_saved_tensors_hooks() -> bool:
    return _top_hooks(True) is not None


def replace_saved(node: Any, index: int, packed: Any, unpack: Callable[[Any], Tensor]) -> None:
    """Makes the node of an `autograd.Function` hold `packed` in place of a saved tensor."""
    node._raw_saved_tensors[index].register_hooks(lambda _: packed, unpack)


def runs_while_tracing(function: _Function) -> _Function:
    """As `torch.compiler.assume_constant_result`, which takes a second to import Dynamo.

    If torch ignores the mark, Dynamo breaks its graph at the call instead.
    """
    vars(function)["_dynamo_marked_constant"] = True
    return function


_HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_has_global_hook = _private("nn.modules.module._has_any_global_hook", _may_be_so)
if not vars(torch.nn.Module()).keys() >= set(_HOOK_TABLES):
    _has_global_hook = _may_be_so


def has_hooks(module: torch.nn.Module, is_idle: Callable[[Any], bool] | None = None) -> bool:
    """Whether calling `module` may run a hook, but for forward ones that `is_idle` excuses."""
    if _has_global_hook() or module._backward_pre_hooks or module._backward_hooks:
        return True
    if not (module._forward_pre_hooks or module._forward_hooks):
        return False
    hooks = *module._forward_pre_hooks.values(), *module._forward_hooks.values()
    return is_idle is None or not all(map(is_idle, hooks))
