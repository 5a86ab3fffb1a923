"""Every rank of a model replica runs the same plugin, or none starts.

Each tensor-parallel rank computes mHC for itself, so ranks that differ drift apart in silence. A
rank without the plugin runs none of this, and would never enter a collective: hence a store.
"""

import hashlib
import time
from collections.abc import Sequence
from pathlib import Path

import torch
import torch.distributed as dist

import slotmap
from slotmap import _C
from slotmap.integrations._engine import VERIFY, Plugin

PATIENCE_S = 30  # the ranks have just made their groups together, so none is far behind


def build() -> str:
    """The version, and a digest of our Python, our C++ and its compiler.

    The architectures are left out, since hosts may build for different GPUs.
    """
    digest = hashlib.sha256(f"{_C.SOURCES_FINGERPRINT} {_C.CUDA_VERSION}".encode())
    for file in sorted(Path(slotmap.__file__).parent.rglob("*.py")):
        digest.update(file.read_bytes())
    return f"{slotmap.__version__}+{digest.hexdigest()[:12]}"


def join(plugin: Plugin, replica: Sequence[int]) -> None:
    """Says that the plugin is live on this rank, once all of `replica` have the same, or raises."""
    rank, ours = dist.get_rank(), build()
    if len(replica) > 1:
        verifies = f" with {VERIFY}=1" * (plugin.verifier is not None)
        _agree(f"{','.join(plugin.parts)} of build {ours}{verifies}", rank, replica)
    card = "no GPU"
    if torch.cuda.is_available():
        card = f"cuda:{torch.cuda.current_device()}, {torch.cuda.get_device_name()}"
    plugin.announce(f" (rank {rank}, {card}, build {ours})")


def _agree(ours: str, rank: int, replica: Sequence[int]) -> None:
    assert dist.group.WORLD is not None
    store = dist.PrefixStore("slotmap", dist.group.WORLD.get_group_store())
    store.set(str(rank), ours)
    deadline = time.monotonic() + PATIENCE_S
    while not store.check(list(map(str, replica))) and time.monotonic() < deadline:
        time.sleep(0.02)

    ranks: dict[str, list[str]] = {}
    for other in map(str, replica):
        theirs = store.get(other).decode() if store.check([other]) else "no plugin"
        ranks.setdefault(theirs, []).append(other)
    if len(ranks) > 1:
        found = "; ".join(f"{what} on rank {', '.join(where)}" for what, where in ranks.items())
        raise RuntimeError(
            f"slotmap must be the same on every rank of a model replica, but there is {found}. "
            "Give each host the same slotmap and the same SLOTMAP_ variables, and add slotmap to "
            "any list of plugins that you set."
        )
