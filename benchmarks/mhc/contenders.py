"""The mHC benchmark's inputs, and each implementation behind one interface.

Ops: `pre` and `post_pre` use their own mix, their `_carried` forms that of the previous sublayer.
All have four bf16 streams, a fused RMSNorm and 20 Sinkhorn rounds.
"""

import contextlib
import importlib.util
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from slotmap import _C, mhc, reference

BOUNDARY_OPS = ("pre", "pre_carried", "post_pre", "post_pre_carried")
Named = dict[str, Tensor]


class Weights:
    def __init__(self, hidden: int) -> None:
        self.fn = torch.randn(24, 4 * hidden, device="cuda") * (4 * hidden) ** -0.5
        self.scale = torch.rand(3, device="cuda") + 0.5
        self.base = torch.randn(24, device="cuda")
        self.gain = (1 + 0.1 * torch.randn(hidden, device="cuda")).bfloat16()

    @cached_property
    def liger_fn(self) -> Tensor:
        return self.fn.T.contiguous().bfloat16()


@dataclass
class Activations:
    x: Tensor
    residual: Tensor
    post_mix: Tensor
    comb_mix: Tensor
    pre_mix: Tensor

    @classmethod
    def random(cls, tokens: int, hidden: int, dtype: torch.dtype = torch.bfloat16) -> "Activations":
        return cls(
            torch.randn(tokens, hidden, device="cuda", dtype=dtype),
            torch.randn(tokens, 4, hidden, device="cuda", dtype=dtype),
            torch.rand(tokens, 4, 1, device="cuda"),
            torch.randn(tokens, 4, 4, device="cuda").softmax(-1),
            torch.rand(tokens, 4, device="cuda"),
        )

    @cached_property
    def liger_comb_mix(self) -> Tensor:
        return self.comb_mix.mT.contiguous()


def _call_family(family: Any, op: str, a: Activations, w: Weights, config: mhc.Config) -> Any:
    """`family` has the functions of slotmap.mhc."""
    pre_mix = a.pre_mix if op.endswith("carried") else "own"
    if op.startswith("pre"):
        return family.pre(
            a.residual, w.fn, w.scale, w.base, pre_mix=pre_mix, norm_weight=w.gain, config=config
        )
    post = a.x, a.residual, a.post_mix, a.comb_mix
    if op == "post":
        return family.post(*post)
    if op == "post_collapse":
        return family.post_collapse(*post, a.pre_mix, norm_weight=w.gain, config=config)
    return family.post_pre(
        *post, w.fn, w.scale, w.base, pre_mix=pre_mix, norm_weight=w.gain, config=config
    )


class Contender:
    family: ModuleType = mhc
    config = mhc.Config()
    coefficient_tolerance = 2e-5

    def run(self, op: str, a: Activations, w: Weights) -> Any:
        return _call_family(self.family, op, a, w, self.config)

    def name_results(self, op: str, results: Any) -> Named:
        if isinstance(results, Tensor):
            return {"residual": results}
        return {name: value for name, value in results._asdict().items() if value is not None}

    @contextlib.contextmanager
    def selected(self) -> Iterator[None]:
        yield

    def check(self, op: str, a: Activations, w: Weights) -> None:
        """Holds the batch's last tokens against fp32 torch."""
        got = {k: v[-16:].float() for k, v in self.name_results(op, self.run(op, a, w)).items()}
        inputs = a.x, a.residual, a.post_mix, a.comb_mix, a.pre_mix
        last = Activations(*(tensor[-16:] for tensor in inputs))
        wanted: Named = {}
        if op.startswith("post"):
            wanted["residual"] = _call_family(reference, "post", last, w, self.config)
            last.residual = got["residual"].to(a.residual.dtype)
        if op != "post":
            second_half = "pre_carried" if op == "post_collapse" else op.removeprefix("post_")
            wanted |= _call_family(reference, second_half, last, w, self.config)._asdict()
        for name, value in got.items():
            error = value - wanted[name].view_as(value)
            if name.endswith("mix"):
                worst, limit = error.abs().max(), self.coefficient_tolerance
            else:
                worst, limit = (error.norm(dim=-1) / value.norm(dim=-1)).max(), 2e-2
            if not worst <= limit:
                raise AssertionError(f"{type(self).__name__}'s {op}: {name} is off by {worst}")


