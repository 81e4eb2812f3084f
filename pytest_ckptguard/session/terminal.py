"""Print the summary, and shorten pytest's own lists of failures where the summary stands for them."""

from collections.abc import Generator, Mapping
from contextlib import ExitStack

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
        self._show_again = pytest_internals.hide_failures(terminalreporter, self._left_out)
        with ExitStack() as stack:
            stack.callback(self._show_again)  # for the count in the last line
            if self._is_large:
                # The summary has the guard's findings too, and a loader warns of every other damaged checkpoint.
                failed = terminalreporter.getreports("failed")
                guards = {report.nodeid for report in failed if report.nodeid.endswith(f"::{SOURCE_GUARD}")}
                self._show_guard = pytest_internals.hide_failures(terminalreporter, guards)
                stack.callback(pytest_internals.hide_failures(terminalreporter, self._left_out, "warnings"))
            yield
        lines = self._collector.summary()
        if lines:
            terminalreporter.section("ckptguard")
            for line in lines:
                terminalreporter.line(line)

    @pytest.hookimpl(specname="pytest_terminal_summary")
    def pytest_terminal_summary_after_the_sections(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self._is_large:
            self._show_guard()
            failed = counted(len(self._left_out), "failed checkpoint test")
            terminalreporter.line(f"ckptguard: {failed} are summed up below; -v shows each, with its warnings.")
        else:
            self._show_again()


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
