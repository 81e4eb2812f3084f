"""Run a checkpoint item: hand its cases to the engine, with the test's body as the loader."""

import builtins
import pkgutil
import tempfile
import unittest
from collections.abc import Callable, Generator, Sequence
from contextlib import AbstractContextManager
from functools import cache, cached_property, partial
from inspect import iscoroutine, iscoroutinefunction
from itertools import chain
from pathlib import Path
from typing import Any, Protocol

import pytest

from pytest_ckptguard import pytest_internals
from pytest_ckptguard.collection.item_spec import CHECKPOINT, CheckpointItemSpec, ErrorName, function_of, spec_of
from pytest_ckptguard.collection.run_config import RunConfig
from pytest_ckptguard.collection.twins import mode_of
from pytest_ckptguard.engine.keep import keep_case
from pytest_ckptguard.engine.loads import LoadMonitor, Loads, NotJudged
from pytest_ckptguard.engine.outcome import Outcome
from pytest_ckptguard.engine.runner import CaseRunner, FormNotTaken, JudgedCase
from pytest_ckptguard.errors import HOW_TO_SKIP, CkptguardError, SettingsError
from pytest_ckptguard.faults.case import Case, Plan
from pytest_ckptguard.faults.catalogue import plan
from pytest_ckptguard.faults.groups import VALID_GROUP
from pytest_ckptguard.faults.own import plan_own
from pytest_ckptguard.patterns import matches
from pytest_ckptguard.protocol.messages import Conclusion, Findings
from pytest_ckptguard.results import NORMAL, CaseResult
from pytest_ckptguard.scratch import remove_tree
from pytest_ckptguard.settings.values import Settings
from pytest_ckptguard.workspace import CaseWorkspace

_SKIPS = (pytest.skip.Exception, pytest.xfail.Exception, unittest.SkipTest)
_MAX_MESSAGE = 1000


class Supervisor(Protocol):
    """Watches an item's loads and decides how it ends: the parent, through a worker or, for a debugger, directly."""

    scratch: Path | None

    def monitor(self, settings: Settings) -> AbstractContextManager[LoadMonitor]: ...

    def recorded_cases(self, item: pytest.Item) -> Sequence[str]: ...

    def conclude(self, item: pytest.Item, findings: Findings) -> Conclusion: ...


