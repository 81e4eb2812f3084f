"""One mode's worker over a whole run: started early, replaced when it dies, and stopped in order."""

import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import takewhile

from pytest_ckptguard.checkpoints.engine.outcome import Outcome
from pytest_ckptguard.support.results import OPTIMIZED
from pytest_ckptguard.workers.parent.launcher import Launcher
from pytest_ckptguard.workers.parent.process import CrashReport, WorkerDied, WorkerProcess
from pytest_ckptguard.workers.protocol import messages

POLL = 0.03
_PAUSE_WHILE_AHEAD = POLL / 6  # shorter, so that a poll that finds nothing means that nothing was said
_SECONDS_TO_WIND_DOWN = 3


class WorkerUnavailable(Exception):
    """No worker can be had for this file. The message says why."""


class WorkerController:
    """Keeps a worker of one mode ready, and knows which tasks it has been sent."""

    def __init__(self, launcher: Launcher, mode: str, files: Sequence[str], seconds_to_start: float) -> None:
        self.name = "the python -O worker" if mode == OPTIMIZED else "the worker"
        self._pending: deque[messages.Task] = deque()  # sent, and not yet done
        self._launcher = launcher
        self._mode = mode
        self._files = list(files)
        self._seconds_to_start = seconds_to_start
        self._process: WorkerProcess | None = None
        self._is_ready = False
        self._was_dismissed = False
        self._unavailable: dict[str, str] = {}

    def start(self) -> None:
        if self._process is None and self._files:
            self._process = self._launcher.launch(self._mode, self._files)
            self._is_ready = self._was_dismissed = False

    def begin(
        self, task: messages.Task, later: Iterable[messages.Task], loads: Mapping[str, Outcome], may_pause: bool
    ) -> WorkerProcess:
        """Return a worker that is on ``task``. If it has still to be told, it is given the ``later`` ones as well."""
        if self._process and self._pending and self._pending[0] == task:
            return self._process
        if self._pending:  # some plugin runs the items in an order of its own
            self.abandon()
        process = self._ready_for(task.address.function[0])
        self._pending = deque([task, *takewhile(lambda each: each.address.function[0] not in self._unavailable, later)])
        process.forget_output()
        process.pause = _PAUSE_WHILE_AHEAD if may_pause and len(self._pending) > 1 else 0
        process.send(messages.RunTasks(list(self._pending), loads))
        return process

    def finish(self) -> None:
        """Note that the worker has done its current task."""
        self._pending.popleft()
        if self._process:
            self._process.tasks_done += 1
            if len(self._pending) <= 1:
                self._process.pause = 0

    def kill_and_collect(self, cause: str | None = None) -> CrashReport:
        """Kill what is left of the worker, and describe its end. ``cause`` is given for one that is still alive."""
        process, self._process = self._process, None
        self._pending.clear()
        if process is None:
            return CrashReport(cause or "is gone")
        crash = process.crash_report(cause)
        self._launcher.kill_and_collect(process)
        return crash

    def replace(self) -> None:
        """Retire a worker that is unfit for more. It still gets to finish its fixtures."""
        if self._process:
            self._process.send(messages.Stop())
            self._process.has_exited(within=_SECONDS_TO_WIND_DOWN)
            self._launcher.kill_and_collect(self._process)
            self._process = None
        self._pending.clear()

    def interrupt(self) -> None:
        """Interrupt a worker in mid-task as Ctrl-C would, so that its fixtures are finished."""
        if self._process and self._pending and self._process.interrupted_at is None:
            self._process.interrupt()

    def abandon(self) -> None:
        """Stop the worker in mid-task, since the run has been cut short."""
        self.interrupt()
        process, self._process = self._process, None
        if process:
            if process.interrupted_at is not None:
                process.has_exited(within=max(process.interrupted_at + _SECONDS_TO_WIND_DOWN - time.monotonic(), 0))
            self._launcher.kill_and_collect(process)
        self._pending.clear()

    def dismiss(self) -> None:
        """Let the worker wind down while the run goes on."""
        if self._process and self._is_ready and not self._was_dismissed:
            self._process.send(messages.Stop())
            self._was_dismissed = True

    def stop(self, seconds: float) -> Iterator[messages.Report | CrashReport]:
        """End the worker, and give what went wrong as it finished its fixtures and its session."""
        process = self._process
        if process is None or self._pending or not self._is_ready:
            self.abandon()
            return
        self.dismiss()
        deadline = time.monotonic() + seconds
        try:
            while not isinstance(message := process.receive(POLL), messages.Stopped):
                if isinstance(message, messages.Report):
                    yield message
                elif time.monotonic() > deadline:
                    yield self.kill_and_collect(f"did not finish in {seconds:.3g} s and was killed")
                    return
        except WorkerDied:
            yield self.kill_and_collect()
            return
        self._launcher.collect_coverage(process)
        self._process = None

    def _ready_for(self, file: str) -> WorkerProcess:
        """Return a worker that has finished collecting. A file that kills it on import costs only its own tests."""
        if self._was_dismissed:  # a plugin runs an item once more
            self.replace()
        while file not in self._unavailable:
            self.start()
            if self._process and (self._is_ready or self._await_collection(self._process)):
                return self._process
        raise WorkerUnavailable(self._unavailable[file])

    def _await_collection(self, process: WorkerProcess) -> bool:
        collecting = None
        deadline = time.monotonic() + self._seconds_to_start
        cause = None
        try:
            while not isinstance(message := process.receive(POLL), messages.Ready):
                if isinstance(message, messages.Collecting):
                    collecting, deadline = message.file, time.monotonic() + self._seconds_to_start
                elif time.monotonic() > deadline:
                    cause = f"did not get on in {self._seconds_to_start:.3g} s and was killed"
                    raise WorkerDied
        except WorkerDied:
            lost = [collecting] if collecting in self._files else self._files
            doing = f"while it collected {collecting}" if collecting else "as it started"
            why = self.kill_and_collect(cause).describe(self.name, doing)
            self._unavailable.update(dict.fromkeys(map(str, lost), why))
            self._files = [file for file in self._files if file not in lost]
            return False
        self._is_ready = True
        return True
