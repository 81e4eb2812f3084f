"""Send twins and checkpoint items to the worker of their mode."""

import time
from collections import Counter
from collections.abc import Generator, Iterator, Mapping, Sequence
from itertools import zip_longest
from typing import TYPE_CHECKING

import pytest

from pytest_ckptguard.checkpoints.engine.outcome import CONTROL
from pytest_ckptguard.checkpoints.items.item_spec import is_twin, spec_of
from pytest_ckptguard.optimized.twins import can_run_optimized, locate_twin
from pytest_ckptguard.session.conclusions import ItemConclusions
from pytest_ckptguard.session.item_run import RemoteItemRun, log_bare_report
from pytest_ckptguard.session.progress import Progress
from pytest_ckptguard.settings.run_config import RunConfig
from pytest_ckptguard.support import pytest_internals
from pytest_ckptguard.support.results import NORMAL, OPTIMIZED, TWIN_SUFFIX
from pytest_ckptguard.workers.parent.controller import WorkerController
from pytest_ckptguard.workers.parent.launcher import Launcher
from pytest_ckptguard.workers.parent.process import CrashReport
from pytest_ckptguard.workers.protocol.addresses import Address
from pytest_ckptguard.workers.protocol.messages import Task
from pytest_ckptguard.workers.protocol.reports import as_report

if TYPE_CHECKING:
    from pytest_ckptguard.session.side_by_side import SideBySide

# A test that is known to be slow is not called hung, even on a machine that has become much busier.
_SLOWDOWN = 10
# The first -O import of a large library compiles it again, and a fixture may build a checkpoint.
_SECONDS_TO_PREPARE = 30


