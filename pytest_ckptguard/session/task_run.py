"""Have a worker do one task, and hold each of its loads to the limits."""

import contextlib
import pickle
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import pytest

from pytest_ckptguard.checkpoints.engine.outcome import CONTROL, Outcome
from pytest_ckptguard.checkpoints.items.findings import Conclusion, Findings
from pytest_ckptguard.checkpoints.items.item_spec import spec_of
from pytest_ckptguard.guard.project_code import project_code
from pytest_ckptguard.session.progress import Progress
from pytest_ckptguard.settings.run_config import RunConfig
from pytest_ckptguard.support.pytest_internals import parameters_of
from pytest_ckptguard.support.text import printable
from pytest_ckptguard.workers.parent.controller import POLL, WorkerController, WorkerUnavailable
from pytest_ckptguard.workers.parent.process import CrashReport, WorkerDied, WorkerProcess
from pytest_ckptguard.workers.protocol import messages
from pytest_ckptguard.workers.protocol.addresses import Address
from pytest_ckptguard.workers.protocol.messages import Phase

_MAX_OUTPUT = 300
_GRACE = 2  # seconds in which pytest-timeout can end the test itself, with its own report
_OVER_MEMORY = "passed `memory-limit` and was killed"
_OUTGROWN = "has kept too much memory from earlier loads"
_PHASE_WORDS = {"setup": "while it set up", "call": "during", "teardown": "while it tore down"}


class Journal:
    """Reads the starts and ends of one task's loads, as the worker writes them."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self._position = 0
        self._unfinished = bytearray()

    def read_on(self) -> list[messages.LoadBegins | messages.LoadEnded]:
        """Return the records that are new since the last look."""
        try:
            with open(self._file, "rb") as file:
                file.seek(self._position)
                self._unfinished += file.read()
                self._position = file.tell()
        except OSError:  # no load yet, or a test that has none
            return []
        return list(map(messages.decode, messages.take_whole(self._unfinished)))


class TaskRun:
    """One task's run in a worker, of which pytest hears nothing.

    It watches the time and memory of each load. When a load kills the worker, it notes that as the load's outcome, and
    a new worker goes on with the task after it.
    """

    def __init__(
        self, item: pytest.Item, worker: WorkerController, seconds: float | None, run: RunConfig, progress: Progress
    ) -> None:
        """``seconds`` is the time for each phase, unless the worker announces another."""
        self.item = item
        self.loads: dict[str, Outcome] = {}  # those that this task has made, by name
        self.findings: Findings | None = None
        self.failure = ""  # why the worker did not finish the task
        self.is_cancelled = False  # another thread sets this to end the wait
        self._worker = worker
        self._seconds = seconds
        self._run = run
        self._progress = progress
        self._advice = "; raise `timeout` in the ckptguard settings, or use pytest-timeout, if it needs longer"
        self._load: messages.LoadBegins | None = None  # under way, as of the last look
        self._phase: Phase | None = "setup"  # the first that is not reported yet
        self._is_restarted = self._died_of_control = False
        self._interruption = ""
        self._began = self._deadline = 0.0

    def run(
        self,
        task: messages.Task,
        known: Mapping[str, Outcome],
        later: Callable[[], Iterable[messages.Task]] = tuple,
    ) -> None:
        """Run the task to its end, without the ``known`` loads. The worker may go on to the ``later`` tasks."""
        while not self.is_cancelled:
            try:
                process = self._worker.begin(task, later(), {**known, **self.loads}, may_pause=not spec_of(self.item))
            except WorkerUnavailable as error:
                return self._fail(f"{self.item.name} was not run: {error}")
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
                self._catch_up(journal)
                self._worker.replace()
                self._load, self._is_restarted = None, True
                continue
            hung = time.monotonic() > self._deadline and cause is not None
            crash, load = self._worker.kill_and_collect(cause), self._load
            self._catch_up(journal)
            self._load = None
            if load and not self._interruption and load.name != CONTROL:
                self.loads[load.name] = self._fatal_outcome(crash, hung)
                self._is_restarted = True
                continue
            if self._interruption:
                return self._fail(f"{self.item.name} ended {self._worker.name}: {printable(self._interruption)}")
            self._died_of_control = load is not None
            doing = f"while it loaded {load.name}" if load else f"{_PHASE_WORDS[self._phase or 'teardown']} the test"
            return self._fail(crash.describe(self._worker.name, doing + (self._advice if hung else "")))
        return None

    @property
    def is_stopped_by_control(self) -> bool:
        """Tell whether the task ended because the valid checkpoint did not load, before any other load."""
        control = self.loads.get(CONTROL)
        return self.loads.keys() <= {CONTROL} and (self._died_of_control or bool(control and not control.returned))

    def _follow(self, process: WorkerProcess, journal: Journal, address: Address) -> str | None:
        """Handle the worker's messages. Return None when the task is done, or else why the worker must be killed."""
        self._restart_clock()
        next_look = self._began + POLL
        while not self.is_cancelled:
            message = process.receive(POLL)
            self._handle(process, message)
            if isinstance(message, messages.Done):
                if spec_of(self.item):
                    self._catch_up(journal)
                self._worker.finish()
                if message.is_spent:
                    self._worker.replace()
                break
            if isinstance(message, messages.OverMemoryLimit):
                self._catch_up(journal)
                return _OVER_MEMORY
            if isinstance(message, messages.Outgrown):
                return _OUTGROWN
            if isinstance(message, messages.NeedParameters):
                process.send(messages.Parameters(self._pickled_parameters(address)))
            elif isinstance(message, Findings):
                self.findings = message
                process.send(self._conclude(message))
            if message is None or time.monotonic() > next_look:
                next_look = time.monotonic() + POLL
                if cause := self._reason_to_kill(process, journal):
                    return cause
        return None

    def _handle(self, process: WorkerProcess, message: object) -> None:
        """Take note of a message, or of a pause without any."""
        if isinstance(message, messages.TimeLimit):
            self._seconds = message.seconds + _GRACE
            self._advice = f" (Timeout of {message.seconds:g} s from pytest-timeout)"
            self._restart_clock()
        elif isinstance(message, messages.Interrupted):
            self._interruption = message.reason
        elif isinstance(message, messages.GapFound):
            self._progress.show_gap(self.item, message)

    def _conclude(self, findings: Findings) -> Conclusion:
        return Conclusion("passed")

    def _fail(self, text: str) -> None:
        self.failure = text

    def _catch_up(self, journal: Journal) -> bool:
        """Read the journal, and return whether the worker has got on with its loads."""
        records = journal.read_on()
        if not records:
            return False
        ended = {record.name: record.outcome for record in records if isinstance(record, messages.LoadEnded)}
        self.loads.update(ended)
        self._load = records[-1] if isinstance(records[-1], messages.LoadBegins) else None
        self._restart_clock()
        self._progress.advance(self.item, ended, self._load.progress if self._load else "")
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

    def _pickled_parameters(self, address: Address) -> bytes | None:
        if Address.of(self.item).values == address.values:  # else the original test has changed them
            with contextlib.suppress(Exception):
                return pickle.dumps(parameters_of(self.item))
        return None
