"""How each family fared, in all and in each group and mode: the page's ranking and its map."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from pytest_ckptguard.reports.cases import case_key, distinct, group_order, grouped, mode_differences, new_gaps
from pytest_ckptguard.reports.words import MODE_NAMES
from pytest_ckptguard.support.results import MODES, CaseResult, ItemResult, Run
from pytest_ckptguard.support.text import counted
from pytest_ckptguard.support.verdicts import GOOD_VERDICTS, Harm, Verdict

HEAT_LEVELS = 4
_HARMS = list(Harm)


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


class Family(NamedTuple):
    """One family's counts, in which a case that ran in both modes counts once."""

    name: str
    cases: int
    new: int
    known: int
    harms: Mapping[Harm, int]  # its new gaps, by the gravest harm of each; the gravest first
    unchecked: str  # why some or all of its items were not judged
    cells: Sequence[Cell]  # one for each of the run's groups


def groups_of(run: Run) -> list[str]:
    return sorted({item.group for item in run.items} | {case.group for case in run.cases}, key=group_order)


def rank_families(run: Run) -> list[Family]:
    """Return the families with the most gaps of the gravest harm first, and those with no case last."""
    items = grouped(run.items, lambda item: item.family)
    cases = grouped(run.cases, lambda case: case.family)
    groups = groups_of(run)
    ranked = (_family(name, items.get(name, []), cases.get(name, []), groups) for name in {*items, *cases})

    def order(family: Family) -> tuple[bool, list[int], int, str]:
        return not family.cases, [-family.harms.get(harm, 0) for harm in Harm], -family.known, family.name

    return sorted(ranked, key=order)


def _by_harm(gaps: Sequence[CaseResult]) -> dict[Harm, int]:
    gravest = Counter(
        min((Verdict(case.verdict).harm or Harm.UNCHECKED for case in modes), key=_HARMS.index)
        for modes in grouped(gaps, case_key).values()
    )
    return {harm: gravest[harm] for harm in Harm if gravest[harm]}


def _family(name: str, items: Sequence[ItemResult], cases: Sequence[CaseResult], groups: Sequence[str]) -> Family:
    new = distinct(new_gaps(cases))
    known = distinct(case for case in cases if case.gap) - new
    # A family with cases may skip a group that does not apply to it.
    unjudged = [item for item in items if not cases or (not item.checked and item.outcome != "skipped")]
    reasons = [(item.reason or "no reason given").removeprefix(f"{name}: ") for item in unjudged]
    cells = [
        _cell([item for item in items if item.group == group], [case for case in cases if case.group == group])
        for group in groups
    ]
    return Family(name, distinct(cases), new, known, _by_harm(new_gaps(cases)), min(reasons, default=""), cells)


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
