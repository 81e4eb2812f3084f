"""The size of a run, and its count of each verdict in each mode."""

from collections import Counter
from typing import NamedTuple

from pytest_ckptguard.reports.cases import distinct
from pytest_ckptguard.reports.text import counted
from pytest_ckptguard.results import BAD_VERDICTS, GOOD_VERDICTS, MODES, OPTIONAL_VERDICTS, Run

VERDICTS = (*GOOD_VERDICTS, *BAD_VERDICTS, *OPTIONAL_VERDICTS)


class Total(NamedTuple):
    verdict: str
    counts: tuple[str, ...]  # one for each of MODES; a dash for a mode that judged no case
    gap: bool


def headline(run: Run) -> str:
    if not run.cases:
        return "No checkpoint case was judged" if run.items else "No checkpoint test ran"
    cases = counted(distinct(run.cases), "case")
    tested = len({case.family for case in run.cases})
    listed = len({item.family for item in run.items})
    share = f"{tested:,} of {listed:,} families" if listed > tested else counted(tested, "family", "families")
    return f"{cases} in {share}"


def totals(run: Run) -> list[Total]:
    counts = Counter((case.verdict, case.mode) for case in run.cases)
    modes = {mode for _, mode in counts}
    gaps = {case.verdict for case in run.cases if case.gap}
    return [
        Total(verdict, tuple(f"{counts[verdict, mode]:,}" if mode in modes else "-" for mode in MODES), verdict in gaps)
        for verdict in VERDICTS
        if any(counts[verdict, mode] for mode in MODES)
    ]
