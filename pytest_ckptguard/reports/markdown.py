"""The Markdown report, sized for a CI job summary."""

import re
from collections.abc import Iterable, Iterator, Sequence

from pytest_ckptguard.reports.causes import MEANINGS, rerun
from pytest_ckptguard.reports.commands import next_steps
from pytest_ckptguard.reports.sections import Row, Section, headline, sections, totals
from pytest_ckptguard.reports.text import MODE_NAMES, printable, shortened
from pytest_ckptguard.results import Run

# GitHub drops a job summary past 1 MiB. A run has at most eight sections, so together they stay well under it.
SECTION_BYTES = 100_000
MAX_TEXT = 300
MAX_DETAIL = 1000
MAX_COMMAND = 2000
OPEN_ROWS = 10  # the rest of a section is folded


def render_markdown(run: Run) -> str:
    lines = ["## ckptguard", "", f"{headline(run)}.", ""]
    if run.cases:
        counts = (_line([f"`{total.verdict}`", *total.counts, MEANINGS[total.verdict]]) for total in totals(run))
        lines += [_line(["verdict", *MODE_NAMES.values(), "meaning"]), "|---|--:|--:|---|", *counts, ""]
    for section in sections(run):
        lines += _section(section, run)
    if steps := next_steps(run):
        lines += ["### Next", ""]
        for step in steps:
            if len(step.command) <= MAX_COMMAND:
                lines += [f"{step.purpose}:", "", f"    {printable(step.command)}", ""]
    return "\n".join(lines)


def _section(section: Section, run: Run) -> Iterator[str]:
    yield from (f"### {section.title}", "")
    rows, size = [], 0
    for row in section.rows:
        cells = _cells(row, run)
        size += len(_line(cells.values()).encode()) + 1
        if size > SECTION_BYTES:
            break
        rows.append(cells)
    yield from _table(rows[:OPEN_ROWS])
    if folded := rows[OPEN_ROWS:]:
        yield from (f"<details><summary>{len(folded):,} more</summary>", "", *_table(folded), "</details>", "")
    if left_out := len(section.rows) - len(rows):
        yield from (f"Another {left_out:,} are left out; the HTML and JSON reports have them all.", "")


def _cells(row: Row, run: Run) -> dict[str, str]:
    command = rerun(row.example, run) if row.example else ""
    return {
        "cases": row.amount,
        "where": _code(shortened(row.place, MAX_TEXT)),
        "what": _code(shortened(row.text, MAX_TEXT)),
        "detail": _code(shortened(row.detail, MAX_DETAIL)),
        "baseline": "known" if row.known else "",
        "rerun one": _code(command) if len(command) <= MAX_COMMAND else "",
    }


def _table(rows: Sequence[dict[str, str]]) -> Iterator[str]:
    if rows:
        columns = [name for name in rows[0] if any(row[name] for row in rows)]
        yield from (_line(columns), _line("--:" if name == "cases" else "---" for name in columns))
        yield from (_line(row[name] for name in columns) for row in rows)
        yield ""


def _line(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _code(text: str) -> str:
    """A code span, the one place where GitHub makes no link, mention, formula or emoji of a name."""
    if not text:
        return ""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    padding = " " if "`" in text else ""
    escaped = printable(text).replace("|", "\\|")
    return f"{fence}{padding}{escaped}{padding}{fence}"
