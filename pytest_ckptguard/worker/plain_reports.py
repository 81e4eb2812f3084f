"""Test reports on their way from a worker to the parent."""

import time
from typing import Any, Literal

import pytest

from pytest_ckptguard import pytest_internals

Phase = Literal["setup", "call", "teardown"]
MAX_SECTION = 1 << 20
_PLAIN = (str, int, float, bool, type(None))


def bare_report(when: Phase, failure: str | None = None) -> pytest.TestReport:
    """A report that no test made. The parent gives it the item's id and place."""
    now = time.time()
    return pytest.TestReport(
        "", ("", None, ""), {}, "failed" if failure else "passed", failure, when, start=now, stop=now
    )


def plain_data(report: pytest.TestReport, config: pytest.Config) -> dict[str, Any]:
    """The report as built-in values, so that reading it imports and runs nothing in the parent."""
    pytest_internals.fail_for_subtests(report, config)
    data: dict[str, Any] = config.hook.pytest_report_to_serializable(config=config, report=report)
    data["sections"] = [(title, _shortened(text)) for title, text in data.get("sections", ())]
    return {name: value if type(value) in _PLAIN else _plain(value) for name, value in data.items()}


def _plain(value: Any) -> Any:
    if type(value) in _PLAIN or type(value) is bytes:
        return value
    if isinstance(value, dict):
        return {key if type(key) is str else _plain(key): _plain(member) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_plain, value))
    return str(value)


def _shortened(text: str) -> str:
    if len(text) <= MAX_SECTION:
        return text
    half = MAX_SECTION // 2
    return f"{text[:half]}\n[{len(text) - MAX_SECTION:,} characters left out]\n{text[-half:]}"
