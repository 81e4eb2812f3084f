"""A plugin that says what a run of the tests left out, and in CI fails it for a skip that is not allowed."""

import re
from collections import defaultdict

import pytest
import tomlkit


def allowed_reasons(file, run):
    """The patterns of the reasons that ``file`` allows in this run of CI."""
    lists = tomlkit.parse(file.read_text("utf-8")).unwrap()
    if run not in lists:
        raise pytest.UsageError(f"ALLOWED_SKIPS is {run!r}, and {file} has only {', '.join(lists)}")
    return lists["everywhere"] + lists[run]


class SkipReport:
    def __init__(self, allowed):
        self._allowed = allowed  # None allows every skip
        self._skipped = defaultdict(set)  # the tests and whole files, by reason

    def pytest_runtest_logreport(self, report):
        if report.skipped and not hasattr(report, "wasxfail"):
            reason = report.longrepr[2].removeprefix("Skipped: ").partition(": No module named")[0]
            self._skipped[reason].add(report.nodeid)

    def pytest_collectreport(self, report):
        self.pytest_runtest_logreport(report)

    def pytest_sessionfinish(self, session):
        if session.exitstatus == pytest.ExitCode.OK and not all(map(self._is_allowed, self._skipped)):
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter):
        if not self._skipped:
            return
        terminalreporter.section("left out")
        for reason, names in sorted(self._skipped.items()):
            files = sum("::" not in name for name in names)
            counts = [
                f"{count} {noun}" for count, noun in [(len(names) - files, "test(s)"), (files, "file(s)")] if count
            ]
            terminalreporter.line(f"{' and '.join(counts)}: {reason}")
            if not self._is_allowed(reason):
                terminalreporter.line(
                    f"    ERROR: .ci/allowed-skips.toml does not allow this, as in {min(names)}", red=True
                )
        if self._allowed is None:
            terminalreporter.line("`bash .ci/run` installs every library and program, and runs all checks.")

    def _is_allowed(self, reason):
        return self._allowed is None or any(re.search(pattern, reason) for pattern in self._allowed)
