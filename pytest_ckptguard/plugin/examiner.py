"""Run one checkpoint item: choose its cases, load them, and turn what happened into findings."""

import builtins
import pkgutil
import tempfile
import unittest
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import pytest

from pytest_ckptguard import pytest_internals
from pytest_ckptguard.baseline import BaselineKey
from pytest_ckptguard.errors import HOW_TO_SKIP, SettingsError
from pytest_ckptguard.faults.case import Case, Plan
from pytest_ckptguard.faults.catalogue import plan
from pytest_ckptguard.faults.own import plan_own
from pytest_ckptguard.patterns import matches
from pytest_ckptguard.plugin.assignment import Assignment, ErrorName, assignment_of, scope_of
from pytest_ckptguard.plugin.state import State
from pytest_ckptguard.plugin.twins import mode_of
from pytest_ckptguard.results import NORMAL, CaseResult
from pytest_ckptguard.scratch import remove_tree
from pytest_ckptguard.verdicts import checks
from pytest_ckptguard.verdicts.item_findings import ItemFindings, against_baseline
from pytest_ckptguard.verdicts.judge import Judge
from pytest_ckptguard.verdicts.keep import keep_case
from pytest_ckptguard.verdicts.loads import Loads, NotJudged, Watch
from pytest_ckptguard.verdicts.outcome import Outcome
from pytest_ckptguard.verdicts.trial import FormNotTaken, Trial
from pytest_ckptguard.worker.load_watch import WorkerWatch
from pytest_ckptguard.workspace import CaseWorkspace

_SKIPS = (pytest.skip.Exception, pytest.xfail.Exception, unittest.SkipTest)


class Examination(NamedTuple):
    findings: ItemFindings
    why_no_case: str = ""
    error: BaseException | None = None  # under --pdb: what the loader raised in the first new gap


