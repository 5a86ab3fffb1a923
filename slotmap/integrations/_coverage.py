"""The log line that says what a trainer's `patch` has fused, what it has left, and why."""

import logging
from collections import Counter
from weakref import WeakKeyDictionary

PRE, POST, HEAD = KINDS = "pre steps", "post steps", "heads"
PAIR = "post-pre pairs"  # a post step and the next pre, as one call
NORM = "norms"  # named only where one is left beside a fused pre step

Counts = Counter[tuple[str, str | None]]  # by kind, and by the reason why those were left, if so

_LAST_LINES: WeakKeyDictionary[object, str] = WeakKeyDictionary()


def describe(name: str, counts: Counts, expected: dict[str, int] | None = None) -> str:
    """`expected` is how many of each kind the model has, if some may have run uncounted."""
    totals: Counter[str] = Counter()
    for (kind, _), count in counts.items():
        totals[kind] += count
    unseen = Counter(expected) - totals
    kinds = (k for k in (*KINDS, PAIR) if totals[k] or not (k in unseen or k == PAIR))
    fused = ", ".join(f"{counts[kind, None]} of {totals[kind]} {kind}" for kind in kinds)
    clauses = [f"fused {fused}"] if fused else []
    clauses += [f"left {n} {kind}, since {why}" for (kind, why), n in counts.items() if why]
    if unseen:
        parts = ", ".join(f"{count} {kind}" for kind, count in unseen.items())
        clauses.append(f"cannot count {parts}, which are compiled on their own or replaced")
    return f"slotmap in {name}: {'; '.join(clauses)}"


def announce(trainer: str, model: object, line: str) -> None:
    """Logs `line`, unless it is the last one about this model."""
    if _LAST_LINES.get(model) != line:
        _LAST_LINES[model] = line
        warn(trainer, line)


def warn(trainer: str, line: str) -> None:
    """A lower level is hidden by default."""
    logging.getLogger(f"slotmap.integrations.{trainer}").warning("%s", line)


class Coverage:
    """Of one model that can hold it: how each of its parts last ran. Others use `_tally`."""

    def __init__(self, trainer: str) -> None:
        self._trainer = trainer
        self._parts: list[Part] = []

    def add(self, kind: str, reason: str | None = None) -> "Part":
        self._parts.append(Part(kind, reason or "slotmap has not been called there"))
        return self._parts[-1]

    def log(self, model: object, *_: object) -> None:
        """A forward hook."""
        counts = Counter((part.kind, part.left_since) for part in self._parts)
        announce(self._trainer, model, describe(type(model).__name__, counts))


class Part:
    """Half of a boundary, or a head. `left_since` is a reason, or None if it ran on slotmap."""

    def __init__(self, kind: str, left_since: str | None = None) -> None:
        self.kind, self.left_since = kind, left_since
