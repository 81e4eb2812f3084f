"""Label the reports of checkpoint items, and add a failed subtest for each cause."""

import json
from collections.abc import Generator
from functools import cached_property

import pytest

from pytest_ckptguard import pytest_internals
from pytest_ckptguard.plugin.assignment import assignment_of, scope_of
from pytest_ckptguard.plugin.checkpoint_calls import FINDINGS_ATTRIBUTE
from pytest_ckptguard.plugin.state import State
from pytest_ckptguard.plugin.twins import mode_of
from pytest_ckptguard.results import Run

SCOPE_ATTRIBUTE = "ckptguard_scope"


class ItemReports:
    def __init__(self, state: State) -> None:
        self._state = state
        self._scope = ""

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        assignment = assignment_of(item)
        scope = assignment and scope_of(item, assignment, self._state.settings, mode_of(item))
        self._scope = json.dumps(scope) if scope else ""
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if self._scope and not pytest_internals.is_subtest(report):
            setattr(report, SCOPE_ATTRIBUTE, self._scope)
        # Under xdist in the controller, which spares thousands of subtests the journey.
        if report.failed and hasattr(report, FINDINGS_ATTRIBUTE) and not self._state.is_xdist_worker:
            self._log_causes(report)

    @cached_property
    def _run(self) -> Run:
        from pytest_ckptguard.plugin.rerun import run_for_commands

        return run_for_commands(self._state)

    def _log_causes(self, report: pytest.TestReport) -> None:
        from pytest_ckptguard.reports.causes import group_by_cause
        from pytest_ckptguard.reports.failures import describe_cause
        from pytest_ckptguard.reports.text import printable
        from pytest_ckptguard.verdicts.item_findings import ItemFindings

        cases = ItemFindings.from_text(getattr(report, FINDINGS_ATTRIBUTE), report.nodeid).cases
        for cause in group_by_cause(case for case in cases if case.gap and not case.known):
            title, text = printable(cause.title), describe_cause(cause, self._run)
            if subtest := pytest_internals.failed_subtest(report, title, text, self._state.config):
                self._state.config.hook.pytest_runtest_logreport(report=subtest)
            else:
                report.sections.append((title, text))
