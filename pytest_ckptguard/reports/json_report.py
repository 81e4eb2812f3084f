"""The JSON report. Its keys are public: add to them, and never rename or drop one."""

import json

from pytest_ckptguard.reports.advice import Adviser
from pytest_ckptguard.reports.cases import distinct
from pytest_ckptguard.reports.causes import Cause, group_by_cause
from pytest_ckptguard.reports.commands import rerun
from pytest_ckptguard.reports.words import difference_of
from pytest_ckptguard.support.passwords import hide_passwords
from pytest_ckptguard.support.results import Run

VERSION = 1
_CASE_KEYS = "test family group case mode verdict error message site known description detail gap kept published_by"
_REFERENCE_FIRST = " Add a reference first (`ckptguard snapshot`), so that published models go on loading."


def render_json(run: Run) -> str:
    causes = group_by_cause(run.cases)
    cause_ids = {case: cause.id for cause in causes for case in cause.cases}
    adviser = Adviser(run)
    document = {
        "version": VERSION,
        "complete": run.complete,
        "causes": [_cause(cause, run, adviser) for cause in causes],
        "items": [_fields(item, "test mode outcome reason") for item in run.items],
        "guard": [_fields(finding, "path line rule function known") for finding in run.guard],
        "cases": [
            {
                **_fields(case, _CASE_KEYS),
                "cause": cause_ids.get(case),
                "where": case.where or case.site,
                "difference": difference_of(case),
            }
            for case in run.cases
        ],
        "parts": [_fields(part, "test family path cases reason") for part in run.parts],
        "checks": [_fields(check, "path line fired") for check in run.checks],
        "undeclared": [_fields(location, "path line") for location in run.undeclared],
        "problems": list(run.problems),
        "unchecked": list(run.unchecked),
    }
    return hide_passwords(json.dumps(document, indent=1)) + "\n"


def _cause(cause: Cause, run: Run, adviser: Adviser) -> dict[str, object]:
    return {
        **_fields(cause, "id title harm families error"),
        "remedy": adviser.remedy(cause) + (_REFERENCE_FIRST if adviser.needs_reference(cause) else ""),
        "cases": cause.size,
        "known": distinct(case for case in cause.cases if case.known),
        "places": [place.where for place in cause.places()],
        "example": cause.example().case,
        "rerun": rerun(cause.example(), run),
    }


def _fields(result: object, keys: str) -> dict[str, object]:
    """The keys are spelled out, so that a new field of a result does not become public by accident."""
    return {key: getattr(result, key) for key in keys.split()}
