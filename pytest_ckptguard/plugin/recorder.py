"""Follow a run's reports, and close it: the last checks, the baseline, the report files and the summary."""

from collections.abc import Generator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from pytest_ckptguard.plugin.assignment import assignment_of
from pytest_ckptguard.plugin.checkpoint_calls import FINDINGS_ATTRIBUTE
from pytest_ckptguard.plugin.guard_item import GUARD_ATTRIBUTE
from pytest_ckptguard.plugin.item_reports import SCOPE_ATTRIBUTE
from pytest_ckptguard.plugin.state import State
from pytest_ckptguard.plugin.survey import Survey

if TYPE_CHECKING:
    from pytest_ckptguard.plugin.closing import Closing

_SURVEY = "ckptguard_survey"  # in xdist's workeroutput


class Recorder:
    def __init__(self, state: State) -> None:
        self._state = state
        self._survey = Survey()
        self._collected_in_part: set[Path] = set()
        self._checkpoint_tests: set[str] = set()
        self._closing: Closing | None = None

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        if not report.passed:
            self._collected_in_part.add(collector.path)
        return report

    @pytest.hookimpl(wrapper=True)
    def pytest_collection_modifyitems(self, config: pytest.Config, items: list[pytest.Item]) -> Generator[None]:
        self._survey = Survey.of(items, self._state, self._collected_in_part)
        if self._state.is_xdist_worker:
            vars(config)["workeroutput"][_SURVEY] = self._survey.to_text()
        if self._state.case_patterns:
            self._drop_other_groups(config, items)
        return (yield)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        if text := getattr(node, "workeroutput", {}).get(_SURVEY):
            self._survey = Survey.from_text(text)

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if hasattr(report, SCOPE_ATTRIBUTE):
            self._checkpoint_tests.add(report.nodeid)
        if self._state.is_xdist_worker:
            vars(report).pop(FINDINGS_ATTRIBUTE, None)  # the controller has them now, and the terminal keeps the report
        elif hasattr(report, SCOPE_ATTRIBUTE) or hasattr(report, GUARD_ATTRIBUTE):
            self._get_closing().ledger.add(report)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        state = self._state
        is_asked = state.report_files or state.updates_baseline or state.case_patterns or state.traces_checks
        has_baseline = state.settings.file and state.settings.baseline_path.exists()
        if (self._closing or is_asked or has_baseline) and not state.is_xdist_worker and not state.lists_only:
            self._get_closing().close(session, self._survey)

    # The outermost wrapper: after pytest's list of failures, which may run to thousands of lines.
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> Generator[None]:
        if self._checkpoint_tests and terminalreporter.config.getoption("durations", None) is None:
            self._forget_silent_phases(terminalreporter, self._checkpoint_tests)
        yield
        if self._closing:
            self._closing.print_summary(terminalreporter)

    @staticmethod
    def _forget_silent_phases(terminal: pytest.TerminalReporter, tests: set[str]) -> None:
        """pytest searches these once for every failure, which takes quadratic time with many families."""
        if phases := terminal.stats.get(""):
            phases[:] = [report for report in phases if report.nodeid not in tests or report.sections]

    def _get_closing(self) -> "Closing":
        from pytest_ckptguard.plugin.closing import Closing

        self._closing = self._closing or Closing(self._state)
        return self._closing

    def _drop_other_groups(self, config: pytest.Config, items: list[pytest.Item]) -> None:
        from pytest_ckptguard.patterns import may_match_in

        kept: list[pytest.Item] = []
        dropped: list[pytest.Item] = []
        for item in items:
            assignment = assignment_of(item)
            may_match = not assignment or any(
                may_match_in(each, assignment.group) for each in self._state.case_patterns
            )
            (kept if may_match else dropped).append(item)
        if dropped:
            config.hook.pytest_deselected(items=dropped)
            items[:] = kept
