"""What any trainer's `patch` needs to judge a module, take it over, or refuse the model."""

from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

# The files that define hyper-connections, by the package whose `patch` serves them.
SOURCES = {
    "megatron": {"megatron.core.transformer.hyper_connection"},
    "nemo": {
        f"nemo_automodel.components.models.{name}.{file}"
        for name in ("deepseek_v4", "deepseek_v41", "glm5_next")
        for file in ("layers", "model", "mtp")
    },
    "torchtitan": {"torchtitan.models.deepseek_v4.mhc"},
    "transformers": {
        f"transformers.models.{name}.modeling_{name}"
        for name in ("deepseek_v4", "glm5_next", "hy_v4", "hy_v4_vl")
    },
}
_ADVICE = {name: f"slotmap.integrations.{name}.patch" for name in SOURCES} | {
    "torchtitan": "the overrides in slotmap.integrations.torchtitan"
}
_TOLERANCE = 1e-4  # in relative L2 norm
_MIXED: dict[tuple[type, type], type] = {}

Draw = Callable[..., Tensor]  # makes a random tensor of the given sizes, which needs a gradient


def is_from(trainer: str, module: nn.Module) -> bool:
    return any(cls.__module__ in SOURCES[trainer] for cls in type(module).__mro__)


def unknown_model(trainer: str, wanted: str, model: nn.Module) -> ValueError:
    """The error for a model without that trainer's mHC. It names the right `patch`, if any."""
    others = (name for name in SOURCES if any(is_from(name, m) for m in model.modules()))
    advice = "".join(f". Use {_ADVICE[name]}" for name in others if name != trainer)
    return ValueError(f"patch: model must be {wanted}, got a {type(model).__name__}{advice}")


def mixed(mixin: type, cls: Any) -> Any:
    """`cls` with the methods of `mixin`. Trainers look a class up by its names, so they stay."""
    if (mixin, cls) not in _MIXED:
        names = {name: getattr(cls, name) for name in ("__module__", "__qualname__", "__doc__")}

        def reduce(self: nn.Module, protocol: int) -> Any:  # by name, pickle would find `cls`
            if type(self) is _MIXED[mixin, cls]:
                return _restore, (mixin, cls), self.__getstate__()
            return cls.__reduce_ex__(self, protocol)

        _MIXED[mixin, cls] = type(cls.__name__, (mixin, cls), names | {"__reduce_ex__": reduce})
    return _MIXED[mixin, cls]


def _restore(mixin: type, cls: type) -> Any:
    return object.__new__(mixed(mixin, cls))


def with_globals(function: FunctionType, names: dict[str, Any]) -> FunctionType:
    """`function` over a copy of its globals, since rebinding one would change every model."""
    scope = function.__globals__ | names
    copy = FunctionType(function.__code__, scope, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def blank_copy(module: nn.Module, cls: Any) -> Any:
    """A `cls` with the plain attributes of `module`, but no weights, children or hooks."""
    copy = object.__new__(cls)
    nn.Module.__init__(copy)
    vars(copy).update(vars(module) | vars(copy), _compiled_call_impl=None)
    return copy


def magnitudes(dimensions: int) -> Tensor:
    """Of a check's tokens, along the first dimension: the small ones show where an epsilon goes."""
    return torch.tensor((30.0, 1.0, 1e-3, 1e-6), dtype=torch.float32).view(
        -1, *[1] * (dimensions - 1)
    )


def find_disagreement(
    run: Callable[[Any, Draw], Sequence[Tensor]], theirs: Any, ours: Any
) -> str | None:
    """Why `run(theirs, draw)` and `run(ours, draw)` differ, in a result or a gradient, if they do.

    Both run eagerly, in fp32 on the CPU, and leave the trainer's random numbers alone.
    """
    try:
        pairs = list(zip(_evaluate(run, theirs), _evaluate(run, ours), strict=True))
        if all(a.shape == b.shape and (a - b).norm() <= _TOLERANCE * a.norm() for a, b in pairs):
            return None
    except Exception as error:  # a fork may raise anything
        return f"the numerical check raised {error!r}"
    return "the numerical check found other maths than ours"


def _evaluate(run: Callable[[Any, Draw], Sequence[Tensor]], subject: Any) -> list[Tensor]:
    generator, inputs = torch.Generator().manual_seed(0), []

    def random(*sizes: int) -> Tensor:
        return torch.randn(sizes, generator=generator, dtype=torch.float32)

    def draw(*sizes: int) -> Tensor:
        inputs.append(random(*sizes).requires_grad_())
        return inputs[-1]

    with (
        torch.device("cpu"),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        torch.random.fork_rng(devices=[]),
        torch.compiler.set_stance("force_eager"),
    ):
        results = run(subject, draw)
        weights = [random(*result.shape) for result in results]
        return [*results, *torch.autograd.grad(results, inputs, weights, materialize_grads=True)]
