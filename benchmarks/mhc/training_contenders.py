"""One boundary in training, by each implementation, behind one interface.

Each runs one `post` and one `pre` of bf16 streams with fp32 weights, in the order that suits it.
slotmap fuses a `post` with the `pre` after it. The peers add up the gradients of a `pre` and of
the `post` after it in place, since both read one residual, so they run that pair, on four streams.
"""

import importlib.metadata
import importlib.util
import sys
from collections.abc import Callable
from functools import cache
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from slotmap import mhc, reference

Named = dict[str, Tensor]

WEIGHTS = ("fn", "scale", "base", "gain")


def _post_then_pre(family: Any, t: Named) -> Named:
    residual = family.post(t["x"], t["residual"], t["post_mix"], t["comb_mix"])
    new = family.pre(residual, t["fn"], t["scale"], t["base"], norm_weight=t.get("gain"))
    return _boundary_results(residual, new)


def _boundary_results(residual: Tensor, new: Any) -> Named:
    mixes = {"post_mix": new.post_mix, "comb_mix": new.comb_mix}
    return {"residual": residual, "layer_input": new.layer_input} | mixes


class Contender:
    """slotmap's `post` and then `pre`."""

    unused: tuple[str, ...] = ()

    def forward(self, t: Named) -> Named:
        """Takes and returns tensors in the contender's own layout."""
        return _post_then_pre(mhc, t)

    def specification(self, t: Named) -> Named:
        return _post_then_pre(reference, t)

    def to_own_layout(self, name: str, tensor: Tensor) -> Tensor:
        return tensor

    def to_our_layout(self, name: str, tensor: Tensor) -> Tensor:
        return tensor


class Fused(Contender):
    def forward(self, t: Named) -> Named:
        names = ("x", "residual", "post_mix", "comb_mix", "fn", "scale", "base")
        new = mhc.post_pre(*map(t.__getitem__, names), norm_weight=t.get("gain"))
        return _boundary_results(new.residual, new)


class Peer(Contender):
    """A `pre` and the `post` after it, on a batch of one sequence. The norm is torch's."""

    unused = ("post_mix", "comb_mix")

    def pre_then_post(self, t: Named) -> tuple[Tensor, Tensor]:
        """The layer input, and the new residual."""
        raise NotImplementedError

    def forward(self, t: Named) -> Named:
        layer_input, residual = self.pre_then_post(t)
        if "gain" in t:
            layer_input = torch.rms_norm(layer_input, t["gain"].shape, t["gain"], 1e-6)
        return {"residual": residual, "layer_input": layer_input}

    def specification(self, t: Named) -> Named:
        new = reference.pre(
            t["residual"], t["fn"], t["scale"], t["base"], norm_weight=t.get("gain")
        )
        residual = reference.post(t["x"], t["residual"], new.post_mix, new.comb_mix)
        return {"residual": residual, "layer_input": new.layer_input}

    def to_own_layout(self, name: str, tensor: Tensor) -> Tensor:
        return tensor if name in WEIGHTS else tensor[None]

    def to_our_layout(self, name: str, tensor: Tensor) -> Tensor:
        return tensor if name in WEIGHTS else tensor[0]


@cache
def _skip_init(name: str, *subpackages: str) -> None:
    """Lets the modules of these packages be imported without their `__init__.py`."""
    spec: Any = importlib.util.find_spec(name)
    for below in ("", *(f".{subpackage}" for subpackage in subpackages)):
        package = sys.modules[name + below] = ModuleType(name + below)
        package.__path__ = [spec.submodule_search_locations[0] + below.replace(".", "/")]


class TileKernels(Peer):
    def __init__(self) -> None:
        _skip_init("tile_kernels", "modeling")  # its other kernels fail on TileLang 0.1.12
        self.functional = importlib.import_module("tile_kernels.modeling.mhc.functional")
        self.ops = importlib.import_module("tile_kernels.modeling.mhc.ops")

    def pre_then_post(self, t: Named) -> tuple[Tensor, Tensor]:
        layer_input, mixes = self.functional.mhc_pre(
            t["residual"], t["fn"], t["scale"], t["base"], post_mult_value=2.0, sinkhorn_repeat=20
        )
        return layer_input, self.ops.mhc_post(t["x"], t["residual"], *mixes)


