"""Start the plugin in pytest's own process: check the flags, say what is left untested, and register the hooks."""

from collections.abc import Sequence
from typing import Any

import pytest

from pytest_ckptguard import pytest_internals
from pytest_ckptguard.baseline import Baseline
from pytest_ckptguard.collection.run_config import HOW_STARTED, RunConfig
from pytest_ckptguard.errors import SettingsError
from pytest_ckptguard.files import display_path
from pytest_ckptguard.parent.collector import ResultCollector
from pytest_ckptguard.parent.conclusions import ItemConclusions
from pytest_ckptguard.parent.guard_item import GuardCollection
from pytest_ckptguard.parent.scheduler import Scheduler
from pytest_ckptguard.results import MODES, NORMAL


def start_parent(run: RunConfig, first_path: Sequence[str]) -> ItemConclusions:
    """Register the parent's hooks, and return the supervisor of checkpoint items."""
    _check_flags(run)
    baseline = Baseline.read(run.settings.baseline_path)
    conclusions = ItemConclusions(run, baseline)
    scheduler = Scheduler(run, first_path, conclusions)
    for plugin in (Header(run), scheduler, GuardCollection(run, baseline), ResultCollector(run, baseline)):
        run.config.pluginmanager.register(plugin, f"ckptguard-{type(plugin).__name__}")
    return conclusions


def _check_flags(run: RunConfig) -> None:
    """Raise now what would otherwise come to light only after the tests have run."""
    if run.started_optimized and run.chosen_mode == NORMAL:
        raise SettingsError("--ckptguard-mode=normal needs a Python started without -O or PYTHONOPTIMIZE")
    if run.traces_checks and NORMAL not in run.modes:
        raise SettingsError("--ckptguard-coverage needs the normal mode: under python -O no assert runs")
    if run.keep_folder and run.keep_folder.exists() and not run.keep_folder.is_dir():
        raise SettingsError(f"--ckptguard-keep: {run.keep_folder} is not a folder")
    for file in run.report_files:
        from pytest_ckptguard.reports.write import SUFFIXES

        if file.suffix.lower() not in SUFFIXES:
            raise SettingsError(f"--ckptguard-report: {file.name} must end in one of {', '.join(SUFFIXES)}")


class Header:
    """Says at the start of a run where its settings are, and which mode it leaves untested."""

    def __init__(self, run: RunConfig) -> None:
        self._run = run
        self._has_warned = False

    def pytest_report_header(self, config: pytest.Config) -> list[str]:
        file = self._run.settings.file
        lines = [f"ckptguard: settings in {display_path(file, config.rootpath)}"] if file else []
        return lines + self._warning()

    def pytest_report_collectionfinish(self) -> list[str]:
        """Warn in a quiet run, and in one where only collection showed that the plugin is used."""
        return self._warning()

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        pytest_internals.tell_xdist_node(
            node, {HOW_STARTED: (self._run.started_optimized, self._run.started_as_module)}
        )

    def _warning(self) -> list[str]:
        run = self._run
        if self._has_warned or run.modes == MODES:
            return []
        self._has_warned = True
        if run.started_optimized:
            return ["ckptguard: under python -O marked tests run once, as twins; the normal mode is untested"]
        return [f"ckptguard: the {'optimized' if run.modes == (NORMAL,) else 'normal'} mode is untested in this run"]
