"""The summary at the end of a run. It fits one screen, however much the run found."""

import unicodedata
from collections.abc import Sequence

from pytest_ckptguard.reports.commands import Step, again, next_steps
from pytest_ckptguard.reports.sections import Row, Section, sections
from pytest_ckptguard.reports.text import ELLIPSIS, MODE_NAMES, printable
from pytest_ckptguard.reports.totals import headline, totals
from pytest_ckptguard.results import Run
from pytest_ckptguard.verdicts.causes import MEANINGS

MAX_LINES = 48
MIN_WIDTH = 40
MAX_PLAIN_ROWS = 6  # of a list that has no counts to rank it by


def summary_lines(run: Run, width: int) -> list[str]:
    """At most ``MAX_LINES`` plain lines. All but the commands fit ``width``."""
    width = max(width, MIN_WIDTH)
    head = [_fit(line, width) for line in _totals(run, width)]
    lists = [_List(section, width) for section in sections(run)]
    steps = next_steps(run)
    report = Step("See everything on one page", again(run, "--ckptguard-report=ckptguard.html"))

    room = MAX_LINES - len(head) - len(_steps([*steps, report], width))
    _share_out(room, lists)
    if any(entry.hidden for entry in lists):
        steps.append(report)
    return [*head, *(line for entry in lists for line in entry.lines()), *_steps(steps, width)]


class _List:
    """A section, of which the first ``shown`` rows are printed."""

    def __init__(self, section: Section, width: int) -> None:
        self.title = section.title
        self.rows = [row for row in section.rows if not row.known]
        self.width = width
        self.shown = 0
        self.limit = len(self.rows) if any(row.cases for row in self.rows) else min(len(self.rows), MAX_PLAIN_ROWS)

    @property
    def hidden(self) -> int:
        return len(self.rows) - self.shown

    def lines(self) -> list[str]:
        rows = self.rows[: self.shown]
        more = f" ({self.shown} of {len(self.rows):,} shown)" if self.hidden else ""
        lines = [_fit(self.title, self.width - len(more) - 1) + more + (":" if rows else "")]
        digits = max((len(f"{row.cases:,}") for row in rows if row.cases), default=0)
        for row in rows:
            lines += _row(row, digits, self.width, with_example=row is rows[0])
        return lines


def _share_out(room: int, lists: Sequence[_List]) -> None:
    """Give each list one more row in turn, until the lines run out."""
    growing = list(lists)
    while growing := [entry for entry in growing if entry.shown < entry.limit]:
        for entry in growing:
            entry.shown += 1
            if sum(len(other.lines()) for other in lists) > room:
                entry.shown = entry.limit = entry.shown - 1


def _totals(run: Run, width: int) -> list[str]:
    if not run.cases:
        return [headline(run)] if run.items or not run.guard_ran else []
    title = headline(run)
    table = [(title, *MODE_NAMES.values(), "")]
    table += [(f"  {total.verdict}", *total.counts, MEANINGS[total.verdict]) for total in totals(run)]
    first = max(len(row[0]) for row in table)
    lines = [f"{label:<{first}} {normal:>7} {optimized:>10}" for label, normal, optimized, _ in table]
    explained = [f"{line}  {row[-1]}".rstrip() for line, row in zip(lines, table, strict=True)]
    return explained if max(map(len, explained)) <= width else lines


def _row(row: Row, digits: int, width: int, with_example: bool) -> list[str]:
    margin = "  " + (f"{f'{row.cases:,}' if row.cases else '':>{digits}}  " if digits else "")
    indent = " " * (len(margin) + 2)
    whole = printable(margin + ": ".join(part for part in (row.place, row.text) if part))
    if _columns(whole) <= width:
        lines = [whole]
    elif _columns(margin + printable(row.place)) < width // 2:
        first = _head(whole, width + 1).rpartition(" ")[0]
        first = first if len(first) > width // 2 else _head(whole, width)
        lines = [first, _fit(indent + whole[len(first) :].lstrip(), width)]
    else:
        lines = [margin + _fit_place(row.place, width - len(margin))]
        lines += [_fit(indent + row.text, width)] if row.text else []
    if with_example and row.example:
        lines.append(_fit(f"{indent}e.g. {row.example.family}: {row.example.description}", width))
    return lines


def _steps(steps: Sequence[Step], width: int) -> list[str]:
    return [line for step in steps for line in (_fit(f"{step.purpose}:", width), f"  {printable(step.command)}")]


def _fit(text: str, width: int) -> str:
    text = printable(text)
    return text if _columns(text) <= width else _head(text, width - len(ELLIPSIS)) + ELLIPSIS


def _fit_place(place: str, width: int) -> str:
    """A path keeps its end, which has the file and the line."""
    return _fit(printable(place)[::-1], width)[::-1]


def _head(text: str, width: int) -> str:
    text = text[:width]
    while _columns(text) > width:
        text = text[:-1]
    return text


def _columns(text: str) -> int:
    return len(text) if text.isascii() else sum(1 + (unicodedata.east_asian_width(c) in "WF") for c in text)
