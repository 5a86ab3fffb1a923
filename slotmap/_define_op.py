"""Adds an op to `torch.ops.slotmap`."""

from collections.abc import Callable
from typing import Any

import torch

LIBRARY = torch.library.Library("slotmap", "FRAGMENT")  # the ops live as long as this does


def define_op(name: str, schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """Returns the op's one overload. `run` serves every device, and `fake` gives the shapes."""
    LIBRARY.define(name + schema, tags=[torch.Tag.pt2_compliant_tag])
    LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    # The extension must resolve a negated view itself, to know that the copy is not static.
    LIBRARY.impl(name, torch.library.fallthrough_kernel, "Negative")
    overload = getattr(torch.ops.slotmap, name).default
    torch.library.register_fake(overload, fake, lib=LIBRARY)
    return overload
