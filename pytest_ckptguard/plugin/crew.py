"""The workers of one run, and which items each takes."""

from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import zip_longest

import pytest

from pytest_ckptguard.plugin.assignment import assignment_of
from pytest_ckptguard.plugin.progress import Progress
from pytest_ckptguard.plugin.state import State
from pytest_ckptguard.plugin.time_limits import TimeLimits
from pytest_ckptguard.plugin.twins import locate_twin
from pytest_ckptguard.verdicts.outcome import CONTROL, Outcome
from pytest_ckptguard.worker.addresses import Address
from pytest_ckptguard.worker.errand import Errand, log_bare_report, log_report
from pytest_ckptguard.worker.launcher import Launcher
from pytest_ckptguard.worker.messages import Task
from pytest_ckptguard.worker.own_checks import OwnChecks
from pytest_ckptguard.worker.post_mortem import Death
from pytest_ckptguard.worker.remote import Remote

_MAX_OUTPUT = 300


class Crew:
    def __init__(self, state: State, modes: Mapping[pytest.Item, str], collection_seconds: float) -> None:
        self.limits = TimeLimits(state.settings.timeout, collection_seconds)
        self._state = state
        self._modes = modes
        self._left = Counter(modes.values())
        self._may_run_ahead = not state.is_xdist_worker and not _needs_lockstep(state.config)
        self._last_items: dict[str, pytest.Item] = {}
        test_files = dict.fromkeys(item.path for item in modes)
        own_checks = OwnChecks(test_files, state.settings.root, state.boundary if state.settings.boundary else None)
        self._launcher = Launcher(state.config, own_checks, state.first_path)
        self._remotes = {}
        for mode in self._left:
            files = dict.fromkeys(str(item.path) for item in modes if modes[item] == mode)
            self._remotes[mode] = Remote(self._launcher, mode, list(files), self.limits.to_start)
            if not state.is_xdist_worker:  # which cannot know that it will be given any of these items
                self._remotes[mode].start()
        self._addresses = {item: Address.of(item) for item in modes}

    def takes(self, item: pytest.Item | None) -> bool:
        return item in self._modes

    def run(self, item: pytest.Item, nextitem: pytest.Item | None) -> bool:
        """False for an item that is to run in this process."""
        mode = self._modes.get(item)
        if mode is None:
            return False
        if nextitem and nextitem in self._modes:  # not sooner, while this process's fixtures may have patched something
            self._remotes[self._modes[nextitem]].start()
        remote, self._last_items[mode] = self._remotes[mode], item
        task, hooks = self._task(item, nextitem), item.ihook
        hooks.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        errand = Errand(item, remote, self.limits.for_each_phase(item), self._fatal_load, Progress(item.config).show)
        errand.run(task, lambda: self._tasks_after(item))
        if item.session.shouldfail or item.session.shouldstop:
            self._stop(mode)  # while an error in its fixtures can still be told as this item's
        hooks.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        self._left[mode] -= 1
        if not self._left[mode]:
            remote.dismiss()
        return True

    def stop(self) -> None:
        for mode in self._remotes:
            self._stop(mode)

    def close(self) -> None:
        try:
            for remote in self._remotes.values():
                remote.abandon()
        finally:
            self._launcher.close()

    def _task(self, item: pytest.Item, nextitem: pytest.Item | None) -> Task:
        locate_twin(item)
        if nextitem is None or self._modes.get(nextitem) != self._modes[item]:
            return Task(self._addresses[item], item.location, None)
        # A wide fixture built on the project's own `family` must not live on into a checkpoint item.
        shares_fixtures = bool(assignment_of(item)) == bool(assignment_of(nextitem))
        return Task(self._addresses[item], item.location, self._addresses[nextitem] if shares_fixtures else None)

    def _tasks_after(self, item: pytest.Item) -> Iterator[Task]:
        """What the worker may run ahead of the reporting, so that the two overlap."""
        if not self._may_run_ahead:
            return
        following = item.session.items[item.session.items.index(item) + 1 :]
        for later, nextitem in zip_longest(following, following[1:]):
            if self._modes.get(later) != self._modes[item]:
                return
            yield self._task(later, nextitem)

    def _stop(self, mode: str) -> None:
        remote, item = self._remotes[mode], self._last_items.get(mode)
        if item is None:
            remote.abandon()
            return
        for trouble in remote.stop(self.limits.to_start):
            if isinstance(trouble, Death):
                log_bare_report(item, "teardown", trouble.describe(remote.name, "as its session ended"))
            else:
                log_report(item, trouble)

    def _fatal_load(self, name: str, death: Death, hung: bool) -> Outcome | None:
        if name == CONTROL:
            return None
        last_line = death.output.rpartition("\n")[2][-_MAX_OUTPUT:]
        detail = f"the process {death.cause}" + (f"; its last output: {last_line}" if last_line else "")
        return Outcome("hung" if hung else "crashed", site=self._state.project.site(death.frames()), detail=detail)


def _needs_lockstep(config: pytest.Config) -> bool:
    """The run may stop at any failure, or shows each test's output as it comes."""
    flags = ("maxfail", "stepwise", "stepwise_skip", "stepwise_reset", "setupshow", "log_cli_level")
    has_live_logs = config.pluginmanager.has_plugin("logging-plugin") and config.getini("log_cli")
    is_captured = config.getoption("capture", "no") in ("fd", "sys")
    return any(config.getoption(flag, None) for flag in flags) or bool(has_live_logs) or not is_captured