class TransformerEngine(Peer):
    """Its streams are the last dimension, and `fn`'s columns are ordered to match.

    Args:
        split_k: Sums with atomics, so that the bits vary.
        in_place: Adds up the residual's gradient in one fp32 buffer.
        unit_gain: Gives the projection a gain of 1, with which Triton makes `fn`'s gradient, and
            not cuBLAS from an fp32 copy of the residual.
    """

    def __init__(self, split_k: bool = False, in_place: bool = False, unit_gain: bool = False):
        self.ops = _transformer_engines_ops()
        self.split_k, self.in_place, self.unit_gain = split_k, in_place, unit_gain

    def pre_then_post(self, t: Named) -> tuple[Tensor, Tensor]:
        residual, fn = t["residual"], t["fn"]
        buffer = torch.empty_like(residual, dtype=torch.float32) if self.in_place else None
        layer_input, post_mix, comb_mix = self.ops.mhc_generate_mix_and_aggregate(
            residual,
            fn,
            t["scale"],
            t["base"],
            norm_weight=fn.new_ones(fn.shape[1]) if self.unit_gain else None,
            fused_grad_x_acc_buffer=buffer,
            use_split_k=self.split_k,
        )
        return layer_input, self.ops.mhc_fused_expand_combine(
            t["x"], None, post_mix, residual, comb_mix, 4, fused_grad_x_acc_buffer=buffer
        )

    def to_own_layout(self, name: str, tensor: Tensor) -> Tensor:
        if name == "fn":
            return tensor.unflatten(1, (4, -1)).mT.flatten(1)
        if name == "base":
            return tensor[None]
        return super().to_own_layout(name, tensor.mT if name == "residual" else tensor)

    def to_our_layout(self, name: str, tensor: Tensor) -> Tensor:
        if name == "fn":
            return tensor.unflatten(1, (-1, 4)).mT.flatten(1)
        if name == "base":
            return tensor[0]
        return super().to_our_layout(name, tensor.mT if name == "residual" else tensor)


def has_transformer_engines_core() -> bool:
    return any(importlib.metadata.distributions(name="transformer_engine_torch"))


@cache
def _transformer_engines_ops() -> Any:
    """Its pure Python wheel is enough: the compiled part gives these ops just one cuBLAS call."""
    if not has_transformer_engines_core():
        _skip_init("transformer_engine", "common", "pytorch")  # they would load the compiled part
        gemm = ModuleType("transformer_engine.pytorch.cpp_extensions.gemm")
        vars(gemm)["general_gemm"] = _weight_gradient
        sys.modules[gemm.__name__] = gemm
    return importlib.import_module("transformer_engine.pytorch.triton.mhc")


def _weight_gradient(inputs: Tensor, grad: Tensor, **_: Any) -> tuple[Tensor]:
    """That call, through torch, and in TF32 like the rest of its projection."""
    precision = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    try:
        return (grad.T @ inputs,)
    finally:
        torch.set_float32_matmul_precision(precision)


OURS: dict[str, Callable[[], Contender]] = {"post_pre": Fused, "post, then pre": Contender}
# By package. Which of TransformerEngine's settings is fastest depends on the shape.
PEERS: dict[str, dict[str, Callable[[], Contender]]] = {
    "tile_kernels": {"TileKernels": TileKernels},
    "transformer_engine": {
        "TransformerEngine": TransformerEngine,
        "TransformerEngine, split K": lambda: TransformerEngine(True),
        "TransformerEngine, split K, in place": lambda: TransformerEngine(True, in_place=True),
        "TransformerEngine, split K, unit gain": lambda: TransformerEngine(True, unit_gain=True),
    },
}