class Examiner:
    """Lives as long as its process, and keeps one family's copy at a time: items come family by family."""

    def __init__(self, state: State) -> None:
        self._state = state
        parent = state.worker.scratch if state.worker else None
        self._scratch = Path(tempfile.mkdtemp(prefix="cases-" if parent else "ckptguard-", dir=parent)).resolve()
        self._copy: CaseWorkspace | None = None
        self._probes: dict[tuple[str, str], dict[str, Outcome]] = {}  # by test and family, for the current copy

    def close(self) -> None:
        remove_tree(self._scratch)

    def examine(self, item: pytest.Function, body: Callable[[Path], object]) -> Examination:
        state, assignment = self._state, assignment_of(item)
        if assignment is None:
            raise NotJudged(f"{item.name} is no checkpoint item")
        scope = BaselineKey(*scope_of(item, assignment, state.settings, mode_of(item)))
        copy = self._copy_of(_valid_checkpoint(item, assignment.family))
        if assignment.is_fixture:
            planned = plan_own(copy, assignment.group, pytest_internals.fixture_value(item, assignment.group))
        else:
            planned = plan(copy, assignment.group, state.exhaustive)
        cases, why_no_case = self._choose(planned, assignment)

        trace = self._trace() if cases and state.traces_checks and scope.mode == NORMAL else None
        judge = Judge(state.project, [_resolve(name) for name in assignment.errors])
        settings = state.settings
        watch = WorkerWatch(state.worker, settings.timeout, settings.memory_limit) if state.worker else Watch()
        loads = Loads(
            body,
            copy,
            self._scratch,
            judge,
            watch,
            skips=_SKIPS,
            stops=(pytest.exit.Exception,),
            trace=trace.during if trace else nullcontext,
        )
        outcomes: list[tuple[Case, Outcome]] = []
        try:
            if cases:
                outcomes = Trial(loads, planned, self._probes.setdefault(scope[:2], {})).run(cases)
        except FormNotTaken as reason:
            why_no_case = str(reason)
        finally:
            watch.close()
            in_cases, in_any_load = trace.finish() if trace else ({}, {})
        if not outcomes and not state.case_patterns:
            self._require_other_cases(copy, assignment, why_no_case)

        results = [self._result(item, scope, case, outcome) for case, outcome in outcomes]
        every_id = cache(partial(self._every_id, copy, planned, assignment))
        findings = against_baseline(results, self._known(scope, planned, every_id), is_whole=not state.case_patterns)
        ignore = settings.ignore_for(assignment.family)
        findings = findings._replace(
            ignored=[each for each in ignore if any(matches(each, case) for case in every_id())],
            chosen_by=[each for each in state.case_patterns if any(matches(each, case.id) for case, _ in outcomes)],
        )
        if trace:
            raised_at = (
                place for case, outcome in outcomes if outcome.verdict != "refused" for place in outcome.raised_at
            )
            tests = {str(item.path), *(file for file in in_any_load if Path(file).name == "conftest.py")}
            outside = {file: lines for file, lines in in_any_load.items() if file not in tests}
            findings = findings._replace(
                fired=sorted(checks.fired_checks(state.project, in_cases, raised_at)),
                undeclared=sorted(checks.undeclared_asserts(state.project, outside)),
            )
        error = next(filter(None, map(loads.errors.get, findings.added)), None)
        return Examination(findings, why_no_case, error)

    def _copy_of(self, valid: Any) -> CaseWorkspace:
        if self._copy is None or not self._copy.is_copy_of(valid):
            self._copy, self._probes = None, {}
            folder = self._scratch / "valid"
            remove_tree(folder)
            folder.mkdir(exist_ok=True)
            self._copy = CaseWorkspace.of(valid, Path(tempfile.mkdtemp(dir=folder)), self._state.settings.size_limit)
        return self._copy

    def _choose(self, planned: Plan, assignment: Assignment) -> tuple[Sequence[Case], str]:
        if not planned.cases:
            return (), planned.why_empty
        cases = self._not_ignored(planned, assignment)
        if not cases:
            return (), "`ignore` takes out every case"
        if patterns := self._state.case_patterns:
            cases = [case for case in cases if any(matches(pattern, case.id) for pattern in patterns)]
        return cases, "" if cases else "no case matches --ckptguard-case"

    def _not_ignored(self, planned: Plan, assignment: Assignment) -> list[Case]:
        patterns = self._state.settings.ignore_for(assignment.family)
        return [case for case in planned.cases if not any(matches(pattern, case.id) for pattern in patterns)]

    def _every_id(self, copy: CaseWorkspace, planned: Plan, assignment: Assignment) -> set[str]:
        """With those of an exhaustive run, for which an `ignore` pattern or a baseline entry may be meant."""
        if not self._state.exhaustive and not assignment.is_fixture and assignment.group.startswith("tensor-"):
            planned = plan(copy, assignment.group, exhaustive=True)
        return {case.id for case in planned.cases}

    def _known(self, scope: BaselineKey, planned: Plan, every_id: Callable[[], set[str]]) -> dict[str, str]:
        """The baseline's gaps for this item, without those that only an exhaustive run tests."""
        tested = {case.id for case in planned.cases}
        known = self._state.baseline.gaps.get(scope, {})
        return {case: verdict for case, verdict in known.items() if case in tested or case not in every_id()}

    def _require_other_cases(self, copy: CaseWorkspace, assignment: Assignment, why_no_case: str) -> None:
        others = (plan(copy, group, self._state.exhaustive) for group in assignment.other_groups)
        own = (plan_own(copy, name, copy.layout.path) for name in assignment.other_fixtures)  # for their ids alone
        if not any(self._not_ignored(other, assignment) for other in chain(own, others)):
            raise NotJudged(f"the family {assignment.family!r} has no case at all in this test: {why_no_case}")

    def _trace(self) -> Any:
        from pytest_ckptguard.worker.load_trace import LoadTrace

        return LoadTrace(with_installed_code=self._state.project.is_installed)

    def _result(self, item: pytest.Item, scope: BaselineKey, case: Case, outcome: Outcome) -> CaseResult:
        is_gap = outcome.verdict in self._state.settings.fail_on
        kept = None
        if is_gap and self._state.keep_folder and outcome.verdict != "skipped":
            owner = (scope.function, scope.family, scope.mode)
            kept = str(keep_case(case, self._state.keep_folder, owner, self._scratch))
        return CaseResult(
            test=item.nodeid,
            family=scope.family,
            group=scope.group,
            case=case.id,
            mode=scope.mode,
            verdict=outcome.verdict,
            description=case.description,
            subject=case.role or f"{case.group}/{case.fault}",
            error=outcome.error,
            message=outcome.message,
            site=outcome.site,
            detail=outcome.detail,
            gap=is_gap,
            kept=kept,
        )


def _valid_checkpoint(item: pytest.Function, family: str) -> Any:
    try:
        return pytest_internals.fixture_value(item, "valid_checkpoint")
    except _SKIPS as skip:
        raise NotJudged(f"the family {family!r} has no valid checkpoint ({skip}). {HOW_TO_SKIP}") from None


def _resolve(name: ErrorName) -> type[BaseException]:
    if not isinstance(name, str):
        return name
    try:
        found = pkgutil.resolve_name(name) if "." in name else getattr(builtins, name)
    except Exception as error:
        raise SettingsError(f"`errors` has {name!r}, which cannot be imported: {error}") from None
    if not (isinstance(found, type) and issubclass(found, BaseException)):
        raise SettingsError(f"`errors` has {name!r}, which is no exception class")
    return found
