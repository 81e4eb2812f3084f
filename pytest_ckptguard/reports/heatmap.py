"""The page's map: for each family and group, how each mode fared."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from pytest_ckptguard.reports.cases import group_order, new_gaps
from pytest_ckptguard.reports.causes import mode_differences
from pytest_ckptguard.reports.text import MODE_NAMES, counted
from pytest_ckptguard.results import GOOD_VERDICTS, MODES, CaseResult, ItemResult, Run

HEAT_LEVELS = 4


class Tile(NamedTuple):
    """One mode of one cell. The label alone tells the states apart, so colour is never needed."""

    style: str
    label: str
    words: str


class Cell(NamedTuple):
    tiles: Sequence[Tile]  # one for each of MODES
    differing: int
    notes: Sequence[str]  # why an item was skipped, not judged, or failed with no gap


class HeatMap(NamedTuple):
    groups: Sequence[str]
    rows: dict[str, list[Cell]]  # by family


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
