"""The worker's side of the limits on a load. It tells the parent, which can act when the worker cannot."""

import sys
from collections.abc import Callable, Mapping
from time import monotonic  # by name, since a test may patch the module
from typing import IO

import psutil

from pytest_ckptguard.engine.loads import LoadMonitor
from pytest_ckptguard.engine.outcome import Outcome
from pytest_ckptguard.protocol import messages
from pytest_ckptguard.settings.values import Settings

MIB = 1 << 20
# The control is the first load in a process, so it pays for the loader's imports.
CONTROL_SECONDS = 30
CONTROL_MIB = 2048
# Reading the memory in use costs a tenth of a small load, and little can be added in this time.
_SECONDS_PER_READING = 0.005


class LimitMonitor(LoadMonitor):
    """Writes each load and its limits to the journal, which the parent watches."""

    keeps_errors = False  # a traceback holds on to all that its frames have loaded

    def __init__(
        self, settings: Settings, journal: IO[bytes], earlier: Mapping[str, Outcome], ask: Callable[..., object]
    ) -> None:
        self.earlier_loads = earlier
        self._settings = settings
        self._journal = messages.MessageWriter(journal)
        self._ask = ask
        self._process = psutil.Process()
        self._in_use = self._most_memory = 0
        self._next_reading = 0.0
        self._peak = _peak_memory()

    def begin(self, name: str, progress: str, is_control: bool) -> None:
        mebibytes = self._settings.memory_limit + CONTROL_MIB * is_control
        if (now := monotonic()) > self._next_reading:
            self._in_use, self._next_reading = self._process.memory_info().rss, now + _SECONDS_PER_READING
        self._most_memory = self._in_use + int(mebibytes * MIB)
        seconds = self._settings.timeout + CONTROL_SECONDS * is_control
        self._journal.send(messages.LoadBegins(name, progress, seconds, self._most_memory))

    def end(self, name: str, outcome: Outcome) -> None:
        earlier_peak, self._peak = self._peak, _peak_memory()
        if self._peak > max(earlier_peak, self._most_memory):
            # It was over between two looks of the parent. The peak cannot be reset, so this worker must go as well.
            self._ask(messages.OverMemoryLimit())
        self._journal.send(messages.LoadEnded(name, outcome))


def _peak_memory() -> int:
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
