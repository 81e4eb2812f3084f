"""Start the plugin in pytest's own process: check the flags, say what is left untested, and register the hooks."""

import os
import signal
import threading
from collections.abc import Sequence
from typing import Any

import pytest

from pytest_ckptguard.errors import SettingsError
from pytest_ckptguard.session.collected import CollectionLog
from pytest_ckptguard.session.collector import LATE_FAILURES, ResultCollector
from pytest_ckptguard.session.conclusions import ItemConclusions
from pytest_ckptguard.session.guard_item import GuardCollection
from pytest_ckptguard.session.modes import ModeComparison
from pytest_ckptguard.session.outputs import check_outputs
from pytest_ckptguard.session.scheduler import Scheduler
from pytest_ckptguard.session.terminal import TerminalSummary
from pytest_ckptguard.settings.baseline import Baseline
from pytest_ckptguard.settings.run_config import HOW_STARTED, RunConfig
from pytest_ckptguard.support import pytest_internals
from pytest_ckptguard.support.files import display_path
from pytest_ckptguard.support.results import MODES, NORMAL


def start_parent(run: RunConfig, first_path: Sequence[str]) -> ItemConclusions:
    """Register the parent's hooks, and return the supervisor of checkpoint items."""
    if run.started_optimized and run.chosen_mode == NORMAL:
        raise SettingsError("--ckptguard-mode=normal needs a Python started without -O or PYTHONOPTIMIZE")
    if run.traces_checks and NORMAL not in run.modes:
        raise SettingsError("--ckptguard-coverage needs the normal mode: under python -O no assert runs")
    check_outputs(run)
    # What failed at the end of the last run can only be checked again by a whole one.
    pytest_internals.run_all_after(run.config, LATE_FAILURES)

    baseline = Baseline.read(run.settings.baseline_path, allow_conflicts=run.updates_baseline)
    conclusions, log = ItemConclusions(run, baseline), CollectionLog(run)
    collector = ResultCollector(run, baseline, log, ModeComparison(run, baseline, first_path))
    scheduler, guard = Scheduler(run, first_path, conclusions), GuardCollection(run, baseline)
    for plugin in (Header(run), scheduler, guard, log, collector, TerminalSummary(collector)):
        run.config.pluginmanager.register(plugin, f"ckptguard-{type(plugin).__name__}")
    _interrupt_on_sigterm(run.config)
    return conclusions


def _interrupt_on_sigterm(config: pytest.Config) -> None:
    """End the run as Ctrl-C does when CI's time limit strikes, so that the summary and the reports are written."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        return
    pid = os.getpid()

    def interrupt(number: int, frame: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if os.getpid() != pid:  # a test's forked child, which is to die as usual
            signal.raise_signal(signal.SIGTERM)
        raise KeyboardInterrupt("terminated by SIGTERM")

    signal.signal(signal.SIGTERM, interrupt)
    config.add_cleanup(lambda: _restore_sigterm(interrupt))


def _restore_sigterm(ours: object) -> None:
    if signal.getsignal(signal.SIGTERM) is ours:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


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
            node, {HOW_STARTED: (self._run.started_optimized, self._run.started_as_module, self._run.hash_seed)}
        )

    def _warning(self) -> list[str]:
        run = self._run
        if self._has_warned or run.modes == MODES:
            return []
        self._has_warned = True
        if run.started_optimized:
            return ["ckptguard: under python -O marked tests run once, as twins; the normal mode is untested"]
        return [f"ckptguard: the {'optimized' if run.modes == (NORMAL,) else 'normal'} mode is untested in this run"]
