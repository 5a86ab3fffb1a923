"""The log line that says what a trainer's `patch` has fused, what it has left, and why."""

import logging
from collections import Counter

PRE, POST, HEAD = KINDS = "pre steps", "post steps", "heads"
PAIR = "post-pre pairs"  # a post step and the next pre, as one call


class Coverage:
    """Of one model: how each of its parts last ran."""

    def __init__(self, trainer: str) -> None:
        self._logger = logging.getLogger(f"slotmap.integrations.{trainer}")
        self._parts: list[Part] = []
        self._logged = ""

    def add(self, kind: str, reason: str | None = None) -> "Part":
        self._parts.append(Part(kind, reason or "slotmap has not been called there"))
        return self._parts[-1]

    def log(self, model: object, *_: object) -> None:
        """A forward hook. It logs only a line that differs from the last."""
        totals = Counter(part.kind for part in self._parts)
        counts = Counter((part.kind, part.left_since) for part in self._parts)
        kinds = (*KINDS, PAIR) if totals[PAIR] else KINDS
        fused = ", ".join(f"{counts[kind, None]} of {totals[kind]} {kind}" for kind in kinds)
        left = (f"; left {n} {kind}, since {why}" for (kind, why), n in counts.items() if why)
        line = f"slotmap in {type(model).__name__}: fused {fused}{''.join(left)}"
        if line != self._logged:
            self._logged = line
            self._logger.warning("%s", line)  # a lower level is hidden by default


class Part:
    """Half of a boundary, or a head. `left_since` is a reason, or None if it ran on slotmap."""

    def __init__(self, kind: str, left_since: str | None = None) -> None:
        self.kind, self.left_since = kind, left_since
