"""What a run found besides its causes, as the totals and titled lists that every report shows."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from pytest_ckptguard.guard.rules import ASSERT, DEBUG_ONLY
from pytest_ckptguard.reports.cases import (
    distinct,
    example_of,
    fault_of,
    grouped,
    is_of_program,
    is_option,
    mode_differences,
    new_gaps,
    option_of,
    target_of,
)
from pytest_ckptguard.reports.causes import Cause
from pytest_ckptguard.reports.words import MAX_NAMES, MODE_NAMES, families, in_one_line, some_of, what_it_is
from pytest_ckptguard.support.results import MODES, CaseResult, Check, Finding, ItemResult, Run
from pytest_ckptguard.support.text import counted
from pytest_ckptguard.support.verdicts import BAD_VERDICTS, GOOD_VERDICTS, OPTIONAL_VERDICTS, Verdict

VERDICTS = (*GOOD_VERDICTS, *BAD_VERDICTS, *OPTIONAL_VERDICTS)
RULE_MEANINGS = {
    ASSERT: "python -O removes this assert",
    DEBUG_ONLY: "this branch differs under python -O",
}


class Total(NamedTuple):
    """How many cases got one verdict."""

    verdict: Verdict
    counts: tuple[str, ...]  # one for each of MODES; a dash for a mode that judged no case
    gaps: str  # "gaps" if all are, "2 are gaps", or empty


class Row(NamedTuple):
    """One finding."""

    place: str  # a source line or a list of families; may be empty
    text: str
    detail: str = ""  # shown where there is room: a statement, or the names that ``place`` only counts
    known: bool = False  # the baseline has it, so the terminal leaves it out
    said: str = ""  # what the loader raised


class Section(NamedTuple):
    """A titled list of findings."""

    title: str
    rows: Sequence[Row] = ()
    terminal_rows: int = 5  # the most that the terminal shows
    is_essential: bool = False  # the terminal shows that many even where it is short of room


def headline(run: Run) -> str:
    """Say how many cases ran, in how many families."""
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
    by_verdict = grouped(run.cases, lambda case: case.verdict)
    return [
        Total(
            verdict,
            tuple(f"{counts[verdict, mode]:,}" if mode in modes else "-" for mode in MODES),
            _gaps_among(by_verdict[verdict]),
        )
        for verdict in VERDICTS
        if any(counts[verdict, mode] for mode in MODES)
    ]


def _gaps_among(cases: Sequence[CaseResult]) -> str:
    count = distinct(case for case in cases if case.gap)
    return "" if not count else "gaps" if count == distinct(cases) else f"{counted(count, 'gap')} among them"


def gaps_title(run: Run, to_do: Sequence[Cause]) -> str:
    """Return the title of the list of causes, which is empty for a run with no gap."""
    known = distinct(case for case in run.cases if case.gap and case.known)
    if not to_do:
        return f"No new gap; {counted(known, 'gap')} known to the baseline" if known else ""
    new = counted(distinct(new_gaps(run.cases)), "new gap" if known else "gap")
    return f"{new}, from {counted(len(to_do), 'cause')}" + (f"; {known:,} known to the baseline" if known else "")


def sections(run: Run) -> list[Section]:
    """Return the sections that have something to say. They end with what was not checked."""
    return [
        *_if_any("Problems", _problems(run), is_essential=True),
        *_guard(run),
        *_differences(run),
        *_declined(run, "form", fault_of, lambda case: not is_option(case)),
        *_declined(run, "option", option_of, is_option),
        *_coverage(run),
        *_if_any("Not checked", _unchecked(run), terminal_rows=15, is_essential=True),
    ]


def _if_any(title: str, rows: Iterable[Row], terminal_rows: int = 5, is_essential: bool = False) -> list[Section]:
    rows = list(rows)
    return [Section(title, rows, terminal_rows, is_essential)] if rows else []


def _about(names: Iterable[str], text: str) -> Row:
    """Make a row about some families."""
    names = sorted(set(names))
    return Row(families(names), text, ", ".join(names) if len(names) > MAX_NAMES else "")


def _each_of(pairs: Iterable[tuple[str, str]], noun: str) -> str:
    """List the names in pairs of a family and a name. A row must not say of each family what holds only for some."""
    distinct_pairs = set(pairs)
    names = {name for _, name in distinct_pairs}
    is_shared = len(distinct_pairs) == len(names) * len({family for family, _ in distinct_pairs})
    return some_of(names, noun) if is_shared else f"some of {some_of(names, noun)}"


def _largest_first(groups: dict[str, list[CaseResult]]) -> list[tuple[str, list[CaseResult]]]:
    return sorted(groups.items(), key=lambda entry: (-len(entry[1]), entry[0]))


def _share_known(known: int, total: int) -> str:
    if not known:
        return ""
    return "; all known" if known == total else f"; {total - known:,} new, {known:,} known"


def _problems(run: Run) -> Iterator[Row]:
    yield from (Row("", problem) for problem in run.problems)
    explained = {case.test for case in new_gaps(run.cases)}
    failed = (item for item in run.items if item.outcome == "failed" and item.checked and item.test not in explained)
    yield from _items_by_reason(failed, "failed")


def _guard(run: Run) -> Iterator[Section]:
    if not run.guard:
        if not run.run_command:
            elsewhere = f" in this family's files, and {run.other_findings:,} in others" if run.other_findings else ""
            yield Section(
                f"Source guard: no findings{elsewhere}" if run.guard_ran else "Source guard: not part of this run"
            )
        return
    rules = Counter(finding.rule for finding in run.guard)
    files = counted(len({finding.path for finding in run.guard}), "file")
    if rules.keys() == {ASSERT}:
        amount = f"{counted(len(run.guard), 'assert')} in {files}"
    else:
        kinds = ", ".join(f"{count:,} {rule}" for rule, count in rules.most_common())
        amount = f"{counted(len(run.guard), 'finding')} in {files} ({kinds})"
    # An assert is said to let a checkpoint in only where the run has seen it do so.
    let_in = Counter(
        normal.where or normal.site
        for normal, twin in mode_differences(run.cases)
        if (normal.verdict, twin.verdict) == (Verdict.ASSERT, Verdict.ACCEPTED)
    )

    def row_of(found: Finding) -> Row:
        place, text = f"{found.path}:{found.line}", found.detail or RULE_MEANINGS.get(found.rule, found.rule)
        if found.rule == ASSERT and let_in[place]:
            text += f", which lets {counted(let_in[place], 'broken checkpoint')} load"
        return Row(place, text, found.source.strip(), found.known)

    def order(found: Finding) -> tuple[bool, bool, bool, str, int]:
        return found.known, found.rule == ASSERT, not let_in[f"{found.path}:{found.line}"], found.path, found.line

    rows = [row_of(found) for found in sorted(run.guard, key=order)]
    known = _share_known(sum(row.known for row in rows), len(rows))
    yield Section(f"Source guard: {amount}{known}", rows, terminal_rows=1)  # the guard's own failure lists more


def _differences(run: Run) -> list[Section]:
    pairs = mode_differences(run.cases)
    by_change = grouped(pairs, lambda pair: (pair[0].verdict, pair[1].verdict, _is_known(pair)))
    rows = []
    for (before, after, known), members in sorted(by_change.items(), key=lambda entry: (-len(entry[1]), entry[0])):
        text = f"{before} under python, {after} under python -O"
        if (before, after) == (Verdict.ASSERT, Verdict.ACCEPTED):
            text = "an assert stops these; python -O accepts them"
        places = sorted({normal.where or normal.site or twin.site or normal.subject for normal, twin in members})
        place = places[0] if len(places) == 1 else counted(len(places), "place")
        rows.append(Row(f"{counted(len(members), 'case')} at {place}", text, known=known))
    differ = f"{counted(len(pairs), 'case')} {'differs' if len(pairs) == 1 else 'differ'} under python -O"
    return _if_any(differ + _share_known(sum(map(_is_known, pairs)), len(pairs)), rows, terminal_rows=2)


def _is_known(cases: Sequence[CaseResult]) -> bool:
    return any(case.known for case in cases) and not new_gaps(cases)


def _declined(
    run: Run, noun: str, name_of: Callable[[CaseResult], str], is_one: Callable[[CaseResult], bool]
) -> list[Section]:
    """Say of each declined form or option what it is, who publishes it, and what the loader raised."""
    declined = (case for case in run.cases if case.verdict == Verdict.DECLINED and not case.gap and is_one(case))
    by_name = grouped(declined, name_of)
    families_of = {name: {case.family for case in cases} for name, cases in by_name.items()}
    loaded = (case for case in run.cases if case.verdict == Verdict.LOADED and is_one(case))
    loading = {name_of(case) for case in loaded if case.family in families_of.get(name_of(case), ())}
    rows = []
    for name in sorted(by_name, key=lambda name: (-len(families_of[name]), name)):
        example = example_of(by_name[name])
        # Where other variants of a form load, its name alone would say too much.
        variants = some_of(map(target_of, by_name[name]), "variant")
        label = f"{name} (only {variants})" if variants and name in loading else name
        row = _about(families_of[name], f"{label}: {what_it_is(example)}")
        whose = example.family if len({case.error for case in by_name[name]}) > 1 else None
        rows.append(row._replace(said=in_one_line(": ".join(filter(None, (whose, example.error, example.message))))))
    return _if_any(f"{counted(len(rows), noun)} declined, which is no gap", rows, terminal_rows=15)


def _coverage(run: Run) -> Iterator[Section]:
    if not run.coverage_ran:
        return
    # The checks of families that did not run cannot have fired, and would bury those that could.
    traced = {*run.traced_files, *(check.path for check in run.checks if check.fired)}
    checks = _nearest_first(run)
    reached = [check for check in checks if check.path in traced]
    idle = [Row(f"{check.path}:{check.line}", "") for check in reached if not check.fired]
    others = [Row(f"{check.path}:{check.line}", "") for check in checks if check.path not in traced]
    if idle:
        title = f"No case set off {len(idle):,} of the {counted(len(reached), 'check')} in the files that ran"
        yield Section(title, idle, terminal_rows=15)
    elif reached:
        yield Section(f"Cases set off every check in the files that ran ({len(reached):,})")
    elif not others:
        yield Section("The boundary has no raise or assert for a case to set off")
    yield from _if_any(f"The boundary has {counted(len(others), 'check')} in files that no load ran", others, 1)
    outside = [Row(f"{location.path}:{location.line}", "") for location in sorted(run.undeclared)]
    if outside:
        yield Section(f"{counted(len(outside), 'assert')} ran during a load outside the boundary", outside, 15)
    else:
        yield Section("No assert ran during a load outside the boundary")


def _nearest_first(run: Run) -> list[Check]:
    """Begin with the files of the families that ran: a registry imports the others too, so theirs run as well."""
    names = {case.family for case in run.cases}
    own = {check.path for check in run.checks if check.fired}
    own |= {(case.where or case.site or "").rpartition(":")[0] for case in run.cases}
    own |= {check.path for check in run.checks if names.intersection(check.path.removesuffix(".py").split("/"))}
    return sorted(run.checks, key=lambda check: (check.path not in own, check))


def _unchecked(run: Run) -> Iterator[Row]:
    """What concerns the whole run comes first, so that no long list pushes it off the terminal."""
    if not run.complete:
        yield Row("", "the run stopped early, so these figures are partial")
    modes = {item.mode for item in run.items}
    for mode in MODES:
        if modes and mode not in modes and not _tests_only_programs(run):
            yield Row(MODE_NAMES[mode], "no checkpoint test ran in this mode")
    if run.verdicts_off:
        text = f"`fail-on` turns off {', '.join(run.verdicts_off)}; `extend-fail-on` adds verdicts and turns none off"
        yield Row("", text)

    skipped = [item for item in run.items if item.outcome == "skipped"]
    tested = {item.family for item in run.items if item.outcome != "skipped"}
    unjudged = (item for item in run.items if not item.checked and item.outcome != "skipped")
    yield from _items_by_reason(unjudged, "not judged")
    yield from _items_by_reason((item for item in skipped if item.family not in tested), "skipped")
    yield from (Row("", sentence) for sentence in run.unchecked)
    yield from _cases_by_reason(run, Verdict.LOADED_UNCHECKED, "loaded, and not compared")
    yield from _cases_by_reason(run, Verdict.SKIPPED, "skipped")
    yield from _unused_parts(run)
    yield from _items_by_reason((item for item in skipped if item.family in tested), "skipped")


def _tests_only_programs(run: Run) -> bool:
    """python -O does nothing to a program."""
    functions = {item.test.partition("[")[0] for item in run.items}
    return functions == {case.test.partition("[")[0] for case in run.cases if is_of_program(case)}


def _items_by_reason(items: Iterable[ItemResult], what: str) -> Iterator[Row]:
    by_reason = grouped(items, _reason)
    for reason, members in sorted(by_reason.items(), key=lambda entry: (-len(entry[1]), entry[0])):
        groups = _each_of(((item.family, item.group) for item in members), "group")
        modes = {item.mode for item in members}
        only = f" under {MODE_NAMES[members[0].mode]}" if len(modes) == 1 else ""
        yield _about((item.family for item in members), f"{groups} {what}{only}: {reason}")


def _reason(item: ItemResult) -> str:
    return " ".join((item.reason or "no reason given").removeprefix(f"{item.family}: ").split())


def _cases_by_reason(run: Run, verdict: Verdict, what: str) -> Iterator[Row]:
    cases = (case for case in run.cases if case.verdict == verdict)
    for reason, members in _largest_first(grouped(cases, lambda case: case.detail or verdict.meaning)):
        yield _about((case.family for case in members), f"{counted(distinct(members), 'case')} {what}: {reason}")


def _unused_parts(run: Run) -> Iterator[Row]:
    by_reason = grouped((part for part in run.parts if not part.cases), lambda part: part.reason or "no reason given")
    for reason, parts in sorted(by_reason.items()):
        paths = sorted({part.path for part in parts})
        names = _each_of(((part.family, part.path) for part in parts), "part")
        row = _about((part.family for part in parts), f"no case for {names}: {reason}")
        yield row._replace(detail=", ".join(paths)) if len(paths) > MAX_NAMES else row
