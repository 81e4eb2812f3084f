"""What a run found, as the titled lists that every report shows."""

from collections import Counter
from collections.abc import Iterable, Iterator

from pytest_ckptguard.reports.cases import new_gaps
from pytest_ckptguard.reports.causes import MEANINGS
from pytest_ckptguard.reports.differences import differences
from pytest_ckptguard.reports.rows import Row, Section, share_known
from pytest_ckptguard.reports.text import MAX_NAMES, MODE_NAMES, counted, families, some_of
from pytest_ckptguard.reports.top_causes import top_causes
from pytest_ckptguard.results import MODES, CaseResult, ItemResult, Run

FEW_FINDINGS = 3
RULE_MEANINGS = {
    "assert": "python -O removes this assert",
    "debug-only": "this branch differs under python -O",
}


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
    # The guard's own failure has listed them all, so on the terminal one stands for a long list.
    shown = None if sum(not row.known for row in rows) <= FEW_FINDINGS else 1
    return Section(f"Source guard: {amount}{known}", rows, terminal_rows=shown)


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
