"""The worker's side of the limits on a load. It tells the parent, which can act when the worker cannot."""

import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from hashlib import sha256
from pathlib import Path
from time import monotonic  # by name, since a test may patch the module
from typing import IO

import psutil
import pytest

from pytest_ckptguard.checkpoints.engine.loads import LoadMonitor, NotJudged
from pytest_ckptguard.checkpoints.engine.outcome import Outcome
from pytest_ckptguard.checkpoints.faults.case import Case
from pytest_ckptguard.optimized.doubts import no_doubt
from pytest_ckptguard.settings.values import Settings
from pytest_ckptguard.support.verdicts import Harm, Verdict
from pytest_ckptguard.workers.child.channel import Channel
from pytest_ckptguard.workers.protocol import messages

MIB = 1 << 20
# The control is the first load in a process, so it pays for the loader's imports.
CONTROL_SECONDS = 30
CONTROL_MIB = 2048
CONTROL_COPIES = 8  # of the checkpoint: a loader may map it, copy it, and widen its dtypes
_SECONDS_FOR_OWN_WORK = 1800  # such as computing the reference's outputs, to which `timeout` does not apply
# Reading the memory in use costs a tenth of a small load, and little can be added in this time.
_SECONDS_PER_READING = 0.005


class LimitMonitor(LoadMonitor):
    """Writes each load of one item to the journal, with its limits, for the parent to watch.

    A case may use `memory-limit` more than the control needed. A worker that has kept that much from earlier cases,
    as a loader that caches by path does, asks to be replaced.
    """

    keeps_errors = False  # a traceback holds on to all that its frames have loaded

    def __init__(
        self,
        settings: Settings,
        journal: IO[bytes],
        earlier: Mapping[str, Outcome],
        channel: Channel,
        claims: Path | None,
    ) -> None:
        """``claims`` is the folder in which workers that share the item note the cases that they take."""
        self._claims = claims
        # Beside other workers, a crash does not count yet.
        self._harms_to_tell = {Harm.WRONG_MODEL, Harm.ACCEPTED} | (set() if claims else {Harm.CRASH})
        self.earlier_loads = earlier
        self._seconds = settings.timeout
        self._limit = int(settings.memory_limit * MIB)
        self._journal = messages.MessageWriter(journal)
        self._channel = channel
        self._process = psutil.Process()
        self._in_use = self._control_need = 0
        self._settled: int | None = None  # the memory in use after the first control
        self._next_reading = 0.0
        self._peak = _peak_memory()
        self._cases_done = 0

    def takes(self, case_id: str) -> bool:
        if self._claims is None or case_id in self.earlier_loads:
            return True
        try:
            (self._claims / sha256(ascii(case_id).encode()).hexdigest()).touch(exist_ok=False)
        except FileExistsError:
            return False
        return True

    def judged(self, case: Case, verdict: Verdict) -> None:
        if verdict.harm in self._harms_to_tell:
            self._harms_to_tell = set()
            self._channel.send(messages.GapFound(case.id, verdict.value, case.description))

    @contextmanager
    def watching(self, name: str, progress: str, control_size: int | None) -> Iterator[None]:
        is_control = control_size is not None
        if is_control or monotonic() > self._next_reading:
            self._read_memory()
        if self._settled and self._cases_done and self._in_use > self._settled + self._control_need + self._limit:
            self._channel.send(messages.Outgrown())
            pytest.exit("the worker has grown past `memory-limit`")
        seconds, before = self._seconds, self._in_use
        most_memory = before + self._limit + self._control_need
        if control_size is not None:
            seconds += CONTROL_SECONDS
            most_memory += CONTROL_MIB * MIB + CONTROL_COPIES * control_size
        self._journal.send(messages.LoadBegins(name, progress, seconds, most_memory))

        with no_doubt():
            yield

        earlier_peak, self._peak = self._peak, _peak_memory()
        if self._peak > max(earlier_peak, most_memory):
            # It was over between two looks of the parent. The peak cannot be reset, so this worker must go as well.
            self._channel.ask(messages.OverMemoryLimit())
        if is_control:
            self._read_memory()
            # An old peak says only that the control needed no more, and a small checkpoint cannot need much.
            most_likely = self._peak - before if self._peak > earlier_peak else CONTROL_COPIES * (control_size or 0)
            self._control_need = max(self._control_need, min(most_likely, self._peak - before))
            self._settled = self._settled or self._in_use
        else:
            self._cases_done += 1

    @contextmanager
    def awaiting(self, what: str) -> Iterator[None]:
        earlier = self.earlier_loads.get(what)
        if earlier and not earlier.returned:
            raise NotJudged(f"the worker ended while {what}: {earlier.in_words()}")
        self._journal.send(messages.LoadBegins(what, what, _SECONDS_FOR_OWN_WORK, sys.maxsize))
        try:
            yield
        finally:
            self.ended(what, Outcome("returned"))

    def ended(self, name: str, outcome: Outcome) -> None:
        self._journal.send(messages.LoadEnded(name, outcome))

    def _read_memory(self) -> None:
        self._in_use, self._next_reading = self._process.memory_info().rss, monotonic() + _SECONDS_PER_READING


def _peak_memory() -> int:
    """Return the most memory that this process, or a child that has ended, has ever held."""
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    import resource

    own, children = (resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    if sys.platform == "linux":  # there, getrusage starts from the peak of the parent
        found = re.search(rb"VmHWM:\s*(\d+)", Path("/proc/self/status").read_bytes())
        own = int(found[1]) if found else own  # gVisor has no such line
    return max(own, children) * (1 if sys.platform == "darwin" else 1024)
