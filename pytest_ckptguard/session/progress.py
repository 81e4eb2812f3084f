"""Show how far a long run has got."""

import sys
import threading
import time
from bisect import insort
from collections.abc import Iterable, Mapping

import pytest

from pytest_ckptguard.checkpoints.items.item_spec import is_twin, spec_of
from pytest_ckptguard.support.text import printable
from pytest_ckptguard.workers.protocol.messages import GapFound

_QUIET_SECONDS = 1.0
_INTERVAL = 0.2
_LEAST_STEPS = 3  # from which the time left is estimated
_PAUSES = 2  # the longest steps, which the estimate leaves out: each mode may have waited for an import
_LONGEST_LOG_INTERVAL = 120


class Progress:
    """A note at the cursor of a terminal, which shows how far one item has got once it has run for a second."""

    def __init__(self, config: pytest.Config) -> None:
        self._writer = config.get_terminal_writer() if config.pluginmanager.has_plugin("terminalreporter") else None
        self._next = time.monotonic() + _QUIET_SECONDS
        self._shown = 0

    def advance(self, item: pytest.Item, loads: Iterable[str], note: str) -> None:
        """Take note of the loads that have ended, and of what the worker says of the next."""
        if note and time.monotonic() >= self._next:
            self._draw(note)

    def finish(self, item: pytest.Item) -> None:
        """Count all of an item's cases as done, also those that needed no load."""

    def show_gap(self, item: pytest.Item, gap: GapFound) -> None:
        """Do nothing, since pytest soon shows the item as failed."""

    def clear(self) -> None:
        """Take the note away."""
        if self._shown:
            self._draw("")

    def _draw(self, text: str) -> None:
        if not self._writer or not sys.stdout.isatty():
            return
        self._next = time.monotonic() + _INTERVAL
        # Backspaces cannot cross a line's end, so the note must not wrap.
        room = max(self._writer.fullwidth - self._writer.width_of_current_line - 1, 0)
        note = f" {text}"[:room] if text else ""
        padded = note.ljust(self._shown)
        print(padded + "\b" * len(padded), end="", flush=True)
        self._shown = len(note)


class RunProgress(Progress):
    """The progress of ``ckptguard run`` as a whole: the cases done, the time left, and the first harmful gap.

    A log gets a line at growing intervals in place of the note. Any thread may call the methods.
    """

    def __init__(self, config: pytest.Config) -> None:
        super().__init__(config)
        self._lock = threading.RLock()
        self._counts: Mapping[pytest.Item, int] = {}  # of cases
        self._done: dict[pytest.Item, set[str]] = {}
        self._finished: set[pytest.Item] = set()
        self._began: float | None = None  # after the first case, which may wait for imports
        self._last = (0.0, 0)  # when the count of the cases done last grew, and to what
        self._steps: list[tuple[float, int]] = []  # the seconds and the cases of each growth, the quickest first
        self._has_shown_gap = False

    def expect(self, counts: Mapping[pytest.Item, int]) -> None:
        """Take note of each item's number of cases."""
        with self._lock:
            self._counts, self._began, self._steps = counts, None, []

    def finish(self, item: pytest.Item) -> None:
        self._finished.add(item)

    def start_again(self, items: Iterable[pytest.Item]) -> None:
        """Count none of these items' cases as done."""
        for item in items:
            self._finished.discard(item)
            self._done.pop(item, None)

    def advance(self, item: pytest.Item, loads: Iterable[str], note: str) -> None:
        spec = spec_of(item)
        with self._lock:
            if spec:
                self._done.setdefault(item, set()).update(name for name in loads if name.startswith(f"{spec.group}/"))
            now = time.monotonic()
            done, total = self._count_done(), sum(self._counts.values())
            if self._began is None and done:
                self._began, self._last, self._next = now, (now, done), now + _QUIET_SECONDS
            elif self._began is not None and done > self._last[1]:
                insort(self._steps, (now - self._last[0], done - self._last[1]))
                self._last = now, done
            steps = self._steps[:-_PAUSES]
            if self._began is None or now < self._next or len(steps) < _LEAST_STEPS or done >= total:
                return
            seconds = sum(took for took, _ in steps) / sum(cases for _, cases in steps) * (total - done)
            text = f"{done:,} of {total:,} cases, about {_duration(seconds)} left"
            if sys.stdout.isatty():
                self._draw(text)
            else:
                self.say(text)
                self._next = now + min(2 * (now - self._began), _LONGEST_LOG_INTERVAL)

    def show_gap(self, item: pytest.Item, gap: GapFound) -> None:
        with self._lock:
            if not self._has_shown_gap:
                self._has_shown_gap = True
                mode = " under python -O" if is_twin(item) else ""
                self.say(f"first harmful gap: {gap.verdict}{mode}: {gap.case} ({gap.description})")

    def say(self, text: str) -> None:
        """Print a line that stays."""
        with self._lock:
            self.clear()
            if self._writer:
                if self._writer.width_of_current_line:
                    self._writer.line()
                self._writer.line(printable(f"ckptguard: {text}"))
                self._writer.flush()

    def _count_done(self) -> int:
        return sum(
            count if item in self._finished else min(count, len(self._done.get(item, ())))
            for item, count in self._counts.items()
        )


def _duration(seconds: float) -> str:
    return f"{max(seconds, 1):.0f} s" if seconds < 100 else f"{seconds / 60:.0f} min"
