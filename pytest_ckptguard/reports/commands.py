"""The commands that a report offers. Each can be pasted into the shell where pytest was started."""

import posixpath
from typing import NamedTuple

from pytest_ckptguard.reports.causes import new_gaps, quote, rerun
from pytest_ckptguard.reports.sections import top_causes
from pytest_ckptguard.results import Run


class Step(NamedTuple):
    """A command, and what it is for."""

    purpose: str
    command: str


def next_steps(run: Run) -> list[Step]:
    """What to run next, the most useful first; nothing where there is nothing new to mend."""
    steps = []
    findings = [finding for finding in run.guard if not finding.known]
    gaps = new_gaps(run.cases)
    if any(finding.rule == "assert" for finding in findings):
        steps.append(Step("Turn the boundary's asserts into raises", _on_folder("ckptguard fix", run.settings_folder)))
    elif run.guard_ran and not (run.guard or run.coverage_ran) and any(case.verdict == "assert" for case in gaps):
        steps.append(Step("Find the asserts that lie outside the boundary", again(run, "--ckptguard-coverage")))
    if gaps and (example := top_causes(gaps)[0].rows[0].example):
        steps.append(Step("Rerun one case of the largest cause", rerun(example, run)))
    # No baseline makes a run green whose controls do not load.
    is_stuck = not run.cases and any(item.outcome == "failed" and not item.checked for item in run.items)
    if (gaps or findings) and not is_stuck:
        steps.append(Step("Record today's gaps, so that only new ones fail", again(run, "--ckptguard-update-baseline")))
    return steps


def again(run: Run, flag: str) -> str:
    """The checkpoint tests once more, named by folder since the guard stays out of a run of one file."""
    folders = {posixpath.dirname(item.test.partition("::")[0]) for item in run.items}
    common = posixpath.commonpath(list(folders)) if folders else ""
    return f"{_on_folder(run.command, run.test_prefix + common)} {flag}"


def _on_folder(command: str, folder: str) -> str:
    folder = posixpath.normpath(folder)
    return command if folder == "." else f"{command} {quote(folder)}"