class CheckpointItemRunner:
    """The hooks that call a marked test once for each case. It keeps one family's workspace at a time."""

    def __init__(self, run: RunConfig, supervisor: Supervisor) -> None:
        self._run = run
        self._supervisor = supervisor
        self._async_results: list[object] = []
        self._workspace: CaseWorkspace | None = None
        self._probes: dict[tuple[str, str], dict[str, Outcome]] = {}  # by test and family, for the current workspace

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None]:
        """Catch the result of an async body, which a plugin that runs it in its own loop would drop."""
        if not (spec_of(item) and isinstance(item, pytest.Function) and iscoroutinefunction(item.obj)):
            return (yield)
        body = item.obj

        async def keeping_the_result(**arguments: Any) -> None:
            self._async_results.append(await body(**arguments))

        item.obj = keeping_the_result
        try:
            return (yield)
        finally:
            item.obj = body

    # A wrapper, so that no plugin for async tests can call the body first, with the spec in place of a path.
    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_pyfunc_call(self, pyfuncitem: pytest.Function) -> Generator[None, object, object]:
        spec, body = spec_of(pyfuncitem), pyfuncitem.obj
        if spec is None:
            return (yield)
        pyfuncitem.obj = lambda **arguments: self._test(pyfuncitem, spec, partial(self._call, body, arguments))
        try:
            return (yield)
        finally:
            pyfuncitem.obj = body

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        if spec_of(item) and call.excinfo and type(error := call.excinfo.value) is pytest.fail.Exception:
            # Only the message is shown, and pytest would look at the source file of each frame first.
            # The last frame is pytest.fail's own, which is hidden, so its caller's stays too.
            while (step := error.__traceback__) and step.tb_next and step.tb_next.tb_next:
                error.__traceback__ = step.tb_next
            call.excinfo = pytest.ExceptionInfo.from_exception(error)
        return (yield)

    @pytest.hookimpl(tryfirst=True, optionalhook=True)
    def pytest_timeout_set_timer(self, item: pytest.Item) -> bool | None:
        """Switch off pytest-timeout. Each case has its own limit, and one for the item would strike at random."""
        return True if spec_of(item) else None

    @cached_property
    def _scratch(self) -> Path:
        folder = Path(tempfile.mkdtemp(prefix="ckptguard-", dir=self._supervisor.scratch)).resolve()
        self._run.config.add_cleanup(lambda: remove_tree(folder))
        return folder

    def _call(self, body: Any, arguments: dict[str, Any], path: Path) -> object:
        result = body(**arguments | {CHECKPOINT: path})
        if iscoroutine(result):
            import asyncio

            result = asyncio.run(result)
        return self._async_results.pop() if self._async_results else result

    def _test(self, item: pytest.Function, spec: CheckpointItemSpec, body: Callable[[Path], object]) -> None:
        __tracebackhide__ = True
        try:
            with self._supervisor.monitor(self._run.settings) as monitor:
                workspace = self._workspace_for(item, spec.family)
                refusals = tuple(map(_exception_class, spec.errors))
                stops = (KeyboardInterrupt, pytest.exit.Exception)
                loads = Loads(body, workspace, self._scratch, self._run.project, refusals, monitor, _SKIPS, stops)
                findings = self._examine(item, spec, loads)
        except CkptguardError as error:
            conclusion = Conclusion("failed", str(error))
        else:
            conclusion = self._supervisor.conclude(item, findings)
        for case in conclusion.new_gaps:
            if case in loads.errors:
                raise loads.errors[case]  # so that --pdb stops in the loader
        _end_as_concluded(item, conclusion)

    def _examine(self, item: pytest.Function, spec: CheckpointItemSpec, loads: Loads) -> Findings:
        run, workspace = self._run, loads.workspace
        if spec.is_fixture:
            planned = plan_own(workspace, spec.group, pytest_internals.fixture_value(item, spec.group))
        else:
            planned = plan(workspace, spec.group, run.exhaustive)
        cases, why_no_case = self._choose(planned, spec)
        trace = None
        if cases and run.traces_checks and mode_of(item) == NORMAL:
            from pytest_ckptguard.engine.check_coverage import LoadTrace

            trace = LoadTrace(run.project)
            loads.trace = lambda case: trace.during(case is not None and case.group != VALID_GROUP)

        function = function_of(item, spec, run.settings.root)
        runner = CaseRunner(loads, planned, self._probes.setdefault((function, spec.family), {}))
        try:
            judged = runner.run(cases) if cases else []
        except FormNotTaken as reason:
            judged, why_no_case = [], str(reason)
        if not judged and not run.case_patterns:
            self._require_other_cases(workspace, spec, why_no_case)

        tested = {case.id for case in planned.cases}
        every_id = cache(partial(self._every_id, workspace, planned, spec))
        recorded = self._supervisor.recorded_cases(item)
        ignore = run.settings.ignore_for(spec.family)
        findings = Findings(
            cases=[self._result(item, spec, function, each) for each in judged],
            why_no_case=why_no_case,
            untested=[case for case in recorded if case not in tested and case in every_id()],
            ignored=[pattern for pattern in ignore if any(matches(pattern, case) for case in every_id())],
            chosen_by=[pattern for pattern in run.case_patterns if any(matches(pattern, j.case.id) for j in judged)],
        )
        if trace:
            raised_at = (place for each in judged if each.verdict != "refused" for place in each.outcome.raised_at)
            fired, undeclared = trace.finish(raised_at, item.path)
            findings = findings._replace(fired=fired, undeclared=undeclared)
        return findings

    def _workspace_for(self, item: pytest.Function, family: str) -> CaseWorkspace:
        try:
            valid = pytest_internals.fixture_value(item, "valid_checkpoint")
        except _SKIPS as skip:
            raise NotJudged(f"the family {family!r} has no valid checkpoint ({skip}). {HOW_TO_SKIP}") from None
        if self._workspace is None or not self._workspace.is_copy_of(valid):
            self._workspace, self._probes = None, {}
            folder = self._scratch / "valid"
            remove_tree(folder)
            folder.mkdir(exist_ok=True)
            self._workspace = CaseWorkspace.of(valid, Path(tempfile.mkdtemp(dir=folder)), self._run.settings.size_limit)
        return self._workspace

    def _choose(self, planned: Plan, spec: CheckpointItemSpec) -> tuple[Sequence[Case], str]:
        """Return the cases to run, and the reason if there is none."""
        if not planned.cases:
            return (), planned.why_empty
        cases = self._not_ignored(planned, spec)
        if not cases:
            return (), "`ignore` takes out every case"
        if self._run.case_patterns:
            cases = [case for case in cases if any(matches(pattern, case.id) for pattern in self._run.case_patterns)]
        return cases, "" if cases else "no case matches --ckptguard-case"

    def _not_ignored(self, planned: Plan, spec: CheckpointItemSpec) -> list[Case]:
        patterns = self._run.settings.ignore_for(spec.family)
        return [case for case in planned.cases if not any(matches(pattern, case.id) for pattern in patterns)]

    def _every_id(self, workspace: CaseWorkspace, planned: Plan, spec: CheckpointItemSpec) -> set[str]:
        """Return the ids of an exhaustive run, for which an `ignore` pattern or a baseline entry may be meant."""
        if not self._run.exhaustive and not spec.is_fixture and spec.group.startswith("tensor-"):
            planned = plan(workspace, spec.group, exhaustive=True)
        return {case.id for case in planned.cases}

    def _require_other_cases(self, workspace: CaseWorkspace, spec: CheckpointItemSpec, why_no_case: str) -> None:
        others = (plan(workspace, group, self._run.exhaustive) for group in spec.other_groups)
        own = (plan_own(workspace, name, workspace.layout.path) for name in spec.other_fixtures)  # for their ids alone
        if not any(self._not_ignored(other, spec) for other in chain(own, others)):
            raise NotJudged(f"the family {spec.family!r} has no case at all in this test: {why_no_case}")

    def _result(self, item: pytest.Item, spec: CheckpointItemSpec, function: str, judged: JudgedCase) -> CaseResult:
        case, outcome, verdict = judged
        is_gap = verdict in self._run.settings.fail_on
        kept = None
        if is_gap and self._run.keep_folder and verdict != "skipped":
            kept = str(keep_case(case, self._run.keep_folder, (function, spec.family, mode_of(item)), self._scratch))
        return CaseResult(
            test=item.nodeid,
            family=spec.family,
            group=spec.group,
            case=case.id,
            mode=mode_of(item),
            verdict=verdict,
            description=case.description,
            subject=case.role or f"{case.group}/{case.fault}",
            error=outcome.error.name if outcome.error else None,
            message=outcome.error.message[:_MAX_MESSAGE] if outcome.error else None,
            site=outcome.site,
            detail=outcome.detail,
            gap=is_gap,
            kept=kept,
        )


def _end_as_concluded(item: pytest.Function, conclusion: Conclusion) -> None:
    has_subtests = pytest_internals.fixtures_named(item, "subtests") and not item.config.getoption("usepdb", False)
    for title, text in conclusion.subtests:
        if has_subtests:
            with pytest_internals.fixture_value(item, "subtests").test(title):
                pytest.fail(text, pytrace=False)
        else:
            item.add_report_section("call", title, text)
    if conclusion.outcome == "failed":
        pytest.fail(conclusion.reason, pytrace=False)
    if conclusion.outcome == "xfailed":
        raise pytest.xfail.Exception(conclusion.reason, False)
    if conclusion.outcome == "skipped":
        pytest.skip(conclusion.reason)


def _exception_class(name: ErrorName) -> type[BaseException]:
    if not isinstance(name, str):
        return name
    try:
        found = pkgutil.resolve_name(name) if "." in name else getattr(builtins, name)
    except Exception as error:
        raise SettingsError(f"`errors` has {name!r}, which cannot be imported: {error}") from None
    if not (isinstance(found, type) and issubclass(found, BaseException)):
        raise SettingsError(f"`errors` has {name!r}, which is no exception class")
    return found
