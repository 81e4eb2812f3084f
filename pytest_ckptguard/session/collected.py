"""Note what a run has collected before any selection, which tells a whole run from a partial one."""

import os
from collections.abc import Generator, Iterator, Sequence
from fnmatch import fnmatch
from pathlib import Path
from typing import NamedTuple

import pytest

from pytest_ckptguard.checkpoints.items.item_spec import spec_of
from pytest_ckptguard.optimized.safeguards import SkippedCheckpointTests
from pytest_ckptguard.session.conclusions import baseline_key
from pytest_ckptguard.settings.baseline import BaselineKey
from pytest_ckptguard.settings.run_config import RunConfig
from pytest_ckptguard.support.files import bytes_if_readable, display_path
from pytest_ckptguard.support.markers import CHECKPOINT_MARKERS
from pytest_ckptguard.support.results import MODES, NORMAL


class CollectedItems(NamedTuple):
    """The test files and checkpoint items that were collected."""

    files: Sequence[str] = ()  # the test files that were collected whole, relative to the settings
    keys: Sequence[BaselineKey] = ()  # of the checkpoint items, in every mode that they have
    other_settings: Sequence[tuple[str, bool]] = ()  # files that this run does not use, and whether each has tests

    def misses_checkpoint_tests(self, run: RunConfig) -> bool:
        """Tell whether the project has a file of checkpoint tests that the run did not collect."""
        markers = [marker.encode() for marker in CHECKPOINT_MARKERS]
        collected = set(self.files)
        return any(
            display_path(file, run.settings.root) not in collected
            and any(map(bytes_if_readable(file).__contains__, markers))
            for file in _test_files(run)
        )


class CollectionLog:
    """The hooks that note which test files were collected whole, and which other settings files lie among them."""

    def __init__(self, run: RunConfig) -> None:
        self._run = run
        self._modules: set[Path] = set()
        self._in_part: set[Path] = set()

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        if isinstance(collector, pytest.Module):
            self._modules.add(collector.path)
        if not report.passed or any(isinstance(node, SkippedCheckpointTests) for node in report.result):
            self._in_part.add(collector.path)
        return report

    def collected(self, items: Sequence[pytest.Item]) -> CollectedItems:
        run, root = self._run, self._run.settings.root
        paths = {item.path for item in items}
        keys: set[BaselineKey | None] = set()
        for item in items:
            spec = spec_of(item)
            if spec:
                keys.update(baseline_key(item, run, mode) for mode in (MODES if spec.optimized else (NORMAL,)))
        others = [
            (display_path(file, run.config.invocation_params.dir), any(file.parent in path.parents for path in paths))
            for file in run.other_settings_files
        ]
        files = [display_path(path, root) for path in (paths | self._modules) - self._in_part]
        return CollectedItems(files, list(filter(None, keys)), sorted(others))


def _test_files(run: RunConfig) -> Iterator[Path]:
    config = run.config
    names, skipped = config.getini("python_files"), config.getini("norecursedirs")
    tops = [path for pattern in config.getini("testpaths") for path in config.rootpath.glob(pattern)]
    for top in tops or [run.settings.root]:
        for folder, inner, files in os.walk(top):
            inner[:] = [
                name
                for name in inner
                if not any(fnmatch(name, pattern) for pattern in skipped)
                and not os.path.exists(os.path.join(folder, name, "pyvenv.cfg"))
            ]
            yield from (Path(folder, file) for file in files if any(fnmatch(file, pattern) for pattern in names))
