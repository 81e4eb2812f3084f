"""Turn a worker's test reports into messages, and those into reports of the parent's items."""

import time
from typing import Any, Literal

import pytest

from pytest_ckptguard.support import pytest_internals
from pytest_ckptguard.workers.protocol import messages

MAX_SECTION = 1 << 20
_PLAIN = (str, int, float, bool, type(None))


def bare_report(when: messages.Phase, failure: str | None = None, duration: float = 0) -> pytest.TestReport:
    """Make a report that comes from no test. The parent gives it the item's id and place."""
    now = time.time()
    outcome: Literal["failed", "passed"] = "failed" if failure else "passed"
    return pytest.TestReport("", ("", None, ""), {}, outcome, failure, when, (), duration, now - duration, now)


_USUAL_FIELDS = vars(bare_report("call")).keys()


def as_message(report: pytest.TestReport, config: pytest.Config) -> messages.Report | messages.Passed:
    """Reduce a report to built-in values, so that reading it imports and runs nothing in the parent."""
    pytest_internals.fail_for_subtests(report, config)
    if report.passed and not (report.sections or report.user_properties) and vars(report).keys() == _USUAL_FIELDS:
        return messages.Passed(report.when, report.duration, report.start, report.stop)
    data: dict[str, Any] = config.hook.pytest_report_to_serializable(config=config, report=report)
    data["sections"] = [(title, _shortened(text)) for title, text in data.get("sections", ())]
    return messages.Report(_plain(data))


def as_report(message: messages.Report | messages.Passed, item: pytest.Item) -> pytest.TestReport:
    """Make a report of ``item`` from a message. The worker's own item may have another id."""
    keywords: dict[str, Literal[1]] = dict.fromkeys(item.keywords, 1)
    if isinstance(message, messages.Passed):
        when, duration, start, stop = message
        nodeid = pytest_internals.id_for_reports(item)
        return pytest.TestReport(nodeid, item.location, keywords, "passed", None, when, (), duration, start, stop)
    identity = {"nodeid": item.nodeid, "location": item.location, "keywords": message.data["keywords"] or keywords}
    return pytest_internals.report_from(message.data | identity, item.config)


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
