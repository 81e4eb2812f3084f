"""The table of families against options: what each loader supports, declines and gets wrong."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from pytest_ckptguard.reports.cases import grouped, is_option, option_of
from pytest_ckptguard.reports.families import Tile
from pytest_ckptguard.support.results import CaseResult, Run
from pytest_ckptguard.support.verdicts import Harm, Verdict

_GRAVEST_FIRST = list(Verdict)
_SUPPORTED = Tile("clean", "ok", "supported")
_READ = Tile("partial", "read", "read and not compared")  # by a test without token ids
_TILES = {
    Harm.WRONG_MODEL: Tile("heat4", "wrong", "wrong"),
    Harm.CRASH: Tile("heat3", "crash", "crashed or hung"),
    Harm.REFUSED: Tile("partial", "no", "declined"),
    Harm.UNCHECKED: Tile("unjudged", "?", "not checked"),
}


class OptionCell(NamedTuple):
    """One option of one family."""

    case: str
    verdict: Verdict
    tile: Tile


class OptionRow(NamedTuple):
    """One family. An option that its model does not have is None."""

    family: str
    tally: str
    cells: Sequence[OptionCell | None]


class OptionTable(NamedTuple):
    """The options of all families, with the control first, and a row for each family."""

    options: Sequence[str]
    rows: Sequence[OptionRow]


def option_table(run: Run) -> OptionTable:
    """Return the table, in which the family that gets most options wrong comes first."""
    # A project's own fault fixture may bear the group's name. Its checkpoints are malformed, and so no options.
    cases = [case for case in run.cases if is_option(case) and _tile(case.verdict)]
    options = sorted({option_of(case) for case in cases}, key=lambda option: (":" in option, option))
    by_family = grouped(cases, lambda case: case.family)
    rows = [_row(family, by_family[family], options) for family in sorted(by_family)]
    wrong = _TILES[Harm.WRONG_MODEL]
    rows.sort(key=lambda row: -sum(cell.tile is wrong for cell in row.cells if cell))
    return OptionTable(options, rows)


def _row(family: str, cases: Sequence[CaseResult], options: Sequence[str]) -> OptionRow:
    cells = {}
    for option, results in grouped(cases, option_of).items():  # one for each mode and test
        verdict = min((case.verdict for case in results), key=_GRAVEST_FIRST.index)
        is_only_read = verdict == Verdict.LOADED and all(case.detail for case in results)
        cells[option] = OptionCell(results[0].case, verdict, _READ if is_only_read else _tile(verdict) or _SUPPORTED)
    counts = Counter(cell.tile for cell in cells.values())
    tally = ", ".join(f"{counts[tile]} {tile.words}" for tile in (_SUPPORTED, _READ, *_TILES.values()) if counts[tile])
    return OptionRow(family, tally, [cells.get(option) for option in options])


def _tile(verdict: Verdict) -> Tile | None:
    harm = Verdict(verdict).harm
    if harm is None:
        return _SUPPORTED if verdict == Verdict.LOADED else None
    return _TILES.get(harm)
