"""Fail a marked test that would otherwise pass, or be skipped, without having checked anything."""

from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from pytest_ckptguard.checkpoints.items.item_spec import UNJUDGED, is_twin, spec_of
from pytest_ckptguard.errors import HOW_TO_SKIP
from pytest_ckptguard.optimized.twins import NEVER_TWINNED, can_run_optimized
from pytest_ckptguard.settings.run_config import RunConfig
from pytest_ckptguard.support import pytest_internals
from pytest_ckptguard.support.markers import CHECKPOINT_MARKERS
from pytest_ckptguard.support.text import printable


class Safeguards:
    """The hooks that look at twins and checkpoint items as they are set up."""

    def __init__(self, run: RunConfig, is_worker: bool) -> None:
        self._run = run
        self._is_worker = is_worker

    @pytest.hookimpl(tryfirst=True, specname="pytest_runtest_setup")
    def pytest_runtest_setup_in_parent(self, item: pytest.Item) -> None:
        spec = spec_of(item)
        if self._is_worker or self._run.lists_only or (spec and spec.skip):
            return
        if is_twin(item) and not can_run_optimized(item):
            pytest.skip(f"not run under python -O, where the checks of a {type(item).__name__} could be removed")
        if is_twin(item):
            pytest.fail("another plugin has taken over this twin, so it would not run under python -O", pytrace=False)
        if spec and not self._run.has_debugger:
            pytest.fail("another plugin has taken over this test, so its cases would not run", pytrace=False)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None]:
        mark = next((mark for mark in item.iter_markers() if mark.name in CHECKPOINT_MARKERS), None)
        if mark is None:
            return (yield)
        problem = (
            f"{mark.name} has no effect here, so no checkpoint was tested. Put it on a plain pytest function, "
            "class or module: not on a unittest class or a parameter, nor added after collection"
        )
        try:
            yield
            if spec_of(item):
                return None
        except pytest.skip.Exception as skip:
            if pytest_internals.has_empty_parameter_set(item):
                problem = f"the test has no case: it {skip}"
            elif pytest_internals.comes_from_fixture(skip):
                problem = f"a fixture skipped ({printable(str(skip))}), so nothing was checked. {HOW_TO_SKIP}"
            else:  # a mark or a hook, which the summary names under "Not checked"
                raise
        item.stash[UNJUDGED] = True
        pytest.fail(problem, pytrace=False)

    # The outermost wrapper, so that it sees what the xfail mark has made of the report.
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        """Let no xfail excuse a checkpoint item whose cases were not judged."""
        report = yield
        if hasattr(report, "wasxfail") and call.excinfo and spec_of(item):
            is_fixtures_failure = call.when == "setup" and pytest_internals.comes_from_fixture(call.excinfo.value)
            if is_fixtures_failure or item.stash.get(UNJUDGED, False):
                del report.wasxfail
                report.outcome = "failed"
        return report


class SkippedCheckpointTests(pytest.Item):
    """Stands, as a failing test, for the checkpoint tests of a module or folder that skipped while it was collected."""

    def __init__(self, *, reason: str, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.stash[NEVER_TWINNED] = True
        self._reason = reason

    def runtest(self) -> None:
        pytest.fail(
            f"{printable(self.path.name)} has checkpoint tests and was skipped as a whole ({printable(self._reason)}), "
            f"so nothing was checked. Install what it needs, or mark its tests with skipif. {HOW_TO_SKIP}",
            pytrace=False,
        )

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.name


def fail_skipped_tests(collector: pytest.Collector, report: pytest.CollectReport) -> None:
    """Turn the report of a skipped module or folder into one of a failing test."""
    reason = report.longrepr[2].removeprefix("Skipped: ") if isinstance(report.longrepr, tuple) else ""
    report.outcome, report.longrepr = "passed", None
    report.result = [SkippedCheckpointTests.from_parent(collector, name="checkpoint_tests", reason=reason)]
