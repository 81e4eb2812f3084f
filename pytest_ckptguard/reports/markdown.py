"""The Markdown report, sized for a CI job summary."""

import re
from collections.abc import Iterable, Iterator, Sequence

from pytest_ckptguard.reports.advice import Advice, Adviser
from pytest_ckptguard.reports.cases import distinct
from pytest_ckptguard.reports.causes import Cause, group_by_cause, things_to_do
from pytest_ckptguard.reports.commands import rerun
from pytest_ckptguard.reports.families import rank_families
from pytest_ckptguard.reports.harms import HARM_NAMES, harm_sentences
from pytest_ckptguard.reports.sections import Section, gaps_title, headline, sections, totals
from pytest_ckptguard.reports.words import MODE_NAMES, difference_of, example_in_words
from pytest_ckptguard.support.results import DEFAULT_FAMILY, Run
from pytest_ckptguard.support.text import counted, printable, shortened

# GitHub drops a job summary past 1 MiB. These limits keep the causes and the nine other tables under it.
MAX_CAUSES = 30
PLACES_BYTES = 8_000
TABLE_BYTES = 50_000
MAX_TEXT = 300
MAX_LONG_TEXT = 1000
OPEN_ROWS = 10  # the rest of a table is folded


def render_markdown(run: Run) -> str:
    causes = group_by_cause(run.cases)
    to_do = things_to_do(causes)
    lines = ["## ckptguard", "", f"{headline(run)}.", ""]
    adviser = Adviser(run)
    if to_do:
        lines += [*(f"- {sentence}" for sentence in harm_sentences(to_do)), ""]
    if causes:
        lines += [f"### {gaps_title(run, to_do)}", "", *_overview(causes, to_do)]
    for number, cause in enumerate(to_do[:MAX_CAUSES], 1):
        lines += _cause(number, cause, adviser.remedy(cause), run)
    advice = list(filter(None, (adviser.on_errors(to_do), *adviser.after_causes(to_do))))
    if advice:
        lines += ["### For all causes", "", *(line for each in advice for line in _advice(each))]
    if run.cases:
        counts = (_line([f"`{total.verdict}`", *total.counts, total.verdict.meaning]) for total in totals(run))
        lines += ["### Verdicts", "", _line(["verdict", *MODE_NAMES.values(), "meaning"]), "|---|--:|--:|---|"]
        lines += [*counts, "", *_families(run)]
    for section in sections(run):
        lines += _section(section)
    lines += _advice(adviser.next_command(to_do))
    return "\n".join(lines)


def _overview(causes: Sequence[Cause], to_do: Sequence[Cause]) -> Iterator[str]:
    """List the things to do, and after them the causes whose gaps are all known."""
    numbers = {cause.id: str(number) for number, cause in enumerate(to_do, 1)}
    known = {cause.id: distinct(case for case in cause.cases if case.known) for cause in causes}
    rows = [
        {
            "#": numbers.get(cause.id, ""),
            "harm": HARM_NAMES[cause.harm].lower(),
            "cause": _prose(cause.title),
            "cases": f"{cause.size:,}" if cause.id in numbers else "",
            "known": f"{known[cause.id]:,}" if known[cause.id] else "",
            "families": "" if cause.families == [DEFAULT_FAMILY] else f"{len(cause.families):,}",
        }
        for cause in (*to_do, *(cause for cause in causes if cause.id not in numbers))
    ]
    return _limited_table(rows, TABLE_BYTES, open_rows=MAX_CAUSES)


