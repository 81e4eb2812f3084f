"""What a run found, as the totals and titled lists that every report shows."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from pytest_ckptguard.reports import causes
from pytest_ckptguard.reports.causes import MEANINGS, case_key, distinct, example_of, group_by_cause, new_gaps
from pytest_ckptguard.reports.text import MAX_NAMES, MODE_NAMES, counted, example_in_words, families, some_of
from pytest_ckptguard.results import (
    BAD_VERDICTS,
    GOOD_VERDICTS,
    MODES,
    NORMAL,
    OPTIONAL_VERDICTS,
    CaseResult,
    ItemResult,
    Run,
)

VERDICTS = (*GOOD_VERDICTS, *BAD_VERDICTS, *OPTIONAL_VERDICTS)
RULE_MEANINGS = {
    "assert": "python -O removes this assert",
    "debug-only": "this branch differs under python -O",
}


class Row(NamedTuple):
    """One finding."""

    place: str  # a source line, a tensor role or a list of families; may be empty
    text: str
    detail: str = ""  # shown where there is room: the example in words, a statement, names that ``place`` only counts
    members: Sequence[CaseResult] = ()  # the cases that it stands for
    example: CaseResult | None = None  # the one to rerun
    known: bool = False  # the baseline has it, so the terminal leaves it out

    @property
    def amount(self) -> str:
        return f"{distinct(self.members):,}" if self.members else ""


class Section(NamedTuple):
    """A titled list of findings."""

    title: str
    rows: Sequence[Row] = ()
    terminal_rows: int = 5  # the most that the terminal shows; with 0 it leaves the section out


def largest_first(rows: Iterable[Row]) -> list[Row]:
    return sorted(rows, key=lambda row: (row.known, -distinct(row.members), row.place, row.text))


def share_known(known: int, total: int) -> str:
    """The end of a title."""
    if not known:
        return ""
    return "; all known" if known == total else f"; {total - known:,} new, {known:,} known"


class Total(NamedTuple):
    """How many cases got one verdict."""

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


def sections(run: Run) -> list[Section]:
    """The sections that have something to say, the most urgent first."""
    urgent = [Section("Problems", list(_problems(run))), Section("Not checked", list(_unchecked(run)))]
    gaps = [differences(run.cases), *top_causes(run.cases)]
    return [*_filled(urgent), _guard(run), *_filled(gaps), *_coverage(run)]


def _filled(lists: Iterable[Section]) -> Iterator[Section]:
    return (section for section in lists if section.rows)


def _problems(run: Run) -> Iterator[Row]:
    yield from (Row("", problem) for problem in run.problems)
    explained = {case.test for case in new_gaps(run.cases)}
    failed = (item for item in run.items if item.outcome == "failed" and item.checked and item.test not in explained)
    yield from _by_reason(failed, "failed")


def _unchecked(run: Run) -> Iterator[Row]:
    if not run.complete:
        yield Row("", "the run stopped early, so these figures are partial")
    modes = {item.mode for item in run.items}
    for mode in MODES:
        if modes and mode not in modes:
            yield Row(MODE_NAMES[mode], "no checkpoint test ran in this mode")

    skipped = [item for item in run.items if item.outcome == "skipped"]
    yield from _by_reason((item for item in run.items if not item.checked and item.outcome != "skipped"), "not judged")
    tested = {item.family for item in run.items if item.outcome != "skipped"}
    yield from _by_reason((item for item in skipped if item.family not in tested), "skipped")

    unjudged: dict[str, list[CaseResult]] = {}
    for case in run.cases:
        if case.verdict == "loaded-unchecked":
            unjudged.setdefault("valid variants loaded with no result to compare", []).append(case)
        elif case.verdict == "skipped":
            unjudged.setdefault(f"cases skipped: {case.detail or MEANINGS['skipped']}", []).append(case)
    for text, cases in unjudged.items():
        yield Row(families(case.family for case in cases), text, members=cases)
    yield from _by_reason((item for item in skipped if item.family in tested), "skipped")


def _by_reason(items: Iterable[ItemResult], what: str) -> Iterator[Row]:
    grouped: dict[str, list[ItemResult]] = {}
    for item in items:
        reason = (item.reason or "no reason given").removeprefix(f"{item.family}: ")
        grouped.setdefault(" ".join(reason.split()), []).append(item)
    for reason, members in sorted(grouped.items(), key=lambda entry: (-len(entry[1]), entry[0])):
        groups = some_of((item.group for item in members), "group")
        modes = {item.mode for item in members}
        only = f" under {MODE_NAMES[members[0].mode]}" if len(modes) == 1 else ""
        names = sorted({item.family for item in members})
        detail = ", ".join(names) if len(names) > MAX_NAMES else ""
        yield Row(families(names), f"{groups} {what}{only}: {reason}", detail)


def _guard(run: Run) -> Section:
    if not run.guard:
        return Section("Source guard: no findings" if run.guard_ran else "Source guard: not part of this run")
    rules = Counter(finding.rule for finding in run.guard)
    files = counted(len({finding.path for finding in run.guard}), "file")
    if rules.keys() == {"assert"}:
        amount = f"{counted(len(run.guard), 'assert')} in {files}"
    else:
        kinds = ", ".join(f"{count:,} {rule}" for rule, count in rules.most_common())
        amount = f"{counted(len(run.guard), 'finding')} in {files} ({kinds})"
    rows = [
        Row(
            f"{found.path}:{found.line}",
            found.detail or RULE_MEANINGS.get(found.rule, found.rule),
            found.source.strip(),
            known=found.known,
        )
        for found in sorted(run.guard, key=lambda found: (found.known, found.rule == "assert", found.path, found.line))
    ]
    known = share_known(sum(row.known for row in rows), len(rows))
    return Section(f"Source guard: {amount}{known}", rows, terminal_rows=2)


def _coverage(run: Run) -> Iterator[Section]:
    if not run.coverage_ran:
        return
    idle = [Row(f"{check.path}:{check.line}", "") for check in sorted(run.checks) if not check.fired]
    checks = counted(len(run.checks), "check")
    if idle:
        yield Section(f"No case set off {len(idle):,} of the boundary's {checks}", idle)
    elif run.checks:
        yield Section(f"Cases set off every check of the boundary ({len(run.checks):,})")
    else:
        yield Section("The boundary has no raise or assert for a case to set off")
    outside = [Row(f"{location.path}:{location.line}", "") for location in sorted(run.undeclared)]
    if outside:
        yield Section(f"{counted(len(outside), 'assert')} ran during a load outside the boundary", outside)
    else:
        yield Section("No assert ran during a load outside the boundary")


def differences(cases: Sequence[CaseResult]) -> Section:
    """The cases whose verdict changes under ``python -O``, by source line."""
    grouped: dict[tuple[str, str, str, bool], list[CaseResult]] = {}
    pairs = causes.mode_differences(cases)
    for normal, twin in pairs:
        known = (normal.known or twin.known) and not new_gaps((normal, twin))
        place = normal.site or twin.site or normal.subject
        grouped.setdefault((place, normal.verdict, twin.verdict, known), []).append(twin)
    rows = []
    for (place, before, after, known), twins in grouped.items():
        example = example_of(twins)
        text = f"{before} under python, {after} under python -O"
        if (before, after) == ("assert", "accepted"):
            text = "an assert stops these; python -O accepts them"
        rows.append(Row(place, text, example_in_words(example), twins, example, known))
    differ = f"{counted(len(pairs), 'case')} {'differs' if len(pairs) == 1 else 'differ'} under python -O"
    places = counted(len({row.place for row in rows}), "place")
    share = share_known(sum(len(row.members) for row in rows if row.known), len(pairs))
    return Section(f"{differ}, at {places}{share}", largest_first(rows))


def top_causes(cases: Sequence[CaseResult]) -> list[Section]:
    """The short list and, where it merged any causes, the full one."""
    new, known = new_gaps(cases), [case for case in cases if case.gap and case.known]
    parts = [_without_twins_of_asserts(gaps) for gaps in (new, known)]
    top = largest_first(row for gaps in parts for row in _merged_rows(gaps))
    every = largest_first(_row(cause) for gaps in parts for cause in group_by_cause(gaps))
    if new:
        found = counted(sum(not row.known for row in top), "cause")
        title = f"{counted(distinct(new), 'case')} with a new gap, from {found}"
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
        found = group_by_cause(members)
        if min(len(found), len({case.family for case in members})) <= MAX_NAMES:
            rest += members
            continue
        example = example_of(found[0].cases)
        where = families(case.family for case in members)
        if example.site:
            text = f"{verdict} at {len(found):,} lines in {where}"
        else:
            text = f"{verdict} in {where}, most often {found[0].where}"
        yield Row(kind, text, example_in_words(example), members, example, example.known)
    yield from map(_row, group_by_cause(rest))


def _row(cause: causes.Cause) -> Row:
    example = example_of(cause.cases)
    text = f"{cause.verdict} ({example.error})" if example.error and cause.verdict != "assert" else cause.verdict
    if where := families(case.family for case in cause.cases):
        text += f" in {where}"
    return Row(cause.where, text, example_in_words(example), cause.cases, example, example.known)
