"""The detail of one cause in one test item: the fault, what the loader did and where, and how to see it again."""

from pytest_ckptguard.reports.advice import Adviser
from pytest_ckptguard.reports.cases import grouped
from pytest_ckptguard.reports.causes import Cause
from pytest_ckptguard.reports.commands import rerun
from pytest_ckptguard.reports.words import MODE_NAMES, what_it_is, what_the_loader_said
from pytest_ckptguard.support.results import Run
from pytest_ckptguard.support.text import counted, printable

MAX_SAID = 400
MAX_SUBJECTS = 100


def describe_cause(cause: Cause, run: Run) -> str:
    """Describe one example in full, and then list every tensor, field or fault that has this cause."""
    case = cause.example()
    rows = {
        "case": case.case + (f" (and {cause.size - 1} more with this cause)" if cause.size > 1 else ""),
        "loader": what_the_loader_said(case, MAX_SAID),
        "diff": case.difference,
        "at": case.where or case.site,
        "files": case.kept,
        "fix": Adviser(run).fix(cause),
        "rerun": rerun(case, run),
    }
    head = f"{what_it_is(case)}. Under {MODE_NAMES[case.mode]}, {case.verdict.meaning}."
    lines = [head, *(f"  {label + ':':<8}{text}" for label, text in rows.items() if text)]
    if cause.size > 1:
        lines += ["  all cases:", *_subjects(cause)]
    return "\n".join(map(printable, lines))


def _subjects(cause: Cause) -> list[str]:
    alike = grouped(cause.telling_cases, lambda case: (case.subject, case.verdict, case.error, case.where or case.site))
    lines = []
    for (subject, verdict, error, where), cases in list(alike.items())[:MAX_SUBJECTS]:
        outcome = verdict + (f" ({error})" if error else "") + (f" at {where}" if where else "")
        lines.append(f"    {subject}: {len(cases):,} {outcome}")
    if len(alike) > MAX_SUBJECTS:
        lines.append(f"    and {counted(len(alike) - MAX_SUBJECTS, 'more line')}; the HTML and JSON reports have all")
    return lines
