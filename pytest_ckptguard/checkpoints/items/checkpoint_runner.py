"""Run a checkpoint item: make the test's body the loader of an Examination, and end the item as the parent says."""

import builtins
import pkgutil
import tempfile
import unittest
from collections.abc import Generator
from contextlib import AbstractContextManager
from functools import cached_property, partial
from inspect import iscoroutine, iscoroutinefunction
from pathlib import Path
from typing import Any, Protocol

import pytest

from pytest_ckptguard.checkpoints.engine.exceptions import ExceptionReader
from pytest_ckptguard.checkpoints.engine.loads import Loader, LoadMonitor, Loads, NotJudged, WrongOutput
from pytest_ckptguard.checkpoints.engine.runner import LoaderFacts
from pytest_ckptguard.checkpoints.items.examination import Examination
from pytest_ckptguard.checkpoints.items.findings import CheckpointRequest, Conclusion, Findings
from pytest_ckptguard.checkpoints.items.item_spec import (
    CHECKPOINT,
    TOKEN_IDS,
    UNJUDGED,
    CheckpointItemSpec,
    ErrorName,
    function_of,
    spec_of,
)
from pytest_ckptguard.checkpoints.model.outputs import Inputs
from pytest_ckptguard.checkpoints.workspace import CaseWorkspace
from pytest_ckptguard.errors import HOW_TO_SKIP, CkptguardError, SettingsError
from pytest_ckptguard.guard.project_code import project_code
from pytest_ckptguard.settings.run_config import RunConfig
from pytest_ckptguard.settings.values import Settings
from pytest_ckptguard.support import pytest_internals
from pytest_ckptguard.support.outputs import check_output_folder
from pytest_ckptguard.support.scratch import remove_tree
from pytest_ckptguard.support.text import printable_block

_SKIPS = (pytest.skip.Exception, pytest.xfail.Exception, unittest.SkipTest)
_STOPS = (KeyboardInterrupt, pytest.exit.Exception)


class Supervisor(Protocol):
    """Watches an item's loads and decides how it ends: the parent, through a worker or, for a debugger, directly."""

    scratch: Path | None

    def monitor(self, settings: Settings) -> AbstractContextManager[LoadMonitor]: ...

    def request_for(self, item: pytest.Item) -> CheckpointRequest: ...

    def conclude(self, item: pytest.Item, findings: Findings) -> Conclusion: ...


class CheckpointItemRunner:
    """The hooks that call a marked test once for each case. It keeps one family's workspace at a time."""

    def __init__(self, run: RunConfig, supervisor: Supervisor) -> None:
        self._run = run
        self._supervisor = supervisor
        self._async_results: list[object] = []
        self._workspace: CaseWorkspace | None = None
        # For the current workspace: by test, family, and whether other workers were loading meanwhile.
        self._facts: dict[tuple[str, str, bool], LoaderFacts] = {}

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

    def _call(self, body: Any, arguments: dict[str, Any], path: Path, *token_ids: list[int]) -> object:
        result = body(**arguments | dict(zip((CHECKPOINT, TOKEN_IDS), (path, *token_ids), strict=False)))
        if iscoroutine(result):
            import asyncio

            result = asyncio.run(result)
        return self._async_results.pop() if self._async_results else result

    def _test(self, item: pytest.Function, spec: CheckpointItemSpec, body: Loader) -> None:
        __tracebackhide__ = True
        settings = self._run.settings
        item.stash[UNJUDGED] = True
        try:
            with self._supervisor.monitor(settings) as monitor:
                valid = _valid_checkpoint(item, spec.family)
                if self._run.keep_folder and isinstance(valid, str | Path):  # a fixture's is not known sooner
                    check_output_folder(self._run.keep_folder, [Path(valid)], "--ckptguard-keep")
                workspace = self._workspace_for(valid)
                refusals = tuple(map(_exception_class, spec.errors))
                exceptions = ExceptionReader(project_code(self._run.settings), refusals, settings.strict_errors)
                loads = Loads(body, workspace, self._scratch, exceptions, monitor, _SKIPS, _STOPS)
                loads.token_ids = Inputs.for_model(workspace.layout).long[0] if spec.has_token_ids else None
                request = self._supervisor.request_for(item)
                key = (function_of(item, spec, settings.root), spec.family, bool(request.claims))
                facts = self._facts.setdefault(key, LoaderFacts(controls={} if self._run.jobs else None))
                is_in_checkpoint = isinstance(valid, str | Path) and settings.root.is_relative_to(Path(valid).resolve())
                project = None if is_in_checkpoint else settings.root
                findings = Examination(item, spec, self._run, loads, facts, project).findings(request)
        except WrongOutput as error:
            conclusion = self._supervisor.conclude(item, Findings(usage_error=printable_block(str(error), "")))
        except CkptguardError as error:
            conclusion = Conclusion("failed", printable_block(str(error), ""))
        else:
            item.stash[UNJUDGED] = False
            source = Path(valid).absolute() if isinstance(valid, str | Path) else None
            conclusion = self._supervisor.conclude(item, findings._replace(source=source))
        finally:
            if self._workspace:
                self._workspace.release()
        for case in conclusion.new_gaps:
            if case in loads.errors:
                raise loads.errors[case]  # so that --pdb stops in the loader
        _end_as_concluded(item, conclusion)

    def _workspace_for(self, valid: Any) -> CaseWorkspace:
        if self._workspace is None or not self._workspace.is_copy_of(valid):
            self._workspace, self._facts = None, {}
            folder = self._scratch / "valid"
            remove_tree(folder)
            folder.mkdir(exist_ok=True)
            settings, place = self._run.settings, Path(tempfile.mkdtemp(dir=folder))
            self._workspace = CaseWorkspace.of(valid, place, settings.size_limit)
        return self._workspace


def _valid_checkpoint(item: pytest.Function, family: str) -> Any:
    try:
        return pytest_internals.fixture_value(item, "valid_checkpoint")
    except _SKIPS as skip:
        raise NotJudged(f"the family {family!r} has no valid checkpoint ({skip}). {HOW_TO_SKIP}") from None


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
