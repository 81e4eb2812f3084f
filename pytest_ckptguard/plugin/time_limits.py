"""How long a worker may take, where pytest-timeout does not say."""

import pytest

from pytest_ckptguard.plugin.assignment import assignment_of
from pytest_ckptguard.results import TWIN_SUFFIX

# A test that is known to be slow is not called hung, even on a machine that has become much busier.
_SLOWDOWN = 10
# The first -O import of a large library compiles it again, and a fixture may build a checkpoint.
_SECONDS_TO_PREPARE = 30


class TimeLimits:
    def __init__(self, timeout: float, collection_seconds: float) -> None:
        self.to_start = timeout + _SECONDS_TO_PREPARE + _SLOWDOWN * collection_seconds
        self._timeout = timeout
        self._calls: dict[str, float] = {}
        self._longest_fixture = 0.0

    def note(self, report: pytest.TestReport) -> None:
        if report.nodeid.endswith(TWIN_SUFFIX):
            return
        if report.when == "call":
            self._calls[report.nodeid] = report.duration
        else:  # a twin may be the one that sets up what its original found ready
            self._longest_fixture = max(self._longest_fixture, report.duration)

    def for_each_phase(self, item: pytest.Item) -> float | None:
        if assignment_of(item):
            return self.to_start + _SLOWDOWN * self._longest_fixture
        mark = item.get_closest_marker("timeout")
        if mark and (mark.args[:1] or (mark.kwargs.get("timeout"),)) == (0,):
            return None
        original = self._calls.get(item.nodeid.removesuffix(TWIN_SUFFIX), 0)
        return self._timeout + _SLOWDOWN * (original + self._longest_fixture)
