"""A titled list of findings. The terminal, Markdown and the page each lay it out in their own way."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from pytest_ckptguard.reports.cases import distinct
from pytest_ckptguard.results import CaseResult


class Row(NamedTuple):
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
    title: str
    rows: Sequence[Row] = ()
    terminal_rows: int | None = None  # the most that the terminal shows; with 0 it leaves the section out


def largest_first(rows: Iterable[Row]) -> list[Row]:
    return sorted(rows, key=lambda row: (row.known, -distinct(row.members), row.place, row.text))


def share_known(known: int, total: int) -> str:
    """The end of a title."""
    if not known:
        return ""
    return "; all known" if known == total else f"; {total - known:,} new, {known:,} known"
