"""The text of one failed subtest: the fault, what the loader did and where, and how to see it again."""

from pytest_ckptguard.reports.causes import MEANINGS, REMEDIES, Cause, rerun
from pytest_ckptguard.reports.text import MODE_NAMES, printable, what_the_loader_said
from pytest_ckptguard.results import Run

_MAX_SAID = 400


def describe_cause(cause: Cause, run: Run) -> str:
    case = cause.cases[0]
    rows = {
        "case": case.case + (f" (and {len(cause.cases) - 1} more with this cause)" if len(cause.cases) > 1 else ""),
        "loader": what_the_loader_said(case, _MAX_SAID),
        "at": case.site,
        "files": case.kept,
        "mend": REMEDIES.get(case.verdict),
        "rerun": rerun(case, run),
    }
    head = f"{case.description}. Under {MODE_NAMES[case.mode]}, {MEANINGS[case.verdict]}."
    lines = [head, *(f"  {label + ':':<8}{text}" for label, text in rows.items() if text)]
    return "\n".join(map(printable, lines))
