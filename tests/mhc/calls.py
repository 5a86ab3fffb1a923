"""Valid arguments for every form of every mHC function, for tests that go through them all."""

import inspect
import math

import torch

from slotmap import mhc
from tests.mhc.cases import make_case

# A function, and the options that make one form of it. None stands for a random tensor.
FORMS = {
    "pre": ("pre", {"norm_weight": None}),
    "pre-carried": ("pre", {"pre_mix": None}),
    "pre-first": ("pre", {"pre_mix": "first", "projection_input": None}),
    "post": ("post", {}),
    "post_pre": ("post_pre", {}),
    "post_pre-carried": ("post_pre", {"pre_mix": None, "norm_weight": None, "stream_mean": True}),
    "coefficients": ("coefficients", {}),
    "collapse": ("collapse", {"norm_weight": None}),
    "post_collapse": ("post_collapse", {"stream_mean": True}),
    "head": ("head", {"norm_weight": None}),
}

# No two alike and none the default, so that a field passed in the wrong place shows.
CONFIG = mhc.Config(
    0.1, 0.02, 0.003, 1.5, 2, 0.4, post_eps=0.05, softmax_eps=0.007, comb_min=-1.75, comb_max=2.5
)


def make_call(form, device, tokens=(5,), n=4, hidden=32, dtype=torch.float32):
    """The function's name, and its arguments by keyword."""
    op, options = FORMS[form]
    case = make_case(math.prod(tokens), hidden, n, dtype, "cpu")
    case = case.rows(torch.arange(math.prod(tokens)).view(tokens))
    values = vars(case) | {"norm_weight": case.gain, "projection_input": case.x.flip(-1)}
    if op == "head":
        values |= zip(("fn", "scale", "base"), map(torch.clone, case.head_weights), strict=True)
    if "projection_input" in options:
        values["fn"] = case.fn[:, :hidden] * n**0.5
    parameters = inspect.signature(getattr(mhc, op)).parameters
    required = {name: None for name, p in parameters.items() if p.default is p.empty}
    arguments = {
        name: values[name].to(device) if value is None else value
        for name, value in (required | options).items()
    }
    return op, arguments | ({"config": CONFIG} if "config" in parameters else {})


def tensors_of(values):
    """The tensors among a call's arguments or results."""
    if isinstance(values, torch.Tensor):
        return [values]
    values = values.values() if isinstance(values, dict) else values
    return [value for value in values if isinstance(value, torch.Tensor)]


def need_gradients(arguments):
    return [tensor.requires_grad_() for tensor in tensors_of(arguments)]


def gradients(results, inputs, **options):
    """Of a loss that weighs each element of each result differently."""
    loss = sum(
        (result * torch.arange(result.numel()).to(result).cos().view_as(result)).sum()
        for result in tensors_of(results)
    )
    return torch.autograd.grad(loss, inputs, **options)


def assert_same_bits(got, expected):
    torch.testing.assert_close(tensors_of(got), tensors_of(expected), rtol=0, atol=0)
