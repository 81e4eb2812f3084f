"""The gaps of a whole run, by what a maintainer would mend."""

from collections.abc import Iterator, Sequence

from pytest_ckptguard.reports.cases import case_key, distinct, example_of, new_gaps
from pytest_ckptguard.reports.rows import Row, Section, largest_first
from pytest_ckptguard.reports.text import MAX_NAMES, counted, example_in_words, families
from pytest_ckptguard.results import NORMAL, CaseResult
from pytest_ckptguard.verdicts.causes import Cause, group_by_cause


def top_causes(cases: Sequence[CaseResult]) -> Section:
    new, known = new_gaps(cases), [case for case in cases if case.gap and case.known]
    new_rows = list(_rows(new))
    rows = largest_first([*new_rows, *_rows(known)])
    if not new:
        return Section(f"Gaps: none new, {counted(distinct(known), 'case')} known to the baseline", rows)
    title = f"{counted(distinct(new), 'case')} with a new gap, from {counted(len(new_rows), 'cause')}"
    return Section(f"{title}; {distinct(known):,} known" if known else title, rows)


def _rows(gaps: Sequence[CaseResult]) -> Iterator[Row]:
    # What python -O does with a case that an assert stopped is that assert's doing, and no cause of its own.
    asserted = {case_key(case) for case in gaps if case.mode == NORMAL and case.verdict == "assert"}
    raised: dict[tuple[str, str], list[Cause]] = {}
    for cause in group_by_cause(case for case in gaps if case.mode == NORMAL or case_key(case) not in asserted):
        example = example_of(cause.cases)
        if example.site and example.error:
            raised.setdefault((cause.verdict, example.error), []).append(cause)
        else:
            yield _row(cause.where, _verdict(example), cause.cases)

    for (verdict, error), causes in raised.items():
        members = [case for cause in causes for case in cause.cases]
        # Families copy code from each other, and one mistake at fifty lines is one thing to decide.
        if len(causes) > MAX_NAMES and len({case.family for case in members}) > MAX_NAMES:
            yield _row(error, f"{verdict} at {len(causes):,} lines", members)
        else:
            yield from (_row(cause.where, _verdict(example_of(cause.cases)), cause.cases) for cause in causes)


def _verdict(case: CaseResult) -> str:
    return f"{case.verdict} ({case.error})" if case.error and case.verdict != "assert" else case.verdict


def _row(place: str, what: str, members: Sequence[CaseResult]) -> Row:
    example = example_of(members)
    where = families(case.family for case in members)
    text = f"{what} in {where}" if where else what
    return Row(place, text, example_in_words(example), members, example, example.known)
