"""The summary at the end of a run, as lines for the terminal."""

import re
import textwrap
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pytest_ckptguard.reports.advice import Advice, Adviser
from pytest_ckptguard.reports.cases import grouped
from pytest_ckptguard.reports.causes import Cause, group_by_cause, things_to_do
from pytest_ckptguard.reports.commands import rerun
from pytest_ckptguard.reports.harms import harm_sentences
from pytest_ckptguard.reports.sections import Section, gaps_title, headline, sections, totals
from pytest_ckptguard.reports.words import MODE_NAMES, difference_of, example_in_words
from pytest_ckptguard.support.results import Run
from pytest_ckptguard.support.text import counted, printable, shortened
from pytest_ckptguard.support.verdicts import Harm

MIN_WIDTH = 40
MAX_LINES = 95  # with pytest's lines of progress, so that its header and footer bring a run to 120 at most
MAX_POOR_ERRORS = 3
MAX_PLACES = 3
MAX_DIFFERENCE = 400
MAX_TEXT_LINES = 5
MAX_REASON_LINES = 40  # where no case ran, the reason is all that there is to say


class _Detail(NamedTuple):
    """How much the summary says."""

    causes: int
    in_full: int  # the others get one line each
    rows: int  # of a section, unless it is essential
    is_terse: bool = False  # it has no table of verdicts and no lists of families, and wraps no row


# The summary takes the first of these that fits.
_DETAILS = (
    _Detail(20, 20, 15),
    _Detail(20, 20, 5),
    _Detail(20, 8, 3),
    _Detail(15, 5, 3),
    _Detail(12, 5, 2, is_terse=True),
    _Detail(12, 3, 1, is_terse=True),
    _Detail(12, 3, 0, is_terse=True),
    _Detail(6, 3, 0, is_terse=True),
)


def summary_lines(run: Run, width: int) -> list[str]:
    """Return the summary as plain lines. Prose is wrapped at ``width``; commands and a cause's fields are not."""
    summary = _Summary(run, max(width, MIN_WIDTH))
    failures = [item.reason or "" for item in run.items if item.outcome == "failed"]
    if run.run_command and not run.complete and not run.cases and len(failures) == 1:
        return summary.of_failed_start(failures[0])
    room = MAX_LINES - len(run.items) // (summary.width - len(" [100%]"))  # pytest has printed a letter for each item
    for detail in _DETAILS:
        lines = [printable(line) for block in summary.blocks(detail) if block for line in ("", *block)][1:]
        if len(lines) <= room or not run.cases:
            break
    return lines