class Scheduler:
    """The hooks that run items in workers, one worker for each mode.

    The workers start when collection ends. Each item is then sent to its worker, which may run ahead to the following
    ones. A worker is dismissed after its last item, and all are stopped before pytest-cov reports.
    """

    def __init__(self, run: RunConfig, first_path: Sequence[str], conclusions: ItemConclusions) -> None:
        self._run = run
        self._first_path = first_path
        self._conclusions = conclusions
        self._started = time.monotonic()
        self._modes: Mapping[pytest.Item, str] = {}  # of the items that run in a worker
        self._workers: dict[str, WorkerController] = {}
        self._last_items: dict[str, pytest.Item] = {}
        self._durations: dict[str, float] = {}  # of the originals' calls
        self._longest_fixture = 0.0
        self._side_by_side: SideBySide | None = None  # under `ckptguard run`
        self._has_cases = False  # that have been judged under that command
        self._is_misused = False  # that command, by a loader that returns the wrong thing

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        run = self._run
        will_abort = session.testsfailed and not session.config.option.continue_on_collection_errors
        if (will_abort and not run.is_xdist_worker) or run.lists_only:
            return
        self._modes = {item: mode for item in session.items if (mode := self._worker_mode(item))}
        if not self._modes:
            return
        self._left = Counter(self._modes.values())
        collection_seconds = time.monotonic() - self._started
        self._seconds_to_start = run.settings.timeout + _SECONDS_TO_PREPARE + _SLOWDOWN * collection_seconds
        self._launcher = Launcher(run, list(dict.fromkeys(item.path for item in session.items)), self._first_path)
        for mode in self._left:
            self._workers[mode] = self._new_worker(mode)
            if not run.is_xdist_worker:  # which cannot know that it will be given any of these items
                self._workers[mode].start()
        self._addresses = {item: Address.of(item) for item in self._modes}
        if run.jobs:
            from pytest_ckptguard.session.side_by_side import SideBySide

            scratch, seconds = self._launcher.scratch, self._seconds_to_start
            self._side_by_side = SideBySide(run, list(self._modes), self._workers, self._new_worker, scratch, seconds)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> bool | None:
        """Run the item in a worker. Return None if it must run in this process."""
        mode = self._modes.get(item)
        if mode is None:
            return None
        if nextitem and nextitem in self._modes:  # not sooner, while this process's fixtures may have patched something
            self._workers[self._modes[nextitem]].start()
        worker, self._last_items[mode] = self._workers[mode], item
        task, hooks = self._task(item, nextitem), item.ihook
        hooks.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        team = self._side_by_side
        progress, seconds = team.progress if team else Progress(item.config), self._seconds_for_each_phase(item)
        item_run = RemoteItemRun(item, worker, seconds, self._run, progress, self._conclusions)
        item_run.run(task, team.loads_for(item) if team else {}, lambda: self._tasks_after(item))
        progress.finish(item)
        if team:
            self._stop_if_futile(item_run)
        if item.session.shouldfail or item.session.shouldstop:
            self._stop(mode)  # while an error in its fixtures can still be told as this item's
        hooks.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        self._left[mode] -= 1
        if not self._left[mode]:
            if team and not team.is_on and self._left.total():
                worker.replace()  # which waits, as the next mode's worker may need its port or device
            worker.dismiss()
        return True

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        try:
            return (yield)
        except KeyboardInterrupt:
            # pytest notes this only after some work, and a second signal during that would leave the run "complete".
            session.exitstatus = pytest.ExitCode.INTERRUPTED
            raise
        finally:
            if self._side_by_side:
                self._side_by_side.abandon()
            for mode in self._workers:
                self._stop(mode)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_teardown(self, item: pytest.Item, nextitem: pytest.Item | None) -> Generator[None]:
        try:
            return (yield)
        finally:
            # A fixture that holds a lock or a port would collide with its copy in the worker.
            if nextitem in self._modes:
                pytest_internals.tear_down_for(item.session, None)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.nodeid.endswith(TWIN_SUFFIX):
            return
        if report.when == "call":
            self._durations[report.nodeid] = report.duration
        else:  # a twin may be the one that sets up what its original found ready
            self._longest_fixture = max(self._longest_fixture, report.duration)

    @pytest.hookimpl(tryfirst=True, optionalhook=True)
    def pytest_timeout_set_timer(self, item: pytest.Item) -> bool | None:
        """Leave the timing to the worker's own pytest-timeout. Here the timer would strike the plugin."""
        return True if item in self._modes else None

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._is_misused:
            session.exitstatus = pytest.ExitCode.USAGE_ERROR

    @pytest.hookimpl(trylast=True)
    def pytest_unconfigure(self) -> None:
        if self._workers:
            try:
                for worker in self._workers.values():
                    worker.abandon()
            finally:
                self._launcher.close()

    def _stop_if_futile(self, item_run: RemoteItemRun) -> None:
        """Stop ``ckptguard run``, whose items all have one loader, where that must be mended first."""
        session, findings = item_run.item.session, item_run.findings
        if findings and findings.usage_error:
            session.shouldstop, self._is_misused = findings.usage_error, True
        elif findings and findings.cases:
            self._has_cases = True
        elif item_run.is_stopped_by_control and not self._has_cases:
            session.shouldstop = f"{CONTROL} does not load"

    def _new_worker(self, mode: str) -> WorkerController:
        files = dict.fromkeys(str(item.path) for item in self._modes if self._modes[item] == mode)
        return WorkerController(self._launcher, mode, list(files), self._seconds_to_start)

    def _worker_mode(self, item: pytest.Item) -> str | None:
        spec = spec_of(item)
        if spec and spec.skip:
            return None
        if is_twin(item):
            return OPTIMIZED if can_run_optimized(item) else None
        return NORMAL if spec and (self._run.started_optimized or not self._run.has_debugger) else None

    def _seconds_for_each_phase(self, item: pytest.Item) -> float | None:
        if spec_of(item):
            return self._seconds_to_start + _SLOWDOWN * self._longest_fixture
        mark = item.get_closest_marker("timeout")
        if mark and (mark.args[:1] or (mark.kwargs.get("timeout"),)) == (0,):
            return None
        original = self._durations.get(item.nodeid.removesuffix(TWIN_SUFFIX), 0)
        return self._run.settings.timeout + _SLOWDOWN * (original + self._longest_fixture)

    def _task(self, item: pytest.Item, nextitem: pytest.Item | None) -> Task:
        locate_twin(item)
        following = None
        # A wide fixture built on the project's own `family` must not live on into a checkpoint item.
        if (
            nextitem
            and self._modes.get(nextitem) == self._modes[item]
            and bool(spec_of(item)) == bool(spec_of(nextitem))
        ):
            following = self._addresses[nextitem]
        return Task(self._addresses[item], item.location, following, self._conclusions.request_for(item))

    def _tasks_after(self, item: pytest.Item) -> Iterator[Task]:
        """Give the tasks that the worker may run ahead of the reporting, so that the two overlap."""
        if self._side_by_side or self._run.is_xdist_worker or _needs_lockstep(item.config):
            return
        following = item.session.items[item.session.items.index(item) + 1 :]
        for later, nextitem in zip_longest(following, following[1:]):
            if self._modes.get(later) != self._modes[item]:
                return
            yield self._task(later, nextitem)

    def _stop(self, mode: str) -> None:
        worker, item = self._workers[mode], self._last_items.get(mode)
        if item is None:
            worker.abandon()
            return
        for trouble in worker.stop(self._seconds_to_start):
            if isinstance(trouble, CrashReport):
                log_bare_report(item, "teardown", trouble.describe(worker.name, "as its session ended"))
            else:
                item.ihook.pytest_runtest_logreport(report=as_report(trouble, item))


def _needs_lockstep(config: pytest.Config) -> bool:
    """Tell whether the run may stop at any failure, or shows each test's output as it comes."""
    flags = ("maxfail", "stepwise", "stepwise_skip", "stepwise_reset", "setupshow", "log_cli_level")
    has_live_logs = config.pluginmanager.has_plugin("logging-plugin") and config.getini("log_cli")
    is_captured = config.getoption("capture", "no") in ("fd", "sys")
    return any(config.getoption(flag, None) for flag in flags) or bool(has_live_logs) or not is_captured
