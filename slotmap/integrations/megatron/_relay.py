"""Where, in one pass over a stack of Megatron's layers, a post step may also run the next pre."""

from typing import Any

import torch
from torch import nn

from slotmap._torch import has_hooks
from slotmap.integrations._relay import Relay

# A layer's connections, in the order in which they run. The first is a hybrid layer's only one.
_CONNECTIONS = "hyper_connection", "self_attention_hyper_connection", "mlp_hyper_connection"
# The children of a layer that never see the streams.
_SUBLAYERS = {"inner_layer", "input_layernorm", "self_attention", "pre_mlp_layernorm", "mlp"}


def connections_in_order(stack: Any) -> dict[nn.Module, nn.Module]:
    """Each with its layer. A layer with none stands for itself, and so parts its neighbours."""
    order: dict[nn.Module, nn.Module] = {}
    for layer in stack.layers:
        children = dict(layer.named_children())
        found = [children[name] for name in _CONNECTIONS if name in children]
        order |= dict.fromkeys(found or [layer], layer)
    return order


class StackRelay(Relay):
    """A stack ends at a pipeline's cut, and MTP has stacks of its own, so no pair spans either."""

    def __init__(self, stack: Any, loop: Any, kwargs: dict[str, Any]) -> None:
        self._layers = connections_in_order(stack)
        super().__init__(list(self._layers), _find_obstacle(stack, loop, kwargs))
        self.records_gradients = torch.is_grad_enabled()

    def obstacle_after(self, connection: nn.Module) -> str | None:
        """The reason why its post step must not run the next pre step, if there is one."""
        if self.obstacle:
            return self.obstacle
        successor = self.successors.get(connection)
        if successor is None or not hasattr(successor, "_slotmap_pre"):
            return "the next pre step is not ours"
        if not all(map(_hides_the_streams, {self._layers[connection], self._layers[successor]})):
            return "a layer is hooked, wrapped or replaced"
        return None


def _find_obstacle(stack: Any, loop: Any, kwargs: dict[str, Any]) -> str | None:
    from megatron.core.tensor_observation import is_observing_tensor

    config = stack.config
    if stack.training and (
        config.recompute_granularity == "full"
        or (config.recompute_granularity == "selective" and "mhc" in config.recompute_modules)
    ):
        return "each step is recomputed on its own"
    if config.cuda_graph_impl != "none":
        return "Megatron captures CUDA graphs"
    if config.cpu_offloading or config.fine_grained_activation_offloading:
        return "activations are offloaded layer by layer"
    if kwargs.get("extract_layer_indices") or is_observing_tensor("residual_accumulator"):
        return "the streams are recorded"
    if not _is_megatrons(loop):
        return "the loop over the layers is not Megatron's"
    return None


def _hides_the_streams(layer: nn.Module) -> bool:
    """Whether only Megatron's code and ours can see them as they pass through it."""
    around = (child for name, child in layer.named_children() if name not in _SUBLAYERS)
    return all(
        _is_megatrons(module.forward) and not has_hooks(module, _only_awaits_weights)
        for module in (layer, *around)
    )


def _is_megatrons(method: Any) -> bool:
    return _home(method).startswith("megatron.core.")


def _only_awaits_weights(hook: Any) -> bool:
    """With overlapped gathers, their `DistributedDataParallel` hooks every module."""
    return _home(hook) == "megatron.core.distributed.distributed_data_parallel"


def _home(function: Any) -> str:
    """Its module. A wrapper can borrow a function's names, but not its globals."""
    return getattr(function, "__globals__", {}).get("__name__", "")
