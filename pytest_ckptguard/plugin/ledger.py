"""All that the reports of a run have said. It is filled the same way with and without xdist."""

import json
from typing import NamedTuple

import pytest

from pytest_ckptguard.baseline import BaselineKey
from pytest_ckptguard.plugin.checkpoint_calls import FINDINGS_ATTRIBUTE
from pytest_ckptguard.plugin.guard_item import GUARD_ATTRIBUTE
from pytest_ckptguard.plugin.item_reports import SCOPE_ATTRIBUTE
from pytest_ckptguard.results import Finding, ItemResult
from pytest_ckptguard.verdicts.item_findings import ItemFindings


class Entry(NamedTuple):
    scope: BaselineKey
    result: ItemResult
    findings: ItemFindings | None  # None where the cases were not judged


class GuardResult(NamedTuple):
    findings: list[Finding]
    problems: list[str]
    is_whole: bool  # every entry of the boundary matched


class Ledger:
    def __init__(self) -> None:
        self.guard: GuardResult | None = None
        self._entries: dict[str, Entry] = {}

    @property
    def entries(self) -> list[Entry]:
        return sorted(self._entries.values(), key=lambda entry: (entry.scope, entry.result.test))

    def add(self, report: pytest.TestReport) -> None:
        # Taken off, as the terminal keeps every report to the end.
        attributes = vars(report)
        if guard := attributes.pop(GUARD_ATTRIBUTE, None):
            findings, problems, is_whole = json.loads(guard)
            self.guard = GuardResult([Finding(*finding) for finding in findings], problems, is_whole)
        if scope := attributes.pop(SCOPE_ATTRIBUTE, None):
            self._add_phase(report, BaselineKey(*json.loads(scope)), attributes.pop(FINDINGS_ATTRIBUTE, None))

    def _add_phase(self, report: pytest.TestReport, scope: BaselineKey, text: str | None) -> None:
        earlier = self._entries.get(report.nodeid) if report.when == "teardown" else None
        if (report.passed and report.when != "call") or (earlier and earlier.result.outcome == "failed"):
            return
        findings = ItemFindings.from_text(text, report.nodeid) if text else earlier.findings if earlier else None
        outcome = "xfailed" if report.skipped and hasattr(report, "wasxfail") else report.outcome
        result = ItemResult(
            report.nodeid, *scope[1:], outcome, _reason(report, findings is not None), checked=findings is not None
        )
        self._entries[report.nodeid] = Entry(scope, result, findings)


def _reason(report: pytest.TestReport, is_judged: bool) -> str | None:
    if report.passed:
        return None
    if hasattr(report, "wasxfail") and is_judged:
        return report.wasxfail.removeprefix("reason: ") or None
    if isinstance(report.longrepr, tuple):
        return report.longrepr[2].removeprefix("Skipped: ")
    crash = getattr(report.longrepr, "reprcrash", None)
    return crash.message.removeprefix("Failed: ") if crash else report.longreprtext
