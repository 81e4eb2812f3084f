"""The HTML report: one file that needs no network."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jinja2

from pytest_ckptguard.reports.causes import MEANINGS, REMEDIES, case_key, group_order, mode_differences, new_gaps, rerun
from pytest_ckptguard.reports.commands import next_steps
from pytest_ckptguard.reports.sections import Section, headline, sections, totals
from pytest_ckptguard.reports.text import MODE_NAMES, counted, printable, what_the_loader_said
from pytest_ckptguard.results import GOOD_VERDICTS, MODES, CaseResult, ItemResult, Run

MAX_MESSAGE = 1000
HEAT_LEVELS = 4


class Tile(NamedTuple):
    """One mode of one cell. The label alone tells the states apart, so colour is never needed."""

    style: str
    label: str
    words: str


class Cell(NamedTuple):
    """One group of one family."""

    tiles: Sequence[Tile]  # one for each of MODES
    differing: int
    notes: Sequence[str]  # why an item was skipped, not judged, or failed with no gap


class HeatMap(NamedTuple):
    """A row for each family, and a column for each group."""

    groups: Sequence[str]
    rows: dict[str, list[Cell]]  # by family


def render_page(run: Run) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("pytest_ckptguard.reports", "assets"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if isinstance(value, str) else value,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    lists = sections(run)
    return environment.get_template("page.html").render(
        headline=headline(run),
        totals=totals(run),
        sections=lists,
        steps=next_steps(run),
        map=heat_map(run),
        modes=list(MODE_NAMES.values()),
        meanings=MEANINGS,
        data=_script_data(run, lists),
    )


def _script_data(run: Run, lists: Sequence[Section]) -> dict[str, Any]:
    """The cases as rows of numbers, which ``page.js`` unpacks."""
    # Most names, messages and outcomes recur in every family, so each is stored once.
    strings: dict[str, int] = {}
    outcomes: dict[Hashable, int] = {}

    def text(value: str | None) -> int:
        return strings.setdefault(printable(value or ""), len(strings))

    def outcome(case: CaseResult) -> int:
        said = what_the_loader_said(case, MAX_MESSAGE)
        fields = (text(case.verdict), text(said), text(case.site), text(case.kept), case.gap, case.known)
        return outcomes.setdefault(fields, len(outcomes))

    differing = {case_key(pair.normal) for pair in mode_differences(run.cases)}
    rows: dict[tuple[str, str], list[Any]] = {}
    for case in run.cases:
        key = case_key(case)
        if key not in rows:
            names = (case.family, case.group, case.case, case.description)
            rows[key] = [*(0 for _ in MODES), int(key in differing), *map(text, names)]
        # The first half of a command is the same for a whole item, and the second for every family.
        test, flag, pattern = rerun(case, run).rpartition(" --ckptguard-case=")
        rows[key][MODES.index(case.mode)] = [outcome(case), text(test), text(flag + pattern)]
    positions = {key: position for position, key in enumerate(rows)}
    linked = (row for section in lists for row in section.rows if row.members)
    return {
        "modes": list(MODE_NAMES.values()),
        "remedies": REMEDIES,
        "strings": list(strings),
        "outcomes": list(outcomes),
        "cases": list(rows.values()),
        "places": [sorted({positions[case_key(case)] for case in row.members}) for row in linked],
    }


def heat_map(run: Run) -> HeatMap:
    items: defaultdict[tuple[str, str], list[ItemResult]] = defaultdict(list)
    cases: defaultdict[tuple[str, str], list[CaseResult]] = defaultdict(list)
    for item in run.items:
        items[item.family, item.group].append(item)
    for case in run.cases:
        cases[case.family, case.group].append(case)
    places = [*items, *cases]
    # Under xdist or a random order the results come in any order, and the map should not.
    groups = sorted({group for _, group in places}, key=group_order)
    # Families with no case go last, so that they do not break up the map.
    tested = {family for family, _ in cases}
    names = sorted({family for family, _ in places}, key=lambda family: (family not in tested, family))
    return HeatMap(groups, {name: [_cell(items[name, g], cases[name, g]) for g in groups] for name in names})


def _cell(items: Sequence[ItemResult], cases: Sequence[CaseResult]) -> Cell:
    tiles = [
        _tile([item for item in items if item.mode == mode], [case for case in cases if case.mode == mode])
        for mode in MODES
    ]
    explained = {case.test for case in new_gaps(cases)}
    notes = [
        f"{MODE_NAMES[item.mode]}, {item.outcome}: {item.reason}"
        for item in items
        if item.reason and item.outcome in ("failed", "skipped") and item.test not in explained
    ]
    return Cell(tiles, len(mode_differences(cases)), notes)


def _tile(items: Sequence[ItemResult], cases: Sequence[CaseResult]) -> Tile:
    total = counted(len(cases), "case")
    new = len(new_gaps(cases))
    known = sum(case.gap for case in cases) - new
    unjudged = any(not item.checked and item.outcome != "skipped" for item in items)
    if new:
        heat = math.ceil(HEAT_LEVELS * new / len(cases))
        words = f"{counted(new, 'new gap')} and {known:,} known in {total}"
        return Tile(f"heat{heat}", f"{new}/{len(cases)}{'?' if unjudged else ''}", words)
    if unjudged:
        return Tile("unjudged", "?", "not judged")
    if any(item.outcome == "failed" for item in items):
        return Tile("unjudged", "!", "failed with no new gap")
    if known:
        return Tile("known", f"({known}/{len(cases)})", f"{counted(known, 'known gap')} in {total}")
    if not cases:
        return Tile("absent", "\N{EN DASH}", "skipped" if items else "not run")
    passed = sum(case.verdict in GOOD_VERDICTS for case in cases)
    if passed == len(cases):
        return Tile("clean", "ok", f"no gap in {total}")
    return Tile("partial", "~", f"no gap, but only {passed:,} of {total} rejected or loaded")
