"""Have a worker run one item, and log its reports as if it had run here."""

import contextlib
import pickle
import sys
import time
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path

import pytest

from pytest_ckptguard.checkpoints.engine.outcome import CONTROL, Outcome
from pytest_ckptguard.checkpoints.items.findings import Findings
from pytest_ckptguard.checkpoints.items.item_spec import spec_of
from pytest_ckptguard.guard.project_code import project_code
from pytest_ckptguard.session.conclusions import ItemConclusions
from pytest_ckptguard.session.progress import Progress
from pytest_ckptguard.settings.run_config import RunConfig
from pytest_ckptguard.support import pytest_internals
from pytest_ckptguard.support.pytest_internals import parameters_of
from pytest_ckptguard.support.text import printable
from pytest_ckptguard.workers.parent.controller import POLL, WorkerController, WorkerUnavailable
from pytest_ckptguard.workers.parent.process import CrashReport, WorkerDied, WorkerProcess
from pytest_ckptguard.workers.protocol import messages
from pytest_ckptguard.workers.protocol.addresses import Address
from pytest_ckptguard.workers.protocol.messages import Phase
from pytest_ckptguard.workers.protocol.reports import as_message, as_report, bare_report

_MAX_OUTPUT = 300
_GRACE = 2  # seconds in which pytest-timeout can end the test itself, with its own report
_OVER_MEMORY = "passed `memory-limit` and was killed"
_OUTGROWN = "has kept too much memory from earlier loads"
_PHASE_WORDS = {"setup": "while it set up", "call": "during", "teardown": "while it tore down"}


def log_bare_report(item: pytest.Item, when: Phase, failure: str | None = None, duration: float = 0) -> None:
    """Log a report of ``item`` that no worker has made."""
    message = as_message(bare_report(when, failure, duration), item.config)
    item.ihook.pytest_runtest_logreport(report=as_report(message, item))


class Journal:
    """Reads the starts and ends of one task's loads, as the worker writes them."""

    def __init__(self, file: Path) -> None:
        self.load: messages.LoadBegins | None = None  # under way, as of the last look
        self._file = file
        self._position = 0
        self._unfinished = bytearray()
        self._records: list[bytes] = []

    def catch_up(self) -> bool:
        """Read on, and return whether a load has begun or ended since the last look."""
        try:
            with open(self._file, "rb") as file:
                file.seek(self._position)
                self._unfinished += file.read()
                self._position = file.tell()
        except OSError:  # no load yet, or a test that has none
            return False
        records = list(messages.take_whole(self._unfinished))
        if records:
            self._records += records
            last = messages.decode(records[-1])
            self.load = last if isinstance(last, messages.LoadBegins) else None
        return bool(records)

    def outcomes(self) -> dict[str, Outcome]:
        ended = (each for each in map(messages.decode, self._records) if isinstance(each, messages.LoadEnded))
        return {load.name: load.outcome for load in ended}


