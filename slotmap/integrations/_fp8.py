"""What the plugins share in handing the FP8 copy to an engine's GEMM."""

import logging
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from slotmap.integrations._verify import Verifier
from slotmap.mhc._results import Fp8Out

GROUPS = (32, 128)


class Layout(NamedTuple):
    group: int
    is_column_major: bool
    is_tma_aligned: bool  # each column of scales is then padded to 16 bytes

    def allocate(self, residual: Tensor) -> Fp8Out:
        tokens, _, hidden = residual.shape
        groups, padded = hidden // self.group, tokens + -tokens % 4 * self.is_tma_aligned
        strides = (1, padded) if self.is_column_major else (groups, 1)
        return (
            residual.new_empty((tokens, hidden), dtype=torch.float8_e4m3fn),
            residual.new_empty_strided((tokens, groups), strides, dtype=torch.float32),
        )


def is_on_hopper(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.get_device_capability(tensor.device) == (9, 0)


def refusals(engine: str, sublayer: Any, consumer: str, residual: Tensor) -> Iterator[str]:
    """Code that is not the engine's might write to the layer input, unseen by us."""
    if not is_on_hopper(residual):
        yield "the GPU is not a Hopper"
    yield from _foreign(engine, [sublayer])
    modules = list(getattr(sublayer, consumer).modules())
    methods = filter(None, (getattr(module, "quant_method", None) for module in modules))
    yield from _foreign(engine, [*modules, *methods])


def _foreign(engine: str, values: Iterable[object]) -> Iterator[str]:
    for value in values:
        name = f"{type(value).__module__}.{type(value).__qualname__}"
        if name.partition(".")[0] not in (engine.lower(), "torch"):
            yield f"{name} is not {engine}'s own"
        elif ".lora." in name:
            yield "it has LoRA"


def verify(verifier: Verifier, name: str, ours: Fp8Out, theirs: Fp8Out, counts: Tensor) -> None:
    """Bit for bit, in each token that `counts` and is no padding."""
    counts = verifier.less_padding(counts)
    (values, scales), (their_values, their_scales) = ours, theirs
    verifier.compare_exactly(f"{name}'s scales", scales, their_scales, counts[:, None])
    bytes_ = values.view(torch.uint8), their_values.view(torch.uint8)
    verifier.compare_exactly(f"{name}'s values", *bytes_, counts[:, None])
    verifier.count(name)


@cache
def tell(engine: str, sublayer: str, reason: str | None) -> None:
    """Once for each process."""
    logger = logging.getLogger(f"{engine.lower()}.slotmap")
    if reason is None:
        logger.warning("slotmap writes the FP8 input of %s.", sublayer)
    else:
        logger.warning("slotmap leaves the input of %s to %s, since %s.", sublayer, engine, reason)
