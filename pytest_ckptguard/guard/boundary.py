"""The boundary: which files, and which functions in them, read checkpoints."""

import os
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from pytest_ckptguard.guard.paths import SourcePath, find_sources
from pytest_ckptguard.settings.values import Settings

MODULE_LEVEL = "<module>"


class BoundaryEntry(NamedTuple):
    """One entry of the setting ``boundary`` or ``exclude``, with the files that it matches."""

    setting: str
    text: str
    selector: str | None
    matches: Sequence[SourcePath]

    @classmethod
    def resolve(cls, setting: str, text: str, root: Path) -> "BoundaryEntry":
        pattern, separator, selector = text.partition("::")
        # People also paste pytest's spelling of a method and Python's of a nested function.
        selector = selector.strip().replace("::", ".").replace("<locals>.", "")
        matches = find_sources(pattern.strip(), os.path.abspath(root)) if pattern.strip() else []
        return cls(setting, text, selector if separator else None, matches)


class Region(NamedTuple):
    """The part of one file that is in the boundary. A selector of None stands for the whole file."""

    path: str
    included: list[str | None]
    excluded: list[str | None]

    def covers(self, qualified_name: str | None) -> bool:
        return any(selects(selector, qualified_name) for selector in self.included) and not any(
            selects(selector, qualified_name) for selector in self.excluded
        )


class Boundary:
    """The code that the settings ``boundary`` and ``exclude`` select."""

    def __init__(self, root: Path, entries: Sequence[BoundaryEntry], regions: dict[str, Region]) -> None:
        self.root = root
        self.entries = entries
        self._regions = regions  # by real path

    @classmethod
    def resolve(cls, settings: Settings) -> "Boundary":
        included = [BoundaryEntry.resolve("boundary", text, settings.root) for text in settings.boundary]
        excluded = [BoundaryEntry.resolve("exclude", text, settings.root) for text in settings.exclude]
        regions: dict[str, Region] = {}
        for entry in included:
            for path, real in entry.matches:
                key = os.path.normcase(real)
                region = regions.setdefault(key, Region(path, [], []))
                region.included.append(entry.selector)
                if path != region.path and os.path.islink(region.path):
                    regions[key] = region._replace(path=path)
        for entry in excluded:
            for key in {os.path.normcase(match.real) for match in entry.matches} & regions.keys():
                if entry.selector is None:
                    del regions[key]
                else:
                    regions[key].excluded.append(entry.selector)
        return cls(settings.root, included + excluded, regions)

    @property
    def regions(self) -> list[Region]:
        return sorted(self._regions.values(), key=lambda region: region.path)

    @property
    def files(self) -> list[Path]:
        return [Path(region.path) for region in self.regions]

    def touches(self, path: Path | str) -> bool:
        """Whether some part of the file is in the boundary."""
        return self._region(path) is not None

    def covers(self, path: Path | str, qualified_name: str | None) -> bool:
        """Whether the code of this function or class is in the boundary; None is module-level code."""
        region = self._region(path)
        return region is not None and region.covers(qualified_name)

    def regions_in(self, paths: Iterable[Path]) -> list[Region]:
        """The regions that are one of ``paths`` or lie under one, by their own name or through links."""
        named = tuple(os.path.normcase(os.path.join(os.path.abspath(path), "")) for path in paths)
        real = tuple(os.path.normcase(os.path.join(os.path.realpath(path), "")) for path in named)
        return [
            region
            for key, region in sorted(self._regions.items(), key=lambda item: item[1].path)
            if (key + os.sep).startswith(real) or os.path.normcase(region.path + os.sep).startswith(named)
        ]

    def _region(self, path: Path | str) -> Region | None:
        if not self._regions:
            return None
        return self._regions.get(os.path.normcase(path)) or self._regions.get(os.path.normcase(os.path.realpath(path)))


def selects(selector: str | None, qualified_name: str | None) -> bool:
    """Whether the selector matches this function or class, or one in which it is nested."""
    if selector is None:
        return True
    if qualified_name is None:
        return selector == MODULE_LEVEL
    return fnmatchcase(qualified_name, selector) or fnmatchcase(qualified_name, selector + ".*")
