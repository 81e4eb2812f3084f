"""The HTML report: one file that needs no network."""

from collections.abc import Hashable, Sequence
from typing import Any

import jinja2

from pytest_ckptguard.reports.advice import first_remedies, next_command, reader_hint
from pytest_ckptguard.reports.cases import case_key, group_order, mode_differences
from pytest_ckptguard.reports.causes import Cause, group_by_cause, things_to_do
from pytest_ckptguard.reports.commands import rerun
from pytest_ckptguard.reports.families import groups_of, rank_families
from pytest_ckptguard.reports.sections import gaps_title, headline, sections, totals
from pytest_ckptguard.reports.words import MEANINGS, MODE_NAMES, what_the_loader_said
from pytest_ckptguard.support.results import DEFAULT_FAMILY, MODES, CaseResult, Run
from pytest_ckptguard.support.text import printable

MAX_MESSAGE = 1000


def render_page(run: Run) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("pytest_ckptguard.reports", "assets"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_printable_value,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    causes = group_by_cause(run.cases)
    to_do = things_to_do(causes)
    ranks = {cause.id: rank for rank, cause in enumerate(to_do)}
    causes.sort(key=lambda cause: ranks.get(cause.id, len(ranks)))
    return environment.get_template("page.html").render(
        run=run,
        headline=headline(run),
        gaps_title=gaps_title(run, to_do),
        advice=list(filter(None, [reader_hint(run), *first_remedies(run, to_do or causes)])),
        causes=causes,
        families=rank_families(run),
        groups=groups_of(run),
        totals=totals(run),
        sections=sections(run),
        next=next_command(run, to_do),
        modes=list(MODE_NAMES.values()),
        meanings=MEANINGS,
        data=_script_data(run, causes),
    )


def _printable_value(value: object) -> object:
    """Markup, which is a subclass of ``str``, is made of values that have been here before."""
    return printable(value) if type(value) is str else value


def _script_data(run: Run, causes: Sequence[Cause]) -> dict[str, Any]:
    """Pack the cases as rows of numbers, which ``page.js`` unpacks."""
    # Most names, messages and outcomes recur in every family, so each is stored once.
    strings: dict[str, int] = {}
    outcomes: dict[Hashable, int] = {}
    cause_numbers = {case: number for number, cause in enumerate(causes) for case in cause.cases}

    def text(value: str | None) -> int:
        return strings.setdefault(printable(value or ""), len(strings))

    def outcome(case: CaseResult) -> int:
        texts = (case.verdict, case.error, what_the_loader_said(case, MAX_MESSAGE), case.where or case.site, case.kept)
        return outcomes.setdefault((*map(text, texts), cause_numbers.get(case), int(case.known)), len(outcomes))

    differing = {case_key(normal) for normal, _ in mode_differences(run.cases)}
    rows: dict[tuple[str, str], list[Any]] = {}
    # Under xdist or a random order the results come in any order, and the page should not.
    for case in sorted(run.cases, key=lambda case: (group_order(case.group), case.family, case.test)):
        key = case_key(case)
        if key not in rows:
            names = (case.family, case.group, case.case, case.subject, case.description)
            rows[key] = [*(0 for _ in MODES), int(key in differing), *map(text, names)]
        # The first half of a command is the same for a whole item, and the second for every family.
        item, flag, pattern = rerun(case, run).rpartition("case=")
        rows[key][MODES.index(case.mode)] = [outcome(case), text(item + flag), text(pattern)]
    return {
        "modes": list(MODE_NAMES.values()),
        "defaultFamily": DEFAULT_FAMILY,
        "strings": list(strings),
        "outcomes": list(outcomes),
        "cases": list(rows.values()),
    }
