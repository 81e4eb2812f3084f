"""Fail a twin in which a removed assert would have fired, unless the boundary says that it is code under test.

To see whether an assert would fire, its condition is evaluated. But ``python -O`` evaluates none, and a twin must show
what the loss of a side effect does. So a condition with a call is left out at first. A twin that has met one is run a
second time with those conditions, and of that run only the asserts that fire count. If that run does not reach one, as
behind a cache, nothing is known of it, and the twin is skipped.
"""

import os
import sys
from collections.abc import Generator, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import pytest

from pytest_ckptguard.checkpoints.items.item_spec import spec_of
from pytest_ckptguard.support import pytest_internals
from pytest_ckptguard.support.files import display_path

Place = tuple[str, int]


class AssertWatch:
    """Decides which asserts in doubt are evaluated, and notes those that fire. Each is compiled to::

    if WATCH.evaluates(may_have_effect, may_be_helper):
        with WATCH:
            if not condition:
                raise AssertionError(message)
    """

    def __init__(self) -> None:
        self.is_loading = False
        self.is_in_test = False  # the body of a twin that can be run a second time
        self.evaluates_all = False  # where no second run can help: in a child process, a wider fixture or a teardown
        self.is_second_run = False
        self.fired: list[Place] = []
        self.left_out: dict[Place, bool] = {}  # each with whether the second run has reached it
        self._pid = os.getpid()

    def evaluates(self, may_have_effect: bool, may_be_helper: bool) -> bool:
        if self.is_loading:
            return False
        if self.is_second_run:
            if (place := _callers_place()) in self.left_out:
                self.left_out[place] = True
            return may_have_effect  # the others have held, and may fire now only because of the first run
        is_fixtures_helper = may_be_helper and not self.is_in_test
        if not may_have_effect or is_fixtures_helper or self.evaluates_all or os.getpid() != self._pid:
            return True
        self.left_out[_callers_place()] = False
        return False

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind and issubclass(kind, Exception):  # also an error in the condition, which -O would never raise
            self.fired.append(_callers_place())


WATCH = AssertWatch()


@contextmanager
def no_doubt() -> Iterator[None]:
    """Remove the asserts in doubt for the time of a load: whatever a loader calls is code under test."""
    WATCH.is_loading = True
    try:
        yield
    finally:
        WATCH.is_loading = False


@contextmanager
def _evaluating_all() -> Iterator[None]:
    earlier, WATCH.evaluates_all = WATCH.evaluates_all, True
    try:
        yield
    finally:
        WATCH.evaluates_all = earlier


class DoubtfulAsserts:
    """The hooks that fail a twin in which an assert in doubt has fired, even if the test caught the error."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._held: list[pytest.TestReport] = []  # of the first run, from its call on
        self._can_repeat = False

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None]:
        self._can_repeat = not spec_of(item)
        if not WATCH.is_second_run:
            WATCH.left_out = {}
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self) -> Generator[None]:
        with _evaluating_all():
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: "pytest.FixtureDef[object]") -> Generator[None, object, object]:
        with _evaluating_all() if fixturedef.scope != "function" and self._can_repeat else nullcontext():
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Generator[None]:
        WATCH.is_in_test = self._can_repeat
        try:
            return (yield)
        finally:
            WATCH.is_in_test = False

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if not WATCH.is_second_run:
            if WATCH.fired and not report.skipped:
                self._fail(report, WATCH.fired[0], "this assert would fire, and python -O removes it")
            WATCH.fired.clear()
        return report

    def holds_back(self, report: pytest.TestReport) -> bool:
        """Tell whether a report must wait for a second run, or belongs to one."""
        if WATCH.is_second_run:
            return True
        is_call = report.when == "call" and not report.skipped and not pytest_internals.is_subtest(report)
        if self._held or (is_call and self._can_repeat and WATCH.left_out):
            self._held.append(report)
        return bool(self._held)

    def held_reports(self, item: pytest.Item, nextitem: pytest.Item | None) -> list[pytest.TestReport]:
        """Run the twin a second time if it needs that, and return the reports of the first that have waited."""
        reports, self._held, left_out = self._held, [], WATCH.left_out
        if not reports or not left_out:
            return reports
        WATCH.is_second_run = True
        try:
            item.config.hook.pytest_runtest_protocol(item=item, nextitem=nextitem)
        finally:
            WATCH.is_second_run = False
        fired = [place for place in WATCH.fired if place in left_out]
        unseen = [place for place, is_reached in left_out.items() if not is_reached]
        if fired:
            what = "this assert would fire, as a second run of the twin has shown, and python -O removes it"
            self._fail(reports[0], fired[0], what)
        elif reports[0].failed:
            self._fail(
                reports[0], next(iter(left_out)), "python -O removes this assert, and with it the call in its condition"
            )
        elif unseen:
            why = self._message(unseen[0], "this assert was not checked, as a second run of the twin did not reach it")
            reports[0].outcome, reports[0].longrepr = "skipped", (*unseen[0], why)
        WATCH.fired.clear()
        return reports

    def _message(self, place: Place, what: str) -> str:
        path = display_path(place[0], self._root)
        return (
            f"{path}:{place[1]}: {what}. If {path} is a helper of the tests, list it in the ckptguard setting "
            "`keep-asserts`. If it is code under test, put it in `boundary`."
        )

    def _fail(self, report: pytest.TestReport, place: Place, what: str) -> None:
        text = self._message(place, what)
        if report.failed and hasattr(report.longrepr, "addsection"):
            report.longrepr.addsection("ckptguard", text)  # type: ignore[union-attr]
        else:
            report.outcome, report.longrepr = "failed", "\n".join(filter(None, (report.longreprtext, text)))


def _callers_place() -> Place:
    frame = sys._getframe(2)
    return frame.f_code.co_filename, frame.f_lineno
