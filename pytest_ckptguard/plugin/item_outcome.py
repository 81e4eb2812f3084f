"""End a checkpoint item as its findings demand: passed, failed, skipped, or failed as expected."""

from typing import TYPE_CHECKING

import pytest

from pytest_ckptguard.plugin.state import State
from pytest_ckptguard.reports.text import counted, printable

if TYPE_CHECKING:
    from pytest_ckptguard.plugin.examiner import Examination

_MAX_LISTED = 10


def conclude(examination: "Examination", state: State) -> None:
    __tracebackhide__ = examination.error is not None
    findings = examination.findings
    problems = []
    if findings.added:
        problems.append(f"{len(findings.added)} of {counted(len(findings.cases), 'case')} failed: {findings.tally()}")
    if findings.fixed:
        listed = "".join(f"\n  {printable(case)}" for case in findings.fixed[:_MAX_LISTED])
        problems.append(
            f"the baseline lists {counted(len(findings.fixed), 'gap')} that this run found fixed or gone; "
            f"run with --ckptguard-update-baseline to take out:{listed}"
        )
    if problems and not state.updates_baseline:
        if examination.error:
            raise examination.error  # so that --pdb stops in the loader
        pytest.fail("\n".join(problems), pytrace=False)
    if gaps := sum(case.gap for case in findings.cases):
        raise pytest.xfail.Exception(f"{counted(gaps, 'known gap')} in {counted(len(findings.cases), 'case')}", False)
    if all(case.verdict == "skipped" for case in findings.cases):
        pytest.skip(examination.why_no_case or findings.cases[0].detail or "no case can be built here")
