"""Calls on `DTensor`s. Tokens are independent, so each rank runs the op on those that it holds."""

import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor

from slotmap.mhc._ops import OPS, WEIGHTS, Call
from slotmap.mhc._out import Outs


def is_among(*values: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # importing it takes most of a second
    return module is not None and any(isinstance(value, module.DTensor) for value in values)


def run_on_shards(
    op: str, call: Call, outs: Outs, run: Callable[[tuple[Any, ...], Outs], tuple[Any, ...]]
) -> tuple[Any, ...]:
    """`run` takes the op's arguments and `outs`, as plain tensors."""
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    tensors = {name: v for name, v in (call | outs).items() if isinstance(v, Tensor)}
    for name, tensor in tensors.items():
        if not isinstance(tensor, DTensor):
            got = type(tensor).__name__
            raise TypeError(f"mhc.{op}: {name} must be a DTensor, as other tensors are, got {got}")

    residual = call["residual"]
    mesh, placements, tokens = residual.device_mesh, residual.placements, residual.shape[:-2]
    if not all(p.is_replicate() or (type(p) is Shard and p.dim < len(tokens)) for p in placements):
        raise ValueError(
            f"mhc.{op}: residual must be replicated or sharded over tokens, got {placements}"
        )

    def shard(name: str, tensor: Any) -> Tensor:
        wanted = (Replicate(),) * mesh.ndim if name in WEIGHTS else placements
        if tensor.device_mesh != mesh or tensor.placements != wanted:
            raise ValueError(
                f"mhc.{op}: {name} must have the placements {wanted} on {mesh}, "
                f"got {tensor.placements} on {tensor.device_mesh}"
            )
        if name in WEIGHTS:  # each rank's gradient is that of its own tokens
            partial = [Partial() if placement.is_shard() else placement for placement in placements]
            return tensor.to_local(grad_placements=partial)
        if tensor.shape[: len(tokens)] != tokens:  # else only some ranks might notice
            raise ValueError(
                f"mhc.{op}: {name} must have the residual's tokens, {list(tokens)}, "
                f"got shape {list(tensor.shape)}"
            )
        return tensor.to_local()

    def gather(result: Tensor) -> Tensor:
        shape = (*tokens, *result.shape[len(tokens) :])
        strides = [1]
        for size in shape[:0:-1]:
            strides.insert(0, strides[0] * size)
        return DTensor.from_local(result, mesh, placements, shape=shape, stride=tuple(strides))  # type: ignore[arg-type]

    local = call | {name: shard(name, tensor) for name, tensor in tensors.items()}
    results = run(
        tuple(local[name] for name in OPS[op].arguments), {name: local[name] for name in outs}
    )
    gathered = tuple(result if result is None else gather(result) for result in results)
    return (outs["out"], *gathered[1:]) if "out" in outs else gathered
