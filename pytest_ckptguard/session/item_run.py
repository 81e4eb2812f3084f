"""Have a worker run one item, and log its reports as if it had run here."""

import sys
import time
import warnings

import pytest

from pytest_ckptguard.checkpoints.items.findings import Conclusion, Findings
from pytest_ckptguard.session.conclusions import ItemConclusions
from pytest_ckptguard.session.progress import Progress
from pytest_ckptguard.session.task_run import TaskRun
from pytest_ckptguard.settings.run_config import RunConfig
from pytest_ckptguard.support import pytest_internals
from pytest_ckptguard.workers.parent.controller import WorkerController
from pytest_ckptguard.workers.parent.process import WorkerProcess
from pytest_ckptguard.workers.protocol import messages
from pytest_ckptguard.workers.protocol.messages import Phase
from pytest_ckptguard.workers.protocol.reports import as_message, as_report, bare_report


def log_bare_report(item: pytest.Item, when: Phase, failure: str | None = None, duration: float = 0) -> None:
    """Log a report of ``item`` that no worker has made."""
    message = as_message(bare_report(when, failure, duration), item.config)
    item.ihook.pytest_runtest_logreport(report=as_report(message, item))


class RemoteItemRun(TaskRun):
    """One item's run in a worker, whose reports, warnings and output are passed on to pytest."""

    def __init__(
        self,
        item: pytest.Item,
        worker: WorkerController,
        seconds: float | None,
        run: RunConfig,
        progress: Progress,
        conclusions: ItemConclusions,
    ) -> None:
        super().__init__(item, worker, seconds, run, progress)
        self._hooks = item.ihook
        self._conclusions = conclusions

    def _handle(self, process: WorkerProcess, message: object) -> None:
        is_lockstep_report = not process.pause and isinstance(message, messages.Passed | messages.Report)
        if not self._interruption and (message is None or is_lockstep_report or type(message) is messages.Done):
            self._pass_output_on(process)
        if isinstance(message, messages.Passed | messages.Report):
            self._log(as_report(message, self.item))
        elif isinstance(message, messages.Warned):
            self._warn(message)
        elif isinstance(message, messages.Done) and self._phase:
            self._fail(f"{self._worker.name} did not run this test to its end")
        else:
            super()._handle(process, message)

    def _conclude(self, findings: Findings) -> Conclusion:
        return self._conclusions.conclude(self.item, findings)

    def _log(self, report: pytest.TestReport) -> None:
        when, passed = report.when, report.passed
        if self._is_restarted and when == "setup" and passed:
            return
        self._progress.clear()
        self._hooks.pytest_runtest_logreport(report=report)
        if not pytest_internals.is_subtest(report):
            self._phase = None if when == "teardown" else "call" if when == "setup" and passed else "teardown"
            self._restart_clock()

    def _fail(self, text: str) -> None:
        self._progress.clear()
        duration = time.monotonic() - self._began if self._began else 0
        log_bare_report(self.item, self._phase or "teardown", text, duration)
        if self._phase in ("setup", "call"):
            log_bare_report(self.item, "teardown")

    def _warn(self, warned: messages.Warned) -> None:
        category = getattr(sys.modules.get(warned.category_module), warned.category_name, None)
        if not (isinstance(category, type) and issubclass(category, Warning)):
            category = type(warned.category_name, (Warning,), {"__module__": warned.category_module})
        message = warnings.WarningMessage(warned.text, category, warned.file, warned.line)
        self._hooks.pytest_warning_recorded.call_historic(
            kwargs={"warning_message": message, "when": "runtest", "nodeid": self.item.nodeid, "location": None}
        )

    @staticmethod
    def _pass_output_on(process: WorkerProcess) -> None:
        """Print what -s, live logs and ``capsys.disabled()`` let through."""
        if text := process.new_output():
            encoding = sys.stdout.encoding or "utf-8"
            print(text.encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)