class Static(Contender):
    config = mhc.Config(static_weights=True)


class SplitK(Static):
    """The plans of csrc/mhc/plan.cpp that an A100 or a Blackwell takes."""

    @contextlib.contextmanager
    def selected(self) -> Iterator[None]:
        _C.mhc_force_plan(max_clusters=0)
        try:
            yield
        finally:
            _C.mhc_force_plan()


class EagerTorch(Contender):
    family = reference


class CompiledTorch(Contender):
    """Compiled for each op and shape, as a runner with fixed graph sizes would have it."""

    coefficient_tolerance = 1e-2  # Inductor may skip the rounding of the new residual

    def __init__(self) -> None:
        torch._dynamo.config.recompile_limit = 64
        self.compiled = torch.compile(_call_family, dynamic=False, fullgraph=True)

    def run(self, op: str, a: Activations, w: Weights) -> Any:
        return self.compiled(reference, op, a, w, self.config)


class Vllm(Contender):
    coefficient_tolerance = 1e-2  # TF32, and at small batches an unrounded residual

    def __init__(self) -> None:
        self.kernels = importlib.import_module("vllm.model_executor.kernels.mhc.tilelang")

    def run(self, op: str, a: Activations, w: Weights) -> Any:
        k, post = self.kernels, (a.x, a.residual, a.post_mix, a.comb_mix)
        if op == "post":
            return k.mhc_post_tilelang(*post)
        weights = w.fn, w.scale, w.base, 1e-6, 1e-6, 1e-6, 2.0, 20
        norm = {"norm_weight": w.gain, "norm_eps": 1e-6}
        if op == "pre":
            return k.mhc_pre_tilelang(a.residual, *weights, **norm)
        if op == "pre_carried":
            return k.mhc_pre_delayed_tilelang(a.residual, *weights, pre_mix=a.pre_mix, **norm)
        if op == "post_pre":
            return k.mhc_fused_post_pre_tilelang(*post, *weights, **norm)
        return k.mhc_fused_post_pre_delayed_tilelang(*post, *weights, pre_mix=a.pre_mix, **norm)

    def name_results(self, op: str, results: Any) -> Named:
        if op == "post":
            return {"residual": results}
        names = ("residual", "post_mix", "comb_mix", "layer_input", "pre_mix")
        return dict(zip(names[op.startswith("pre") :], results, strict=False))


class Liger(Contender):
    """Liger's Triton kernels, with the bf16 weights that they are made for, and torch's RMSNorm."""

    coefficient_tolerance = 2e-2

    def __init__(self) -> None:
        self.kernels = importlib.import_module("liger_kernel.transformers.functional")

    def run(self, op: str, a: Activations, w: Weights) -> Any:
        k, residual, named = self.kernels, a.residual, {}
        if op.startswith("post"):
            residual = k.liger_mhc_post_res(residual, a.x, a.post_mix, a.liger_comb_mix)
            named["residual"] = residual
        if op != "post":
            mixes = k.liger_mhc_coeffs(residual, w.liger_fn, w.base, *w.scale, pre_eps=1e-6)
            named |= zip(("pre_mix", "post_mix", "comb_mix"), mixes, strict=True)
            collapsed = k.liger_mhc_pre(residual, a.pre_mix if "carried" in op else mixes[0])
            named["layer_input"] = torch.rms_norm(collapsed, w.gain.shape, w.gain, 1e-6)
        return named

    def name_results(self, op: str, results: Any) -> Named:
        return results


def contenders() -> dict[str, Contender]:
    """Ours and torch's, and the peers that are installed."""
    found = {
        "static": Static(),
        "default": Contender(),
        "splitk": SplitK(),
        "eager_torch": EagerTorch(),
        "compiled_torch": CompiledTorch(),
    }
    for name, package, peer in (("vllm", "vllm", Vllm), ("liger", "liger_kernel", Liger)):
        if importlib.util.find_spec(package):
            found[name] = peer()
    return found
