"""The worker's side of the limits on one load. It tells the parent, which can act when the worker cannot."""

from time import monotonic  # by name, since a test may patch the module

import psutil

from pytest_ckptguard.verdicts.loads import Watch
from pytest_ckptguard.verdicts.outcome import Outcome
from pytest_ckptguard.worker import memory, messages
from pytest_ckptguard.worker.channel import Outlet
from pytest_ckptguard.worker.child_session import ChildSession

MIB = 1 << 20
# The control is the first load in a process, so it pays for the loader's imports.
CONTROL_SECONDS = 30
CONTROL_MIB = 2048
# Reading the memory in use costs a tenth of a small load, and little can be added in this time.
_SECONDS_PER_READING = 0.005


class WorkerWatch(Watch):
    keeps_errors = False  # a traceback holds on to all that its frames have loaded

    def __init__(self, session: ChildSession, seconds: float, mebibytes: float) -> None:
        self.so_far = session.loads_so_far
        self._session = session
        self._seconds = seconds
        self._mebibytes = mebibytes
        self._process = psutil.Process()
        self._in_use = self._most_memory = 0
        self._next_reading = 0.0
        self._peak = memory.own_peak()
        self._file = open(messages.journal_file(session.scratch, session.tasks_done), "ab")  # noqa: SIM115
        self._journal = Outlet(self._file)

    def close(self) -> None:
        self._file.close()

    def begin(self, name: str, progress: str, is_control: bool) -> None:
        mebibytes = self._mebibytes + CONTROL_MIB * is_control
        if (now := monotonic()) > self._next_reading:
            self._in_use, self._next_reading = self._process.memory_info().rss, now + _SECONDS_PER_READING
        self._most_memory = self._in_use + int(mebibytes * MIB)
        seconds = self._seconds + CONTROL_SECONDS * is_control
        self._journal.send(messages.LoadBegins(name, progress, seconds, self._most_memory))

    def end(self, name: str, outcome: Outcome) -> None:
        earlier_peak, self._peak = self._peak, memory.own_peak()
        if self._peak > max(earlier_peak, self._most_memory):
            # It was over between two looks of the parent. The peak cannot be reset, so this worker must go as well.
            self._session.send(messages.OverMemoryLimit())
            self._session.receive()
        self._journal.send(messages.LoadEnded(name, tuple(outcome)))
