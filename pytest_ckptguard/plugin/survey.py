"""What was collected, before any selection. It tells a full run from a partial one."""

import json
import os
from collections.abc import Collection, Iterator, Sequence
from fnmatch import fnmatch
from pathlib import Path
from typing import NamedTuple

import pytest

from pytest_ckptguard.files import bytes_if_readable, display_path
from pytest_ckptguard.plugin import CHECKPOINT_MARKERS
from pytest_ckptguard.plugin.assignment import assignment_of, scope_of
from pytest_ckptguard.plugin.state import State
from pytest_ckptguard.results import MODES, NORMAL


class Survey(NamedTuple):
    files: Sequence[str] = ()  # the test files that were collected whole, relative to the settings
    scopes: Sequence[tuple[str, str, str, str]] = ()  # function, family, group and mode, whichever modes this run has

    @classmethod
    def of(cls, items: Sequence[pytest.Item], state: State, in_part: Collection[Path]) -> "Survey":
        paths = dict.fromkeys(item.path for item in items)
        files = [display_path(path, state.settings.root) for path in paths if path not in in_part]
        scopes = {
            scope_of(item, assignment, state.settings, mode): None
            for item in items
            if (assignment := assignment_of(item))
            for mode in (MODES if assignment.optimized else (NORMAL,))
        }
        return cls(files, list(scopes))

    def to_text(self) -> str:
        return json.dumps(self)

    @classmethod
    def from_text(cls, text: str) -> "Survey":
        files, scopes = json.loads(text)
        return cls(files, [tuple(scope) for scope in scopes])

    def misses_checkpoint_tests(self, state: State) -> bool:
        """Whether the project has a file of checkpoint tests that the run did not collect."""
        markers = [marker.encode() for marker in CHECKPOINT_MARKERS]
        collected = set(self.files)
        return any(
            display_path(file, state.settings.root) not in collected
            and any(map(bytes_if_readable(file).__contains__, markers))
            for file in _test_files(state)
        )


def _test_files(state: State) -> Iterator[Path]:
    config = state.config
    names, skipped = config.getini("python_files"), config.getini("norecursedirs")
    tops = [path for pattern in config.getini("testpaths") for path in config.rootpath.glob(pattern)]
    for top in tops or [state.settings.root]:
        for folder, inner, files in os.walk(top):
            inner[:] = [
                name
                for name in inner
                if not any(fnmatch(name, pattern) for pattern in skipped)
                and not os.path.exists(os.path.join(folder, name, "pyvenv.cfg"))
            ]
            yield from (Path(folder, file) for file in files if any(fnmatch(file, pattern) for pattern in names))
