"""Put findings into words: the place, the problem, the consequence and the next step."""

from collections.abc import Sequence

from pytest_ckptguard.guard.rules import ASSERT, DEBUG_ONLY, STALE_WAIVER, UNREADABLE
from pytest_ckptguard.guard.waivers import SPELLING
from pytest_ckptguard.support.files import installed_module
from pytest_ckptguard.support.results import Finding
from pytest_ckptguard.support.text import printable

_PROBLEMS = {
    ASSERT: "python -O removes this assert, so its check does not run there",
    DEBUG_ONLY: "this depends on whether Python runs with -O, so the two modes may not check the same things",
    STALE_WAIVER: "this waiver {detail}, so it has no effect",
    UNREADABLE: "this file was not checked, because {detail}",
}
_NEXT_STEPS = {
    ASSERT: f"Run `ckptguard fix`, or waive an assert with: {SPELLING}",
    DEBUG_ONLY: f"Make code that depends on -O run in both modes, or waive it with: {SPELLING}",
    STALE_WAIVER: f"Delete a stale waiver, or put it on or just above its statement, as: {SPELLING}",
    UNREADABLE: "Mend a file that was not checked, or add it to `exclude`.",
}
_FOR_INSTALLED_CODE = (
    "Report the findings in an installed package to its authors. Until they are fixed, check the checkpoint before "
    "you pass it on, and record them with `pytest --ckptguard-update-baseline`."
)


def describe_findings(findings: Sequence[Finding]) -> str:
    """List each finding with its source line, then the next step for each rule, once."""
    lines = []
    for finding in findings:
        lines.append(f"{finding.path}:{finding.line}:{finding.column}: {describe_problem(finding)} [{finding.rule}]")
        if finding.source:
            lines.append(f"    {finding.source.expandtabs()}")
    steps = dict.fromkeys(next_step(finding) for finding in sorted(findings, key=lambda finding: finding.rule))
    return "\n".join([*map(printable, lines), *steps])


def next_step(finding: Finding) -> str:
    if finding.rule != UNREADABLE and installed_module(finding.path):
        return _FOR_INSTALLED_CODE
    return _NEXT_STEPS[finding.rule]


def describe_problem(finding: Finding) -> str:
    return _PROBLEMS[finding.rule].format(detail=finding.detail)
