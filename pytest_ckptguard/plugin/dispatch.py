"""Send twins and checkpoint items to their workers."""

import time
from collections.abc import Generator
from typing import TYPE_CHECKING

import pytest

from pytest_ckptguard import pytest_internals
from pytest_ckptguard.plugin.assignment import assignment_of
from pytest_ckptguard.plugin.state import State
from pytest_ckptguard.plugin.twins import can_run_optimized, is_twin
from pytest_ckptguard.results import NORMAL, OPTIMIZED

if TYPE_CHECKING:
    from pytest_ckptguard.plugin.crew import Crew


class Dispatch:
    def __init__(self, state: State) -> None:
        self._state = state
        self._crew: Crew | None = None
        self._started = time.monotonic()

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        will_abort = session.testsfailed and not session.config.option.continue_on_collection_errors
        if (will_abort and not self._state.is_xdist_worker) or self._state.lists_only:
            return
        if modes := {item: mode for item in session.items if (mode := self._worker_mode(item))}:
            from pytest_ckptguard.plugin.crew import Crew

            self._crew = Crew(self._state, modes, time.monotonic() - self._started)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtestloop(self) -> Generator[None, object, object]:
        """Innermost, so that the workers' coverage is in before pytest-cov reports."""
        try:
            return (yield)
        finally:
            if self._crew:
                self._crew.stop()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> bool | None:
        return True if self._crew and self._crew.run(item, nextitem) else None

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_teardown(self, item: pytest.Item, nextitem: pytest.Item | None) -> Generator[None]:
        try:
            return (yield)
        finally:
            # A fixture that holds a lock or a port would collide with its copy in the worker.
            if self._crew and self._crew.takes(nextitem):
                pytest_internals.tear_down_for(item.session, None)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if self._crew:
            self._crew.limits.note(report)

    @pytest.hookimpl(tryfirst=True, optionalhook=True)
    def pytest_timeout_set_timer(self, item: pytest.Item) -> bool | None:
        """The worker's own pytest-timeout times it. Here the timer would strike the plugin."""
        return True if self._crew and self._crew.takes(item) else None

    @pytest.hookimpl(trylast=True)
    def pytest_unconfigure(self) -> None:
        if self._crew:
            self._crew.close()

    def _worker_mode(self, item: pytest.Item) -> str | None:
        """None for an item that runs in this process."""
        assignment = assignment_of(item)
        if assignment and assignment.skip:
            return None
        if is_twin(item):
            return OPTIMIZED if can_run_optimized(item) else None
        debugs = item.config.getoption("usepdb", False) or item.config.getoption("trace", False)
        return NORMAL if assignment and (self._state.started_optimized or not debugs) else None
