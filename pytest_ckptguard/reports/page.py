"""The HTML report: one file that needs no network."""

import re
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jinja2

from pytest_ckptguard.reports.advice import Advice, Adviser
from pytest_ckptguard.reports.cases import case_key, group_order, mode_differences
from pytest_ckptguard.reports.causes import Cause, group_by_cause, rank_of, things_to_do
from pytest_ckptguard.reports.commands import rerun
from pytest_ckptguard.reports.families import groups_of, rank_families
from pytest_ckptguard.reports.harms import HARM_NAMES, harm_sentences
from pytest_ckptguard.reports.one_family import runs_by_family
from pytest_ckptguard.reports.option_table import option_table
from pytest_ckptguard.reports.sections import Section, Total, gaps_title, headline, sections, totals
from pytest_ckptguard.reports.words import MODE_NAMES, what_it_is
from pytest_ckptguard.support.results import DEFAULT_FAMILY, MODES, CaseResult, Run
from pytest_ckptguard.support.text import printable, shortened
from pytest_ckptguard.support.verdicts import Verdict

MAX_MESSAGE = 1000


class _View(NamedTuple):
    """The parts of the page that are written once for the whole run, and once for each family."""

    headline: str
    harms: Sequence[str]
    advice: Sequence[Advice]
    totals: Sequence[Total]
    sections: Sequence[Section]

    @classmethod
    def of(cls, run: Run, causes: Sequence[Cause]) -> "_View":
        adviser, to_do = Adviser(run), things_to_do(causes)
        open_causes = to_do or causes  # the gaps of a baseline want mending too
        first = adviser.next_command(to_do)
        first = first and first._replace(text=first.text.replace("Next, ", "First, ", 1))
        advice = [first, adviser.on_errors(open_causes), *adviser.after_causes(open_causes)]
        return cls(headline(run), harm_sentences(to_do), list(filter(None, advice)), totals(run), sections(run))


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
    environment.filters["split_at_code"] = re.compile("`([^`]+)`").split
    causes = group_by_cause(run.cases)
    to_do = things_to_do(causes)
    whole = _View.of(run, causes)
    ranks = {cause.id: rank for rank, cause in enumerate(to_do)}
    causes.sort(key=lambda cause: ranks.get(cause.id, len(ranks)))
    families = rank_families(run)
    parts = runs_by_family(run) if len(families) > 1 else ()
    return environment.get_template("page.html").render(
        whole=whole,
        views={name: _View.of(part, group_by_cause(part.cases)) for name, part in parts},
        gaps_title=gaps_title(run, to_do),
        causes=causes,
        remedy=Adviser(run).remedy,
        families=families,
        groups=groups_of(run),
        options=option_table(run),
        modes=list(MODE_NAMES.values()),
        meanings={verdict: verdict.meaning for verdict in Verdict},
        harm_names=HARM_NAMES,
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
        said = shortened(": ".join(filter(None, (case.error, case.message))), MAX_MESSAGE)
        note = shortened(". ".join(dict.fromkeys(filter(None, (case.difference, case.detail)))), MAX_MESSAGE)
        harm, cause = Verdict(case.verdict).harm, cause_numbers.get(case)
        texts = (case.verdict, case.error, said, note, case.where or case.site, case.kept, harm and HARM_NAMES[harm])
        rank = None if cause is None else rank_of(case.verdict, causes[cause].defect)
        return outcomes.setdefault((*map(text, texts), cause, rank, int(case.known)), len(outcomes))

    differing = {case_key(normal) for normal, _ in mode_differences(run.cases)}
    rows: dict[tuple[str, str], list[Any]] = {}
    # Under xdist or a random order the results come in any order, and the page should not.
    for case in sorted(run.cases, key=lambda case: (group_order(case.group), case.family, case.test)):
        key = case_key(case)
        if key not in rows:
            names = (case.family, case.group, case.case, case.subject, what_it_is(case))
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
