"""The summary at the end of a run, as lines for the terminal."""

import textwrap

from pytest_ckptguard.reports.causes import MEANINGS
from pytest_ckptguard.reports.commands import Step, again, next_steps
from pytest_ckptguard.reports.sections import Section, headline, sections, totals
from pytest_ckptguard.reports.text import MODE_NAMES, printable
from pytest_ckptguard.results import Run

MIN_WIDTH = 40
MAX_ROW_LINES = 5  # the reason why nothing was judged ends with its remedy


def summary_lines(run: Run, width: int) -> list[str]:
    """Plain lines, with the first rows of each section. Text is wrapped at ``width``, but no command or path is."""
    width = max(width, MIN_WIDTH)
    lines = _totals(run, width)
    shown = [section for section in sections(run) if section.terminal_rows]
    for section in shown:
        lines += ["", *_section(section, width)]
    steps = next_steps(run)
    if any(sum(not row.known for row in section.rows) > section.terminal_rows for section in shown):
        steps.append(Step("See everything on one page", again(run, "--ckptguard-report=ckptguard.html")))
    if steps:
        lines.append("")
    for step in steps:
        lines += [f"{step.purpose}:", f"  {printable(step.command)}"]
    return lines if lines[0] else lines[1:]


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


def _section(section: Section, width: int) -> list[str]:
    new = [row for row in section.rows if not row.known]
    rows = new[: section.terminal_rows]
    more = f" ({len(rows)} of {len(new):,} shown)" if len(rows) < len(new) else ""
    lines = [section.title + more + (":" if rows else "")]
    digits = max((len(row.amount) for row in rows), default=0)
    for row in rows:
        margin = f"  {row.amount:>{digits}}  " if digits else "  "
        lines += _wrapped(margin, ": ".join(filter(None, (row.place, row.text))), width)
        lines += _wrapped(" " * (len(margin) + 2), row.detail, width)
    return lines


def _wrapped(margin: str, text: str, width: int) -> list[str]:
    wrapper = textwrap.TextWrapper(width, margin, " " * (len(margin) + 2), max_lines=MAX_ROW_LINES, placeholder=" ...")
    wrapper.break_long_words = wrapper.break_on_hyphens = False
    return wrapper.wrap(printable(text))
