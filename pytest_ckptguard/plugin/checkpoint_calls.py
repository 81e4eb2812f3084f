"""The hooks of checkpoint items, in whichever process runs them."""

from collections.abc import Generator
from inspect import iscoroutine, iscoroutinefunction
from typing import TYPE_CHECKING, Any

import pytest

from pytest_ckptguard.errors import CkptguardError
from pytest_ckptguard.plugin.assignment import CHECKPOINT, assignment_of
from pytest_ckptguard.plugin.state import State

if TYPE_CHECKING:
    from pytest_ckptguard.plugin.examiner import Examiner

FINDINGS = pytest.StashKey[str]()
FINDINGS_ATTRIBUTE = "ckptguard_findings"  # of a call report, which is all that reaches xdist's controller


class CheckpointCalls:
    def __init__(self, state: State) -> None:
        self._state = state
        self._examiner: Examiner | None = None
        self._async_results: list[object] = []

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None]:
        """A plugin that runs an async body in its own loop drops the result, so it is caught on the way."""
        if not (assignment_of(item) and isinstance(item, pytest.Function) and iscoroutinefunction(body := item.obj)):
            return (yield)

        async def keeping_the_result(**arguments: Any) -> None:
            self._async_results.append(await body(**arguments))

        item.obj = keeping_the_result
        try:
            return (yield)
        finally:
            item.obj = body

    # A wrapper, so that no plugin for async tests can call the body first, with the parameter in place of a path.
    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_pyfunc_call(self, pyfuncitem: pytest.Function) -> Generator[None, object, object]:
        if assignment_of(pyfuncitem) is None:
            return (yield)
        body = pyfuncitem.obj
        pyfuncitem.obj = lambda **arguments: self._examine(pyfuncitem, body, arguments)
        try:
            return (yield)
        finally:
            pyfuncitem.obj = body

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        if FINDINGS in item.stash and call.excinfo and type(error := call.excinfo.value) is pytest.fail.Exception:
            # Only the message is shown, and pytest would look at the source file of each frame first.
            # The last frame is pytest.fail's own, which is hidden, so its caller's stays too.
            while (step := error.__traceback__) and step.tb_next and step.tb_next.tb_next:
                error.__traceback__ = step.tb_next
            call.excinfo = pytest.ExceptionInfo.from_exception(error)
        report = yield
        if report.when == "call" and FINDINGS in item.stash:
            setattr(report, FINDINGS_ATTRIBUTE, item.stash[FINDINGS])
            del item.stash[FINDINGS]
        return report

    @pytest.hookimpl(tryfirst=True, optionalhook=True)
    def pytest_timeout_set_timer(self, item: pytest.Item) -> bool | None:
        """Each case has its own limit. One for the whole item would strike a case at random."""
        return True if assignment_of(item) else None

    def pytest_unconfigure(self) -> None:
        if self._examiner:
            self._examiner.close()

    def _examine(self, item: pytest.Function, body: Any, arguments: dict[str, Any]) -> None:
        __tracebackhide__ = True
        from pytest_ckptguard.plugin.examiner import Examiner
        from pytest_ckptguard.plugin.item_outcome import conclude

        self._examiner = self._examiner or Examiner(self._state)
        try:
            examination = self._examiner.examine(item, lambda path: self._call(body, arguments | {CHECKPOINT: path}))
        except CkptguardError as error:
            problem = str(error)
        else:
            item.stash[FINDINGS] = examination.findings.to_text()
            return conclude(examination, self._state)
        pytest.fail(problem, pytrace=False)

    def _call(self, body: Any, arguments: dict[str, Any]) -> object:
        result = body(**arguments)
        if iscoroutine(result):
            import asyncio

            result = asyncio.run(result)
        return self._async_results.pop() if self._async_results else result
