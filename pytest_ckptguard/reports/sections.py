"""What a run found, as titled lists. The terminal, Markdown and the page each lay out these same lists."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from pytest_ckptguard.reports.text import MODE_NAMES, counted, families, some_of
from pytest_ckptguard.results import MODES, TWIN_SUFFIX, CaseResult, ItemResult, Run
from pytest_ckptguard.verdicts.causes import MEANINGS, ModeDifference, group_by_cause, mode_differences

RULE_MEANINGS = {
    "assert": "python -O removes this assert",
    "debug-only": "this branch differs under python -O",
}
# What the loader does with a case, worded to follow "python" or "python -O".
ACTIONS = {
    "rejected": "refuses {}",
    "vague": "refuses {} vaguely",
    "incidental": "fails on {} by chance",
    "unused": "accepts {} unread",
    "accepted": "accepts {}",
    "assert": "stops {} with an assert",
    "wrong-error": "fails on {} with another error",
    "crashed": "crashes on {}",
    "hung": "hangs on {}",
    "loaded": "loads {}",
    "loaded-unchecked": "loads {} unchecked",
    "refused": "refuses {}",
    "changed": "loads {} with another result",
}


class Row(NamedTuple):
    place: str  # a source line, a tensor role or a list of families; may be empty
    text: str
    cases: int = 0  # how many it stands for
    example: CaseResult | None = None
    known: bool = False  # the baseline has it, so the terminal leaves it out


class Section(NamedTuple):
    title: str
    rows: Sequence[Row] = ()


def sections(run: Run) -> list[Section]:
    """The sections that have something to say, the most urgent first."""
    lists = [
        Section("Problems", list(_problems(run))),
        Section("Not checked", list(_unchecked(run))),
        _differences(run.cases),
        _causes(run.cases),
    ]
    problems, unchecked, differences, causes = ([section] if section.rows else [] for section in lists)
    return [*problems, *unchecked, _guard(run), *differences, *causes, *_coverage(run)]


def new_gaps(cases: Iterable[CaseResult]) -> list[CaseResult]:
    return [case for case in cases if case.gap and not case.known]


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
        yield Row(families(case.family for case in cases), text, _distinct(cases))
    yield from _by_reason((item for item in skipped if item.family in tested), "skipped")


def _by_reason(items: Iterable[ItemResult], what: str) -> Iterator[Row]:
    grouped: dict[str, list[ItemResult]] = {}
    for item in items:
        grouped.setdefault(" ".join((item.reason or "no reason given").split()), []).append(item)
    for reason, members in sorted(grouped.items(), key=lambda entry: -len(entry[1])):
        groups = some_of((item.group for item in members), "group")
        modes = {item.mode for item in members}
        only = f" under {MODE_NAMES[members[0].mode]}" if len(modes) == 1 else ""
        yield Row(families(item.family for item in members), f"{groups} {what}{only}: {reason}")


def _guard(run: Run) -> Section:
    if not run.guard:
        return Section("Source guard: no findings" if run.guard_ran else "Source guard: not part of this run")
    rules = Counter(finding.rule for finding in run.guard)
    kinds = ", ".join(f"{count:,} {rule}" for rule, count in rules.most_common())
    files = counted(len({finding.path for finding in run.guard}), "file")
    known = sum(finding.known for finding in run.guard)
    rows = [
        Row(f"{found.path}:{found.line}", found.detail or RULE_MEANINGS.get(found.rule, found.rule), known=found.known)
        for found in sorted(run.guard, key=lambda found: (found.known, found.rule == "assert", found.path, found.line))
    ]
    return Section(
        f"Source guard: {counted(len(rows), 'finding')} in {files} ({kinds}){_share(known, len(rows))}", rows
    )


def _differences(cases: Sequence[CaseResult]) -> Section:
    grouped: dict[tuple[bool, str], list[ModeDifference]] = {}
    differences = mode_differences(cases)
    for pair in differences:
        known = any(case.known for case in pair) and not new_gaps(pair)
        grouped.setdefault((known, pair.normal.site or pair.optimized.site or pair.normal.subject), []).append(pair)
    rows = [_difference(place, pairs, known) for (known, place), pairs in grouped.items()]
    differ = f"{counted(len(differences), 'case')} {'differs' if len(differences) == 1 else 'differ'} under python -O"
    places = counted(len({row.place for row in rows}), "place")
    share = _share(sum(row.cases for row in rows if row.known), len(differences))
    return Section(f"{differ}, at {places}{share}", _largest_first(rows))


def _difference(place: str, pairs: Sequence[ModeDifference], known: bool) -> Row:
    changes = Counter((pair.normal.verdict, pair.optimized.verdict) for pair in pairs)
    (normal, optimized), count = changes.most_common(1)[0]
    these, them = ("this", "it") if len(pairs) == 1 else ("these", "them")
    if count < len(pairs):
        these = f"{count:,} of these"
        them = "it" if count == 1 else them
    before = f"an assert stops {these}" if normal == "assert" else f"python {ACTIONS[normal].format(these)}"
    example = next(twin for first, twin in pairs if (first.verdict, twin.verdict) == (normal, optimized))
    return Row(place, f"{before}; python -O {ACTIONS[optimized].format(them)}", len(pairs), example, known)


def _causes(cases: Sequence[CaseResult]) -> Section:
    new, known = new_gaps(cases), [case for case in cases if case.gap and case.known]
    rows = []
    for gaps in (new, known):
        for cause in group_by_cause(gaps):
            example = cause.cases[0]
            error = f" ({example.error})" if example.error and cause.verdict != "assert" else ""
            text = f"{cause.verdict}{error} in {families(case.family for case in cause.cases)}"
            rows.append(Row(cause.where, text, _distinct(cause.cases), example, example.known))
    if not new:
        return Section(
            f"Gaps: none new, {counted(_distinct(known), 'case')} known to the baseline", _largest_first(rows)
        )
    title = (
        f"{counted(_distinct(new), 'case')} with a new gap, from {counted(sum(not row.known for row in rows), 'cause')}"
    )
    return Section(f"{title}; {_distinct(known):,} known" if known else title, _largest_first(rows))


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


def _distinct(cases: Iterable[CaseResult]) -> int:
    """A case that ran in both modes counts once."""
    return len({case_key(case) for case in cases})


def case_key(case: CaseResult) -> tuple[str, str]:
    """The same for a case and its twin."""
    return case.test.removesuffix(TWIN_SUFFIX), case.case


def _share(known: int, total: int) -> str:
    if not known:
        return ""
    return "; all known" if known == total else f"; {total - known:,} new, {known:,} known"


def _largest_first(rows: Iterable[Row]) -> list[Row]:
    return sorted(rows, key=lambda row: (row.known, -row.cases, row.place, row.text))
