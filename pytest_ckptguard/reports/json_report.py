"""The JSON report. Its keys are public: add to them, and never rename or drop one."""

import json

from pytest_ckptguard.results import Run

VERSION = 1


def render_json(run: Run) -> str:
    document = {
        "version": VERSION,
        "complete": run.complete,
        "items": [
            {"test": item.test, "mode": item.mode, "outcome": item.outcome, "reason": item.reason} for item in run.items
        ],
        "guard": [
            {
                "path": found.path,
                "line": found.line,
                "rule": found.rule,
                "function": found.function,
                "known": found.known,
            }
            for found in run.guard
        ],
        "cases": [
            {
                "test": case.test,
                "family": case.family,
                "group": case.group,
                "case": case.case,
                "mode": case.mode,
                "verdict": case.verdict,
                "error": case.error,
                "message": case.message,
                "site": case.site,
                "known": case.known,
                "description": case.description,
                "detail": case.detail,
                "gap": case.gap,
                "kept": case.kept,
            }
            for case in run.cases
        ],
        "checks": [check._asdict() for check in run.checks],
        "undeclared": [location._asdict() for location in run.undeclared],
        "problems": list(run.problems),
    }
    return json.dumps(document, indent=1) + "\n"