class RemoteItemRun:
    """One item's run in a worker.

    It passes on the worker's reports, and watches the time and memory of each load. When a load kills the worker, it
    notes that as the load's outcome, and a new worker goes on with the item after it.
    """

    def __init__(
        self,
        item: pytest.Item,
        worker: WorkerController,
        seconds: float | None,
        run: RunConfig,
        conclusions: ItemConclusions,
    ) -> None:
        """``seconds`` is the time for each phase, unless the worker announces another."""
        self._item = item
        self._hooks = item.ihook
        self._worker = worker
        self._seconds = seconds
        self._run = run
        self._conclusions = conclusions
        self._progress = Progress(item.config)
        self._advice = "; raise `timeout` in the ckptguard settings, or use pytest-timeout, if it needs longer"
        self._loads: dict[str, Outcome] = {}
        self._load: messages.LoadBegins | None = None
        self._phase: Phase | None = "setup"  # the first that is not reported yet
        self._is_restarted = False
        self._interruption = ""
        self._began = self._deadline = 0.0

    def run(self, task: messages.Task, later: Callable[[], Iterable[messages.Task]]) -> None:
        """Run the task to its end. ``later`` gives the tasks that the worker may go on to by itself."""
        while True:
            try:
                process = self._worker.begin(task, later(), self._loads, may_pause=not spec_of(self._item))
            except WorkerUnavailable as error:
                return self._fail(f"{self._item.name} was not run: {error}")
            journal = Journal(process.scratch / messages.JOURNAL.format(task_number=process.tasks_done))
            try:
                cause = self._follow(process, journal, task.address)
            except WorkerDied:
                cause = None
                self._catch_up(journal)
            else:
                if cause is None:
                    return None
            if cause == _OUTGROWN:
                journal.catch_up()
                self._loads.update(journal.outcomes())
                self._worker.replace()
                self._load, self._is_restarted = None, True
                continue
            hung = time.monotonic() > self._deadline and cause is not None
            crash = self._worker.kill_and_collect(cause)
            load, self._load = self._load, None
            self._loads.update(journal.outcomes())
            if load and not self._interruption and load.name != CONTROL:
                self._loads[load.name] = self._fatal_outcome(crash, hung)
                self._is_restarted = True
                continue
            if self._interruption:
                return self._fail(f"{self._item.name} ended {self._worker.name}: {printable(self._interruption)}")
            doing = f"while it loaded {load.name}" if load else f"{_PHASE_WORDS[self._phase or 'teardown']} the test"
            return self._fail(crash.describe(self._worker.name, doing + (self._advice if hung else "")))

    def _follow(self, process: WorkerProcess, journal: Journal, address: Address) -> str | None:
        """Handle the worker's messages. Return None when the item is done, or else why the worker must be killed."""
        self._restart_clock()
        next_look = self._began + POLL
        while True:
            message = process.receive(POLL)
            is_lockstep_report = not process.pause and isinstance(message, messages.Passed | messages.Report)
            if not self._interruption and (message is None or is_lockstep_report or type(message) is messages.Done):
                self._pass_output_on(process)
            if isinstance(message, messages.Done):
                self._worker.finish()
                if self._phase:
                    self._fail(f"{self._worker.name} did not run this test to its end")
                if message.is_spent:
                    self._worker.replace()
                return None
            if isinstance(message, messages.OverMemoryLimit):
                self._catch_up(journal)
                return _OVER_MEMORY
            if isinstance(message, messages.Outgrown):
                return _OUTGROWN
            if isinstance(message, messages.NeedParameters):
                process.send(messages.Parameters(self._pickled_parameters(address)))
            elif isinstance(message, Findings):
                process.send(self._conclusions.conclude(self._item, message))
            elif message is not None:
                self._handle(message)
            if message is None or time.monotonic() > next_look:
                next_look = time.monotonic() + POLL
                if cause := self._reason_to_kill(process, journal):
                    return cause

    def _handle(self, message: object) -> None:
        if isinstance(message, messages.Passed | messages.Report):
            self._log(as_report(message, self._item))
        elif isinstance(message, messages.TimeLimit):
            self._seconds, self._advice = (
                message.seconds + _GRACE,
                f" (Timeout of {message.seconds:g} s from pytest-timeout)",
            )
            self._restart_clock()
        elif isinstance(message, messages.Interrupted):
            self._interruption = message.reason
        elif isinstance(message, messages.Warned):
            self._warn(message)

    def _log(self, report: pytest.TestReport) -> None:
        when, passed = report.when, report.passed
        if self._is_restarted and when == "setup" and passed:
            return
        self._progress.show("")
        self._hooks.pytest_runtest_logreport(report=report)
        if not pytest_internals.is_subtest(report):
            self._phase = None if when == "teardown" else "call" if when == "setup" and passed else "teardown"
            self._restart_clock()

    def _catch_up(self, journal: Journal) -> bool:
        """Read the journal, and return whether the worker has got on with its loads."""
        if not journal.catch_up():
            return False
        self._load = journal.load
        self._restart_clock()
        if self._load:
            self._progress.show(self._load.progress)
        return True

    def _restart_clock(self) -> None:
        seconds = self._load.seconds if self._load else self._seconds
        self._began = time.monotonic()
        self._deadline = self._began + (seconds or float("inf"))

    def _reason_to_kill(self, process: WorkerProcess, journal: Journal) -> str | None:
        if self._catch_up(journal):
            return None
        now = time.monotonic()
        if now > self._deadline:
            return f"did not finish in {self._deadline - self._began:.3g} s and was killed"
        if self._load:
            # Listing children is slow, and only a slow load can have started any.
            is_over = process.memory_in_use(with_children=now - self._began > 0.1) > self._load.most_memory
            if is_over and not self._catch_up(journal):  # else the memory may be the next load's
                return _OVER_MEMORY
        return None

    def _fatal_outcome(self, crash: CrashReport, hung: bool) -> Outcome:
        last_line = crash.output.rpartition("\n")[2][-_MAX_OUTPUT:]
        detail = f"the process {crash.cause}" + (f"; its last output: {last_line}" if last_line else "")
        site = project_code(self._run.settings).site(crash.frames())
        if crash.cause == _OVER_MEMORY:
            return Outcome("over-memory", site=site, detail=detail)
        return Outcome("hung" if hung else "crashed", site=site, detail=detail)

    def _fail(self, text: str) -> None:
        self._progress.show("")
        duration = time.monotonic() - self._began if self._began else 0
        log_bare_report(self._item, self._phase or "teardown", text, duration)
        if self._phase in ("setup", "call"):
            log_bare_report(self._item, "teardown")

    def _pickled_parameters(self, address: Address) -> bytes | None:
        if Address.of(self._item).values == address.values:  # else the original test has changed them
            with contextlib.suppress(Exception):
                return pickle.dumps(parameters_of(self._item))
        return None

    def _warn(self, warned: messages.Warned) -> None:
        category = getattr(sys.modules.get(warned.category_module), warned.category_name, None)
        if not (isinstance(category, type) and issubclass(category, Warning)):
            category = type(warned.category_name, (Warning,), {"__module__": warned.category_module})
        message = warnings.WarningMessage(warned.text, category, warned.file, warned.line)
        self._hooks.pytest_warning_recorded.call_historic(
            kwargs={"warning_message": message, "when": "runtest", "nodeid": self._item.nodeid, "location": None}
        )

    @staticmethod
    def _pass_output_on(process: WorkerProcess) -> None:
        """Print what -s, live logs and ``capsys.disabled()`` let through."""
        if text := process.new_output():
            encoding = sys.stdout.encoding or "utf-8"
            print(text.encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)
