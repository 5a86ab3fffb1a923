"""Judges an engine by its code: what a part depends on, and whether a tested release had the same.

An engine's `digests.ini` has a section for each tested release, with a row for each definition
that no earlier one had in that form.
"""

import configparser
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path

from packaging.version import InvalidVersion, Version

from slotmap.integrations._patching import Around, Class, Targets, Used, do_nothing
from slotmap.integrations._source import Source

_KEYWORD = "hc"  # every file that calls an mHC function holds it, so that few need parsing


@dataclass(frozen=True)
class Part:
    """What one value of an engine's switch turns on."""

    targets: Targets
    layers: tuple[str, ...] = ()  # those that call a replaced method, which no import shows


@dataclass(frozen=True)
class Digests:
    file: Path
    general: tuple[str, ...]  # patterns of names that say nothing of a part's results

    @cached_property
    def _sections(self) -> dict[str, dict[str, str]]:
        parser = configparser.ConfigParser()
        parser.optionxform = str  # type: ignore[assignment, method-assign]
        parser.read_string(self.file.read_text())
        return {release: dict(parser[release]) for release in parser.sections()}

    @property
    def releases(self) -> list[str]:
        return sorted(self._sections, key=Version)

    def is_release(self, version: str) -> bool:
        """A local build of a tested release counts. A nightly or a candidate does not."""
        try:
            return Version(Version(version).public) in map(Version, self._sections)
        except InvalidVersion:
            return False

    def changes(self, source: Source, part: Part, *, in_full: bool = False) -> dict[str, str]:
        """The rows of `part` that no tested release has.

        A new definition may lead to any amount of the engine, so it is followed only `in_full`.
        """
        rows = {row for section in self._sections.values() for row in section.items()}
        known = {name for name, _ in rows}

        def reaches(user: str, used: str) -> bool:
            return (in_full or user in known) and not self._is_general(used)

        found: dict[str, str] = {}
        replaced, functions, alone = [], set(), list(part.layers)
        for module, targets in part.targets.items():
            for name, row in targets.items():
                path = f"{module}.{name}"
                if isinstance(row, Used) or row is do_nothing:
                    alone.append(path)
                    continue
                if "." not in name and not isinstance(row, Class):
                    functions.add(path)
                if not isinstance(row, Around):
                    replaced.append(path)
                    continue

                # What a wrapped function calls elsewhere stays the engine's: its attention, say.
                def is_helper(user: str, used: str, module: str = module) -> bool:
                    return used.startswith(f"{module}.") and reaches(user, used)

                found |= source.digests([path], is_helper)
        alone += (c for c in source.callers(functions, _KEYWORD) if not self._is_general(c))
        found |= source.digests(replaced, reaches) | source.digests(alone, lambda *step: False)
        return dict(sorted(found.items() - rows))

    def _is_general(self, name: str) -> bool:
        return any(fnmatchcase(f"{name}.", f"{pattern}.*") for pattern in self.general)