def _cause(number: int, cause: Cause, remedy: str, run: Run) -> Iterator[str]:
    example = cause.example()
    yield from (f"#### {number}. {_prose(cause.title)}", "", _prose(remedy), "")
    yield f"- Example: {_code(example_in_words(example), MAX_LONG_TEXT)}"
    difference = difference_of(example)
    if difference:
        yield f"- Difference: {_code(difference, MAX_LONG_TEXT)}"
    if cause.families != [DEFAULT_FAMILY]:
        yield f"- Families: {_code(', '.join(cause.families), MAX_LONG_TEXT)}"
    if len(command := rerun(example, run)) <= MAX_LONG_TEXT:
        yield f"- Rerun: {_code(command, MAX_LONG_TEXT)}"
    yield ""
    rows = [
        {"cases": f"{len(place.cases):,}", "where": _code(place.where), "what": _code(place.subjects)}
        for place in cause.places()
    ]
    yield from _limited_table(rows, PLACES_BYTES, open_rows=3)


def _families(run: Run) -> Iterator[str]:
    ranked = [family for family in rank_families(run) if family.cases]
    if len(ranked) > 1 and (ranked[0].new or ranked[0].known):
        rows = [
            {
                "family": _code(family.name),
                "gaps": f"{family.new:,}",
                "by harm": ", ".join(f"{count:,} {HARM_NAMES[harm].lower()}" for harm, count in family.harms.items()),
                "known": f"{family.known:,}" if family.known else "",
                "cases": f"{family.cases:,}",
            }
            for family in ranked
        ]
        yield from ("### Families, the worst first", "", *_limited_table(rows, TABLE_BYTES))


def _section(section: Section) -> Iterator[str]:
    rows = [
        {
            "where": _code(row.place),
            "what": _code(row.text, MAX_LONG_TEXT),
            "raised": _code(row.said),
            "detail": _code(row.detail, MAX_LONG_TEXT),
            "baseline": "known" if row.known else "",
        }
        for row in section.rows
    ]
    yield from (f"### {section.title}", "", *_limited_table(rows, TABLE_BYTES))


def _advice(advice: Advice | None) -> Iterator[str]:
    if advice and all(len(line) <= MAX_LONG_TEXT for line in advice.lines):
        yield from (_prose(advice.text), "")
        if advice.lines:
            yield from (*(f"    {printable(line)}" for line in advice.lines), "")


def _limited_table(rows: Sequence[dict[str, str]], limit: int, open_rows: int = OPEN_ROWS) -> Iterator[str]:
    """Make a table of as many rows as ``limit`` bytes hold, and fold those past ``open_rows``."""
    kept, size = [], 0
    for row in rows:
        size += len(_line(row.values()).encode()) + 1
        if size > limit:
            break
        kept.append(row)
    yield from _table(kept[:open_rows])
    if folded := kept[open_rows:]:
        yield from (f"<details><summary>{len(folded):,} more</summary>", "", *_table(folded), "</details>", "")
    if left_out := len(rows) - len(kept):
        yield from (f"This leaves out {counted(left_out, 'row')}; the HTML and JSON reports have them all.", "")


def _table(rows: Sequence[dict[str, str]]) -> Iterator[str]:
    if rows:
        columns = [name for name in rows[0] if any(row[name] for row in rows)]
        is_number = {name: all(re.fullmatch(r"[\d,]*", row[name]) for row in rows) for name in columns}
        yield from (_line(columns), _line("--:" if is_number[name] else "---" for name in columns))
        yield from (_line(row[name] for name in columns) for row in rows)
        yield ""


def _line(cells: Iterable[str]) -> str:
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def _prose(text: str) -> str:
    """Keep our own sentence and its code spans. Any word with markup in it is a user's name, and becomes code."""
    words = re.findall(r"\(?`[^`]+`[).,:]*(?!\S)|\S+", printable(shortened(text, MAX_LONG_TEXT)))
    plain = re.compile(r"\(?`[^`]+`[).,:]*|\(?-?[^\W_]+(['_-][^\W_]+)*[).,:;]*")
    return " ".join(word if plain.fullmatch(word) else _code(word) for word in words)


def _code(text: str, limit: int = MAX_TEXT) -> str:
    """Make a code span, the one place where GitHub makes no link, mention, formula or emoji of a name."""
    if not text:
        return ""
    text = printable(shortened(text, limit))
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    padding = " " if "`" in text else ""
    return f"{fence}{padding}{text}{padding}{fence}"