class _Summary:
    """The parts of one run's summary, in any degree of detail."""

    def __init__(self, run: Run, width: int) -> None:
        self.width = width
        self._run = run
        self._adviser = Adviser(run)
        self._to_do = things_to_do(group_by_cause(run.cases))
        self._harms = harm_sentences(self._to_do)
        self._title = gaps_title(run, self._to_do)
        self._on_errors = self._adviser.on_errors(self._to_do)
        self._after_causes = self._adviser.after_causes(self._to_do)
        self._totals = _totals(run, width)
        self._sections = sections(run)
        self._next = self._adviser.next_command(self._to_do)

    def blocks(self, detail: _Detail) -> Iterator[list[str]]:
        if self._to_do:
            yield [line for sentence in self._harms for line in self._wrapped(sentence, hanging="  ")]
            yield [f"{self._title}.", *self._causes(detail)]
            yield [*(line for advice in self._after_causes for line in self._advice(advice)), *self._flags()]
            yield [] if detail.is_terse else self._totals
        else:
            yield from (self._totals, [self._title] if self._title else [])
        if detail.is_terse:
            opening = [headline(self._run)] if self._to_do else []
            yield [*opening, *(line for section in self._sections for line in self._section(section, detail))]
        else:
            yield from (self._section(section, detail) for section in self._sections)
        yield self._advice(self._next)

    def of_failed_start(self, reason: str) -> list[str]:
        """Give the error that stopped ``ckptguard run`` before its first case."""
        said = reason.splitlines()[:MAX_REASON_LINES]
        lines = [line for text in said for line in self._wrapped(text, most_lines=MAX_REASON_LINES)]
        return [*lines, "", "Not checked: every case, since the run stopped there"]

    def _causes(self, detail: _Detail) -> Iterator[str]:
        """List the grave causes, then the poor errors with one remedy for all, then what is only unchecked."""
        by_harm = grouped(enumerate(self._to_do, 1), lambda pair: pair[1].harm)
        poor, unchecked = by_harm.pop(Harm.WRONG_ERROR, []), by_harm.pop(Harm.UNCHECKED, [])
        grave = [pair for pairs in by_harm.values() for pair in pairs]
        for number, cause in grave[: detail.in_full]:
            yield from self._in_full(number, cause)
        yield from _in_brief(grave[detail.in_full :], detail.causes - detail.in_full)
        if poor:
            yield "Poor errors. Raise an error that names what is wrong:"
            yield from _in_brief(poor, MAX_POOR_ERRORS)
            yield f"    rerun {rerun(poor[0][1].example(), self._run)}"
        yield from self._advice(self._on_errors)
        for number, cause in unchecked:
            yield from self._in_full(number, cause)

    def _in_full(self, number: int, cause: Cause) -> Iterator[str]:
        example = cause.example()
        yield f"{number:>2}. {cause.title}: {cause.extent}"
        rows = {
            "e.g.": example_in_words(example),
            "diff": shortened(difference_of(example) or "", MAX_DIFFERENCE),
            "at": _places(cause, self.width * 2 // 3),
            "fix": self._adviser.fix(cause),
            "rerun": rerun(example, self._run),
        }
        yield from (f"    {label:<6}{text}" for label, text in rows.items() if text)

    def _flags(self) -> list[str]:
        if self._run.run_command:
            return ["--report=ckptguard.html lists every place and case."]
        return self._wrapped(
            "--ckptguard-report=ckptguard.html lists every place and case. "
            "--ckptguard-update-baseline records today's gaps, so that only new ones fail."
        )

    def _section(self, section: Section, detail: _Detail) -> list[str]:
        new = [row for row in section.rows if not row.known]
        rows = new[: section.terminal_rows if section.is_essential else min(section.terminal_rows, detail.rows)]
        more = f" ({len(rows)} of {len(new):,} shown)" if 0 < len(rows) < len(new) else ""
        lines = [section.title + more + (":" if rows else "")]
        most_lines = MAX_TEXT_LINES if self._run.cases else MAX_REASON_LINES
        for row in rows:
            text = ": ".join(filter(None, (row.place, row.text)))
            if detail.is_terse:
                lines.append(shortened(f"  {text}", most_lines * self.width))
            else:
                lines += self._wrapped(text, "  ", "  ", most_lines)
            if row.said:
                lines.append(f"    {row.said}")
            elif row.detail and not detail.is_terse:
                lines.append(shortened(f"    {row.detail}", self.width))
        return lines

    def _advice(self, advice: Advice | None) -> list[str]:
        return [*self._wrapped(advice.text), *(f"  {line}" for line in advice.lines)] if advice else []

    def _wrapped(self, text: str, margin: str = "", hanging: str = "", most_lines: int = MAX_TEXT_LINES) -> list[str]:
        return textwrap.wrap(
            printable(text),
            self.width,
            initial_indent=margin,
            subsequent_indent=margin + hanging,
            break_long_words=False,
            break_on_hyphens=False,
            max_lines=most_lines,
            placeholder=" ...",
        )


def _totals(run: Run, width: int) -> list[str]:
    if not run.cases:
        return [headline(run)] if run.items or not run.guard_ran else []
    verdicts = totals(run)
    table = [(headline(run), *MODE_NAMES.values()), *((f"  {total.verdict}", *total.counts) for total in verdicts)]
    first = max(len(row[0]) for row in table)
    title, *lines = (f"{label:<{first}} {normal:>7} {optimized:>10}" for label, normal, optimized in table)
    notes = [total.verdict.meaning for total in verdicts]
    if len(title) + 2 + max(map(len, notes)) > width:
        # "accepted" alone could pass for good news.
        notes = [total.gaps for total in verdicts]
    return [title, *(f"{line}  {note}".rstrip() for line, note in zip(lines, notes, strict=True))]


def _in_brief(numbered: Sequence[tuple[int, Cause]], limit: int) -> Iterator[str]:
    limit += len(numbered) == limit + 1  # the last one takes no more room than its count would
    for number, cause in numbered[:limit]:
        place = cause.example().where or cause.example().site
        yield f"{number:>2}. {cause.title}: {cause.extent}" + (f"; e.g. {_short(place)}" if place else "")
    if numbered[limit:]:
        yield f"    and {counted(len(numbered[limit:]), 'more cause')}"


def _short(place: str) -> str:
    """Leave out a long way to the installed packages, which would push the file and line off the screen."""
    return re.sub(r"^\.\./.{30,}(?=/(site|dist)-packages/)", "...", place)


def _places(cause: Cause, room: int) -> str:
    example = cause.example()
    first = example.where or example.site
    places = sorted((place.where for place in cause.places()), key=lambda where: where != first)
    shown = list(map(_short, places[:MAX_PLACES]))
    if len(", ".join(shown)) > room:
        shown = shown[:1]
    more = len(places) - len(shown)
    return ", ".join(shown) + (f" and {more:,} more" if more else "")
