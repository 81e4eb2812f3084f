"""The summary at the end of a run, as lines for the terminal."""

import textwrap
from collections.abc import Sequence

from pytest_ckptguard.reports.advice import Advice, first_remedies, next_command, reader_hint
from pytest_ckptguard.reports.causes import Cause, group_by_cause, things_to_do
from pytest_ckptguard.reports.commands import rerun
from pytest_ckptguard.reports.sections import Section, gaps_title, headline, sections, totals
from pytest_ckptguard.reports.words import MEANINGS, MODE_NAMES, example_in_words
from pytest_ckptguard.support.results import CaseResult, Run
from pytest_ckptguard.support.text import counted, printable, shortened

MIN_WIDTH = 40
MAX_CAUSES = 20
MAX_FULL_CAUSES = 14  # the smaller ones get their title and their command
MAX_PLACES = 3
MAX_EXAMPLE = 160
MAX_TEXT_LINES = 5
MAX_REASON_LINES = 40  # where no case ran, the reason is all that there is to say


def summary_lines(run: Run, width: int) -> list[str]:
    """Return the summary as plain lines. Prose is wrapped at ``width``; commands and a cause's fields are not."""
    width = max(width, MIN_WIDTH)
    to_do = things_to_do(group_by_cause(run.cases))
    blocks = [_totals(run, width), *_gaps(run, to_do, width)]
    most_lines = MAX_TEXT_LINES if run.cases else MAX_REASON_LINES
    blocks += [_section(section, width, most_lines) for section in sections(run)]
    blocks.append(_advice(next_command(run, to_do), width))
    lines = [printable(line) for block in blocks if block for line in ("", *block)]
    return lines[1:]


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


def _gaps(run: Run, to_do: Sequence[Cause], width: int) -> list[list[str]]:
    title = gaps_title(run, to_do)
    if not to_do:
        return [[title]] if title else []
    opening = [f"{title}."]
    for advice in (reader_hint(run), *first_remedies(run, to_do)):
        opening += _advice(advice, width)
    listed = []
    for number, cause in enumerate(to_do[:MAX_CAUSES], 1):
        listed += _cause(number, cause, run, width)
    if len(to_do) > MAX_CAUSES:
        listed.append(f"    and {counted(len(to_do) - MAX_CAUSES, 'smaller cause')}")
    if run.run_command:
        flags = "--report=ckptguard.html lists every place and case."
    else:
        flags = (
            "--ckptguard-report=ckptguard.html lists every place and case. "
            "--ckptguard-update-baseline records today's gaps, so that only new ones fail."
        )
    return [opening, [*listed, *_wrapped("", flags, width)]]


def _cause(number: int, cause: Cause, run: Run, width: int) -> list[str]:
    example = cause.example()
    lines = [f"{number:>2}. {cause.title}: {cause.extent}"]
    if number <= MAX_FULL_CAUSES:
        lines.append(f"    e.g.  {shortened(example_in_words(example), MAX_EXAMPLE)}")
        if places := _places(cause, example, width):
            lines.append(f"    at    {places}")
        lines.append(f"    fix   {cause.advice(run)}")
    return [*lines, f"    rerun {rerun(example, run)}"]


def _places(cause: Cause, example: CaseResult, width: int) -> str:
    first = example.where or example.site
    places = sorted((place.where for place in cause.places()), key=lambda where: where != first)
    shown = places[:MAX_PLACES]
    if len(", ".join(shown)) > width * 2 // 3:
        shown = shown[:1]
    more = len(places) - len(shown)
    return ", ".join(shown) + (f" and {more:,} more" if more else "")


def _section(section: Section, width: int, most_lines: int) -> list[str]:
    new = [row for row in section.rows if not row.known]
    rows = new[: section.terminal_rows]
    more = f" ({len(rows)} of {len(new):,} shown)" if len(rows) < len(new) else ""
    lines = [section.title + more + (":" if rows else "")]
    for row in rows:
        lines += _wrapped("  ", ": ".join(filter(None, (row.place, row.text))), width, "  ", most_lines)
        if row.detail:
            lines.append(shortened(f"    {row.detail}", width))
    return lines


def _advice(advice: Advice | None, width: int) -> list[str]:
    if advice is None:
        return []
    return [*_wrapped("", advice.text, width), *(f"  {line}" for line in advice.lines)]


def _wrapped(margin: str, text: str, width: int, hanging: str = "", most_lines: int = MAX_TEXT_LINES) -> list[str]:
    return textwrap.wrap(
        printable(text),
        width,
        initial_indent=margin,
        subsequent_indent=" " * len(margin) + hanging,
        break_long_words=False,
        break_on_hyphens=False,
        max_lines=most_lines,
        placeholder=" ...",
    )
