"""Print the summary, and shorten pytest's own lists of failures where the summary stands for them."""

import copy
from collections.abc import Generator, Mapping

import pytest

from pytest_ckptguard.session.collector import ResultCollector
from pytest_ckptguard.session.records import ItemRecord
from pytest_ckptguard.support import pytest_internals
from pytest_ckptguard.support.markers import SOURCE_GUARD
from pytest_ckptguard.support.text import counted

_MAX_REASONS_SHOWN = 5
_MAX_FAILURES_LISTED = 30


class TerminalSummary:
    """The hooks around pytest's own summary, which has a section for each failure and then a line for each."""

    def __init__(self, collector: ResultCollector) -> None:
        self._collector = collector

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> Generator[None]:
        self._left_out = _failures_to_leave_out(self._collector.records)
        self._is_large = len(self._left_out) > _MAX_FAILURES_LISTED
        with (
            pytest_internals.listed_reports(terminalreporter, "failed") as self._listed,
            pytest_internals.listed_reports(terminalreporter, "warnings") as warnings,
        ):
            self._failed = list(self._listed)
            self._listed[:] = [report for report in self._failed if not self._is_summed_up(report)]
            if self._is_large:  # a loader warns of every other damaged checkpoint
                warnings[:] = [report for report in warnings if report.nodeid not in self._left_out]
            yield
        lines = self._collector.summary()
        if lines:
            terminalreporter.section("ckptguard")
            for line in lines:
                terminalreporter.line(line)

    @pytest.hookimpl(specname="pytest_terminal_summary")
    def pytest_terminal_summary_after_the_sections(self, terminalreporter: pytest.TerminalReporter) -> None:
        self._listed[:] = [
            _with_first_line(report) if self._is_summed_up(report) else report
            for report in self._failed
            if not (self._is_large and report.nodeid in self._left_out)
        ]
        if self._is_large:
            failed = counted(len(self._left_out), "failed checkpoint test")
            terminalreporter.line(f"ckptguard: {failed} are summed up below; -v shows each, with its warnings.")

    def _is_summed_up(self, report: pytest.TestReport) -> bool:
        return report.nodeid in self._left_out or (self._is_large and report.nodeid.endswith(f"::{SOURCE_GUARD}"))


def _with_first_line(report: pytest.TestReport) -> pytest.TestReport:
    """Cut a failure's message to its first line. Where the variable CI is set, pytest would list all of it."""
    brief = copy.copy(report)
    brief.longrepr = copy.deepcopy(report.longrepr)
    crash = getattr(brief.longrepr, "reprcrash", None)
    if crash:
        crash.message = crash.message.partition("\n")[0]
    else:
        brief.longrepr = report.longreprtext.partition("\n")[0]
    return brief


def _failures_to_leave_out(records: Mapping[str, ItemRecord]) -> set[str]:
    """Name the failed items that the summary stands for: those with gaps, and those that repeat a reason."""
    left_out: set[str] = set()
    reasons: set[str | None] = set()
    for nodeid, record in records.items():
        if record.result.outcome != "failed" or record.shows_detail:
            continue
        has_gaps = record.findings and any(case.gap and not case.known for case in record.findings.cases)
        if has_gaps or record.result.reason in reasons or len(reasons) == _MAX_REASONS_SHOWN:
            left_out.add(nodeid)
        else:
            reasons.add(record.result.reason)
    return left_out
