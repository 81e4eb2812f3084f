"""The JSON report. Its keys are public: add to them, and never rename or drop one."""

import json
from collections.abc import Iterable

from pytest_ckptguard.results import Run

VERSION = 1


def render_json(run: Run) -> str:
    document = {
        "version": VERSION,
        "complete": run.complete,
        "items": _objects(run.items, "test mode outcome reason"),
        "guard": _objects(run.guard, "path line rule function known"),
        "cases": _objects(
            run.cases, "test family group case mode verdict error message site known description detail gap kept"
        ),
        "checks": _objects(run.checks, "path line fired"),
        "undeclared": _objects(run.undeclared, "path line"),
        "problems": list(run.problems),
    }
    return json.dumps(document, indent=1) + "\n"


def _objects(results: Iterable[object], keys: str) -> list[dict[str, object]]:
    """The keys are spelled out, so that a new field of a result does not become public by accident."""
    names = keys.split()
    return [{name: getattr(result, name) for name in names} for result in results]
