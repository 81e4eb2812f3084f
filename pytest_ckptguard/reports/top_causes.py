"""The gaps of a whole run, by what a maintainer would mend."""

from collections.abc import Iterator, Sequence

from pytest_ckptguard.reports.cases import case_key, distinct, example_of, new_gaps
from pytest_ckptguard.reports.causes import Cause, group_by_cause
from pytest_ckptguard.reports.rows import Row, Section, largest_first
from pytest_ckptguard.reports.text import MAX_NAMES, counted, example_in_words, families
from pytest_ckptguard.results import NORMAL, CaseResult


def top_causes(cases: Sequence[CaseResult]) -> list[Section]:
    """The short list and, where it merged any causes, the full one."""
    new, known = new_gaps(cases), [case for case in cases if case.gap and case.known]
    parts = [_without_twins_of_asserts(gaps) for gaps in (new, known)]
    top = largest_first(row for gaps in parts for row in _merged_rows(gaps))
    every = largest_first(_row(cause) for gaps in parts for cause in group_by_cause(gaps))
    if new:
        causes = counted(sum(not row.known for row in top), "cause")
        title = f"{counted(distinct(new), 'case')} with a new gap, from {causes}"
        title += f"; {distinct(known):,} known" if known else ""
    else:
        title = f"Gaps: none new, {counted(distinct(known), 'case')} known to the baseline"
    if {row.place for row in top} == {row.place for row in every}:
        return [Section(title, top)]
    return [Section(title, top), Section("The same gaps by source line, tensor or field", every, terminal_rows=0)]


def _without_twins_of_asserts(gaps: Sequence[CaseResult]) -> list[CaseResult]:
    """What python -O does with a case that an assert stopped is that assert's doing, and no cause of its own."""
    asserted = {case_key(case) for case in gaps if case.mode == NORMAL and case.verdict == "assert"}
    return [case for case in gaps if case.mode == NORMAL or case_key(case) not in asserted]


def _merged_rows(gaps: Sequence[CaseResult]) -> Iterator[Row]:
    """Families copy code from each other, and one mistake in fifty places is one thing to decide."""
    kinds: dict[tuple[str, str], list[CaseResult]] = {}
    for case in gaps:
        kinds.setdefault((case.verdict, (case.site and case.error) or case.group), []).append(case)
    rest = []
    for (verdict, kind), members in kinds.items():
        causes = group_by_cause(members)
        if min(len(causes), len({case.family for case in members})) <= MAX_NAMES:
            rest += members
            continue
        example = example_of(causes[0].cases)
        where = families(case.family for case in members)
        if example.site:
            text = f"{verdict} at {len(causes):,} lines in {where}"
        else:
            text = f"{verdict} in {where}, most often {causes[0].where}"
        yield Row(kind, text, example_in_words(example), members, example, example.known)
    yield from map(_row, group_by_cause(rest))


def _row(cause: Cause) -> Row:
    example = example_of(cause.cases)
    text = f"{cause.verdict} ({example.error})" if example.error and cause.verdict != "assert" else cause.verdict
    if where := families(case.family for case in cause.cases):
        text += f" in {where}"
    return Row(cause.where, text, example_in_words(example), cause.cases, example, example.known)
