"""The parent's view of the loads of one task.

A worker writes them to a file and not to the pipe, since waking the parent twice costs more than a small load.
The parent looks now and then for the load that is under way, and needs the others only if the worker dies.
"""

from pathlib import Path

from pytest_ckptguard.verdicts.outcome import Outcome
from pytest_ckptguard.worker import messages


class Journal:
    def __init__(self, scratch: Path, task_number: int) -> None:
        self.load: messages.LoadBegins | None = None  # under way, as of the last look
        self._scratch = scratch
        self._task_number = task_number
        self._position = 0
        self._unfinished = bytearray()
        self._records: list[bytes] = []

    def catch_up(self) -> bool:
        """Whether a load has begun or ended since the last look."""
        try:
            with open(messages.journal_file(self._scratch, self._task_number), "rb") as file:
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
        return {load.name: Outcome(*load.outcome) for load in ended}
