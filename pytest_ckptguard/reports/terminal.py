"""The summary at the end of a run. It fits one screen, however much the run found."""

import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

from pytest_ckptguard.reports.causes import MEANINGS
from pytest_ckptguard.reports.commands import Step, again, next_steps
from pytest_ckptguard.reports.rows import Section
from pytest_ckptguard.reports.sections import sections
from pytest_ckptguard.reports.text import ELLIPSIS, MODE_NAMES, printable
from pytest_ckptguard.reports.totals import headline, totals
from pytest_ckptguard.results import Run

MAX_LINES = 46  # with its heading, the names of two reports and the last line of pytest, 50
MIN_WIDTH = 40
_MAX_ROW_LINES = 5  # the reason why nothing was judged ends with its remedy


def summary_lines(run: Run, width: int) -> list[str]:
    """At most ``MAX_LINES`` plain lines. All but the commands fit ``width``."""
    width = max(width, MIN_WIDTH)
    head = [_fit(line, width) for line in _totals(run, width)]
    lists = [_List(section, width) for section in sections(run) if section.terminal_rows != 0]
    steps = next_steps(run)
    report = Step("See everything on one page", again(run, "--ckptguard-report=ckptguard.html"))

    room = MAX_LINES - len(head) - len(_steps([*steps, report], width))
    _share_out(room, lists)
    for entry in lists:
        entry.offer_details()
    _share_out(room, lists)
    if any(entry.hidden for entry in lists):
        steps.append(report)
    lines = [*head, *(line for entry in lists for line in entry.lines()), *_steps(steps, width)]
    return lines if head else lines[1:]


class _Row(NamedTuple):
    """A row as text. It is laid out many times, and counting its cases is slow."""

    amount: str
    place: str
    text: str
    detail: str


class _List:
    """A section, of which a part is printed. Each stage prints a little more."""

    def __init__(self, section: Section, width: int) -> None:
        self.title = section.title
        new = [row for row in section.rows if not row.known]
        self.rows = [_Row(row.amount, row.place, row.text, row.detail) for row in new]
        self.width = width
        self.stage = 0
        most = min(len(self.rows), section.terminal_rows or MAX_LINES)
        first = int(bool(new and new[0].example))
        # How many rows are shown, and how many of those with their detail. One example comes before a second row.
        self.stages = [(0, 0), (min(most, 1), 0), *((shown, first) for shown in range(1, most + 1))]

    def offer_details(self) -> None:
        if not self.hidden:
            self.stages += [(len(self.rows), detailed + 1) for detailed in range(len(self.rows))]

    @property
    def hidden(self) -> int:
        return len(self.rows) - self.stages[self.stage][0]

    def lines(self) -> list[str]:
        shown, detailed = self.stages[self.stage]
        rows = [row if number < detailed else row._replace(detail="") for number, row in enumerate(self.rows[:shown])]
        more = f" ({shown} of {len(self.rows):,} shown)" if self.hidden else ""
        title = _fit(self.title, self.width - len(more) - 1) + more + (":" if rows else "")
        return ["", title, *_rows(rows, self.width)]


def _share_out(room: int, lists: Sequence[_List]) -> None:
    """Take each list to its next stage in turn, until the lines run out."""
    room -= sum(len(entry.lines()) for entry in lists)
    growing = list(lists)
    while growing := [entry for entry in growing if entry.stage + 1 < len(entry.stages)]:
        for entry in list(growing):
            before = len(entry.lines())
            entry.stage += 1
            if (added := len(entry.lines()) - before) <= room:
                room -= added
            else:
                entry.stage -= 1
                growing.remove(entry)


def _totals(run: Run, width: int) -> list[str]:
    if not run.cases:
        return [headline(run)] if run.items or not run.guard_ran else []
    verdicts = totals(run)
    table = [(headline(run), *MODE_NAMES.values()), *((f"  {total.verdict}", *total.counts) for total in verdicts)]
    first = max(len(row[0]) for row in table)
    title, *lines = (f"{label:<{first}} {normal:>7} {optimized:>10}" for label, normal, optimized in table)
    notes = [MEANINGS[total.verdict] for total in verdicts]
    if len(title) + 2 + max(map(len, notes)) > width:
        # "accepted" alone could pass for good news.
        notes = ["gaps" if total.gap else "" for total in verdicts]
    return [title, *(f"{line}  {note}".rstrip() for line, note in zip(lines, notes, strict=True))]


def _rows(rows: Sequence[_Row], width: int) -> list[str]:
    digits = max((len(row.amount) for row in rows), default=0)
    by_text: dict[str, list[_Row]] = {}
    for row in rows:
        by_text.setdefault(row.text, []).append(row)
    if 2 * len(by_text) > len(rows) or not all(row.place and row.text for row in rows):
        return [line for row in rows for line in _row(row, "  ", digits, width)]
    lines = []
    for text, alike in by_text.items():  # said once, above the places that share it
        lines += _wrapped(f"  {text}:", "  ", width)
        lines += [line for row in alike for line in _row(row._replace(text=""), "    ", digits, width)]
    return lines


def _row(row: _Row, margin: str, digits: int, width: int) -> list[str]:
    margin += f"{row.amount:>{digits}}  " if digits else ""
    indent = " " * (len(margin) + 2)
    whole = printable(margin + ": ".join(part for part in (row.place, row.text) if part))
    if _columns(whole) <= width or _columns(margin + printable(row.place)) < width // 2:
        lines = _wrapped(whole, indent, width, _MAX_ROW_LINES)
    else:
        lines = [margin + _fit_place(row.place, width - len(margin))]
        lines += [_fit(indent + row.text, width)] if row.text else []
    return lines + (_wrapped(indent + row.detail, indent + "  ", width) if row.detail else [])


def _wrapped(text: str, indent: str, width: int, most: int = 2) -> list[str]:
    """What ``most`` lines cannot hold is cut."""
    text = printable(text)
    if most == 1 or _columns(text) <= width:
        return [_fit(text, width)]
    first = _head(text, width + 1).rpartition(" ")[0]
    first = first if len(first) > width // 2 else _head(text, width)
    return [first, *_wrapped(indent + text[len(first) :].lstrip(), indent, width, most - 1)]


def _steps(steps: Sequence[Step], width: int) -> list[str]:
    lines = [line for step in steps for line in (_fit(f"{step.purpose}:", width), f"  {printable(step.command)}")]
    return ["", *lines] if lines else []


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
