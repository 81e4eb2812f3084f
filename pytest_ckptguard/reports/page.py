"""The HTML report: one file that needs no network."""

from collections.abc import Hashable, Sequence
from typing import Any

import jinja2

from pytest_ckptguard.reports.cases import case_key
from pytest_ckptguard.reports.causes import MEANINGS, REMEDIES, mode_differences
from pytest_ckptguard.reports.commands import next_steps, rerun
from pytest_ckptguard.reports.heatmap import heat_map
from pytest_ckptguard.reports.rows import Section
from pytest_ckptguard.reports.sections import sections
from pytest_ckptguard.reports.text import MODE_NAMES, printable, what_the_loader_said
from pytest_ckptguard.reports.totals import headline, totals
from pytest_ckptguard.results import MODES, CaseResult, Run

MAX_MESSAGE = 1000


def render_page(run: Run) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("pytest_ckptguard.reports", "assets"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if isinstance(value, str) else value,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    lists = sections(run)
    return environment.get_template("page.html").render(
        headline=headline(run),
        totals=totals(run),
        sections=lists,
        steps=next_steps(run),
        map=heat_map(run),
        modes=list(MODE_NAMES.values()),
        meanings=MEANINGS,
        data=_script_data(run, lists),
    )


class _Table:
    """Stores each value once. Most names, messages and outcomes recur in every family."""

    def __init__(self) -> None:
        self.positions: dict[Hashable, int] = {}

    def add(self, value: Hashable) -> int:
        return self.positions.setdefault(value, len(self.positions))


def _script_data(run: Run, lists: Sequence[Section]) -> dict[str, Any]:
    """The cases as rows of numbers, which ``page.js`` unpacks."""
    strings, outcomes = _Table(), _Table()

    def text(value: str | None) -> int:
        return strings.add(printable(value or ""))

    def outcome(case: CaseResult) -> int:
        said = what_the_loader_said(case, MAX_MESSAGE)
        return outcomes.add((text(case.verdict), text(said), text(case.site), text(case.kept), case.gap, case.known))

    differing = {case_key(pair.normal) for pair in mode_differences(run.cases)}
    rows: dict[tuple[str, str], list[Any]] = {}
    for case in run.cases:
        key = case_key(case)
        if key not in rows:
            names = (case.family, case.group, case.case, case.description)
            rows[key] = [*(0 for _ in MODES), int(key in differing), *map(text, names)]
        # The first half of a command is the same for a whole item, and the second for every family.
        test, flag, pattern = rerun(case, run).rpartition(" --ckptguard-case=")
        rows[key][MODES.index(case.mode)] = [outcome(case), text(test), text(flag + pattern)]
    positions = {key: position for position, key in enumerate(rows)}
    linked = (row for section in lists for row in section.rows if row.members)
    return {
        "modes": list(MODE_NAMES.values()),
        "remedies": REMEDIES,
        "strings": list(strings.positions),
        "outcomes": list(outcomes.positions),
        "cases": list(rows.values()),
        "places": [sorted({positions[case_key(case)] for case in row.members}) for row in linked],
    }
