"""Our methods for the modules around NeMo's blocks: a whole model, and its loop over them."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from types import FunctionType, MethodType
from typing import Any

from torch import nn

from slotmap import _torch
from slotmap.integrations._coverage import HEAD, PAIR
from slotmap.integrations._relay import Relay
from slotmap.integrations._tally import count_left, run_counted
from slotmap.integrations._trainers import mixed, with_globals
from slotmap.integrations.nemo._blocks import Block, V4DraftBlock
from slotmap.integrations.nemo._heads import V4Head, V41Head

_V41_CONNECTION = "DeepseekV41HyperConnection"


class Model:
    """Logs the line. It takes the whole call, since a pipeline binds `forward` to each stage."""

    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        modules = list(self.modules())
        drafts = sum(isinstance(module, V4DraftBlock) for module in modules)
        idle = 0 if self.training else drafts
        blocks = sum(isinstance(module, Block) for module in modules) - idle
        heads = sum(isinstance(module, V4Head) for module in modules) - idle
        theirs: Any = super()
        call = partial(theirs.__call__, *args, **kwargs)
        return run_counted("nemo", self, 2 * blocks, heads, call)


class Decoder(Model):
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        layers = [layer for layer in self.layers.values() if layer is not None]
        relay = Relay(layers)
        for layer, successor in pairwise(layers):
            if (reason := _find_obstacle(layer, successor, kwargs)) is not None:
                relay.successors[layer] = None
                count_left("nemo", reason, PAIR)
        theirs: Any = super()
        return relay.run(self._slotmap_with_head(theirs.forward), *args, **kwargs)

    def _slotmap_with_head(self, forward: Any) -> Callable[..., Any]:
        return forward


class GlmDecoder(Decoder):
    def _slotmap_with_head(self, forward: Any) -> Callable[..., Any]:
        count_left("nemo", "a plain mean ends the streams", HEAD)
        return forward


class V41Decoder(Decoder):
    _slotmap_verdict: str | None = None  # the reason to leave its last collapse for good

    def _slotmap_with_head(self, forward: Any) -> Callable[..., Any]:
        theirs = last_collapse_class(getattr(forward, "__func__", None))
        if theirs is None or self._slotmap_verdict:
            reason = self._slotmap_verdict or "the decoder's forward is wrapped or replaced"
            count_left("nemo", reason, HEAD)
            return forward
        ours = with_globals(forward.__func__, {_V41_CONNECTION: mixed(V41Head, theirs)})
        return MethodType(ours, self)


def last_collapse_class(forward: Any) -> Any:
    """The class on which V4.1's decoder calls its last collapse, if `forward` does so itself."""
    if isinstance(forward, FunctionType) and _V41_CONNECTION in forward.__code__.co_names:
        return forward.__globals__.get(_V41_CONNECTION)
    return None


def _find_obstacle(layer: Any, successor: Any, kwargs: dict[str, Any]) -> str | None:
    """The reason why `layer` must not end with the `post_pre` that starts `successor`."""
    if not (_is_bare(layer) and _is_bare(successor)):
        return "a block is sharded, checkpointed, hooked or replaced"
    if kwargs.get("output_hidden_states"):
        return "hidden states are recorded"
    if getattr(successor, "engram", None) is not None:
        return "an Engram changes the streams between them"
    return layer._slotmap_obstacle() or successor._slotmap_obstacle()


def _is_bare(layer: nn.Module) -> bool:
    is_ours = type(layer).forward is Block.forward and "forward" not in layer.__dict__
    return is_ours and not _torch.has_hooks(layer)
