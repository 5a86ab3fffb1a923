"""Judges Megatron's modules by their numbers, since a fork's version says nothing of them.

Each function returns the reason to leave a module as it is, or None.
"""

from functools import partial
from itertools import product
from typing import Any

from torch import Tensor, nn

from slotmap.integrations._coverage import PAIR, POST, PRE, Part
from slotmap.integrations._trainers import Draw, blank_copy, find_disagreement, magnitudes, mixed
from slotmap.integrations.megatron._connection import Connection
from slotmap.integrations.megatron._ends import EXPAND, MEAN, OURS, called_by

_PARAMETERS = {"mapping_proj.weight", "alpha_pre", "alpha_post", "alpha_res", "bias"}


def judge_connection(module: nn.Module) -> str | None:
    cls = type(module)
    if any(callable(getattr(cls, name, None)) for name in vars(module)):
        return "a method is replaced on the instance"
    if {name for name, _ in module.named_parameters()} != _PARAMETERS:
        return "the parameters are not those that we know"
    return find_disagreement(partial(_run_connection, module), cls, mixed(Connection, cls))


def judge_end(module: nn.Module, method: str, name: str) -> str | None:
    """Of the function of that name in `_ends`, as the module's `method` calls it."""
    if method in vars(module):
        return f"{method} is wrapped or replaced"
    theirs = called_by(getattr(type(module), method, None)).get(name)
    if theirs is None:
        return f"{method} does not call {name}"
    return find_disagreement(partial(_run_end, module.config, name), theirs, OURS[name])


def _run_connection(module: Any, cls: Any, draw: Draw) -> list[Tensor]:
    """Runs a copy with large random gates: the real weights may be fresh, sharded or absent."""
    n, hidden = module.n, module.hidden_size
    copy = blank_copy(module, cls)
    copy._slotmap_pre, copy._slotmap_post, copy._slotmap_pair = map(Part, (PRE, POST, PAIR))
    copy.mapping_proj = blank_copy(module.mapping_proj, nn.Linear)
    copy.mapping_proj.weight = draw(n * (n + 2), n * hidden) / (n * hidden) ** 0.5
    copy.mapping_proj.bias, copy.bias = None, draw(n * (n + 2))
    copy.alpha_pre, copy.alpha_post, copy.alpha_res = (1 + draw(3) / 4).split(1)

    streams, x, bias = _tokens(draw, n * hidden), _tokens(draw, hidden), draw(hidden)
    results: list[Tensor] = []
    for checkpoint, dropout in product((None, lambda function, *args: function(*args)), (0.0, 0.5)):
        layer_input, comb, post, residual = copy.forward(
            streams, return_residual=True, checkpoint_fn=checkpoint
        )
        written = copy.fused_h_res_h_post_bda(
            comb, residual, post, (x, bias), dropout, True, False, checkpoint_fn=checkpoint
        )
        results += layer_input / magnitudes(3), comb, post, written
    return results


def _run_end(config: Any, name: str, function: Any, draw: Draw) -> list[Tensor]:
    n = config.mhc_num_residual_streams
    width = config.hidden_size * (1 if name == EXPAND else n)
    if name in (EXPAND, MEAN):
        return [function(_tokens(draw, width), n) / magnitudes(3)]
    weights = draw(n, width) / width**0.5, draw(n), 1 + draw(1) / 4
    return [function(_tokens(draw, width), *weights, n, config.layernorm_epsilon) / magnitudes(3)]


def _tokens(draw: Draw, width: int) -> Tensor:
    return draw(4, 2, width) * magnitudes(3)
