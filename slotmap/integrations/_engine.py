"""What every engine's plugin does: read its settings, judge the engine's code, and swap ours in."""

import contextlib
import gc
import importlib
import logging
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from slotmap.integrations._digests import Digests, Part
from slotmap.integrations._patching import (
    Around,
    Rebinder,
    Targets,
    find_mismatches,
    merged,
    select,
)
from slotmap.integrations._source import Source
from slotmap.integrations._verify import Verifier

ALLOW_UNTESTED = "SLOTMAP_ALLOW_UNTESTED"
VERIFY = "SLOTMAP_VERIFY"

_MOST_NAMES = 6  # in a message


@contextlib.contextmanager
def _without_gc() -> Iterator[None]:
    """Syntax trees have no cycles, and the search for some would double the time to judge them."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@dataclass(frozen=True)
class Plugin:
    """What is on in this process."""

    engine: str  # with its version
    parts: tuple[str, ...]
    verifier: Verifier | None
    logger: logging.Logger

    def announce(self, place: str = "") -> None:
        # A warning, since engines load plugins before they set up logging, which drops all else.
        self.logger.warning(
            "slotmap is live in %s: %s%s", self.engine, ", ".join(self.parts), place
        )


@dataclass(frozen=True)
class Engine:
    name: str
    package: str
    switch: str  # the environment variable that turns the plugin on
    parts: dict[str, Part]
    digests: Digests
    # Wrappers through which the plugin follows a worker's life. They pass every argument on and
    # rely on no body, so only their names and parameters are checked.
    hooks: Callable[[Plugin], Targets] = lambda plugin: {}

    @_without_gc()
    def activate(self) -> Plugin | None:
        """Swaps in the parts that the switch asks for, or raises and swaps in nothing.

        Returns None if the switch is off, or an earlier call has done so.
        """
        parts = self._read_switch()
        if not parts or any(
            isinstance(finder, Rebinder) and finder.package == self.package
            for finder in sys.meta_path
        ):
            return None

        package = importlib.import_module(self.package)
        source = Source(self.package, Path(package.__path__[0]))
        logger = logging.getLogger(f"{self.package}.slotmap")
        verifier = Verifier(self.name, logger) if read_flag(VERIFY) else None
        plugin = Plugin(f"{self.name} {package.__version__}", parts, verifier, logger)

        hooks = self.hooks(plugin)
        if mismatches := list(find_mismatches(source, hooks)):
            raise self._refuse(plugin, [f"It cannot follow the workers: {_some(mismatches)}."])
        targets = merged(self._judge(source, plugin))
        if verifier is not None:
            targets = verifier.checking(targets)
        Rebinder(self.package, merged([targets, hooks])).install()
        if not self.digests.is_release(package.__version__):
            logger.warning("slotmap has been tested with %s, not %s.", self._tested, plugin.engine)
        return plugin

    @property
    def _tested(self) -> str:
        return f"{self.name} {' and '.join(self.digests.releases)}"

    def _read_switch(self) -> tuple[str, ...]:
        setting = os.environ.get(self.switch, "").strip()
        if setting in ("", "0", "1"):
            return tuple(self.parts) if setting == "1" else ()
        asked = set(setting.replace(",", " ").split())
        if not asked or not asked <= self.parts.keys():
            raise ValueError(
                f"{self.switch} must be 1, 0, unset or any of {','.join(self.parts)}, "
                f"got {setting!r}"
            )
        return tuple(part for part in self.parts if part in asked)

    def _judge(self, source: Source, plugin: Plugin) -> list[Targets]:
        """Each part's targets, if every part may run."""
        is_allowed, tables, faults, untested = read_flag(ALLOW_UNTESTED), [], {}, {}
        for name in plugin.parts:
            targets = self.parts[name].targets
            mismatches, changes = self._examine(source, name)
            if mismatches:
                faults[name] = f"Its part {name} does not fit: {_some(mismatches)}."
            elif changes and not is_allowed:
                faults[name] = (
                    f"Its part {name} relies on code that has changed: {_some(changes)}. "
                    f"Every name and signature still matches, so {ALLOW_UNTESTED}=1 would run it."
                )
            elif changes:
                untested[name] = changes
                targets = select(
                    targets, lambda r: not (isinstance(r, Around) and r.needs_known_code)
                )
            tables.append(targets)
        if faults:
            others = (name for name in self.parts if name not in faults)
            sound = ",".join(name for name in others if not any(self._examine(source, name)))
            advice = [f"{self.switch}={sound} would still work."] if sound else []
            raise self._refuse(plugin, [*faults.values(), *advice])
        for name, changes in untested.items():
            plugin.logger.warning(
                "slotmap runs its part %s on code that has changed: %s. Check it with %s=1.",
                *(name, _some(changes), VERIFY),
            )
        return tables

    def _examine(self, source: Source, name: str) -> tuple[list[str], list[str]]:
        """A part's targets that do not fit, and the definitions that have changed."""
        part = self.parts[name]
        return list(find_mismatches(source, part.targets)), list(self.digests.changes(source, part))

    def _refuse(self, plugin: Plugin, reasons: list[str]) -> RuntimeError:
        return RuntimeError(
            f"slotmap's plugin, tested with {self._tested}, cannot run in this {plugin.engine}. "
            f"{' '.join(reasons)} Unset {self.switch} to run without it."
        )


def read_flag(name: str) -> bool:
    setting = os.environ.get(name, "").strip()
    if setting not in ("", "0", "1"):
        raise ValueError(f"{name} must be 1, 0 or unset, got {setting!r}")
    return setting == "1"


def _some(names: Sequence[str]) -> str:
    rest = len(names) - _MOST_NAMES
    return "; ".join(names[:_MOST_NAMES]) + (f"; and {rest} more" if rest > 0 else "")
