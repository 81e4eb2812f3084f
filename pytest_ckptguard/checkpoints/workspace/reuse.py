"""Reuses large files from one case to the next, so that a case costs only the bytes in which it differs.

A case gives each file as pieces: bytes, and spans of the valid checkpoint. For a large file, the spans and their
places are remembered. The file is moved out of the case's folder after the load, and into the next case's before it.
There only the bytes that are not yet in place are written. Nothing is ever undone, and nothing is read back from
these files, so a worker that is killed in mid-case leaves nothing that another one relies on.
"""

import contextlib
import itertools
import mmap
import signal
import sys
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from pytest_ckptguard.formats.content import Entry, Folder, Link, Piece, Span, chunks, joined, write_entry

SMALL_FILE = 1 << 20  # a smaller file is simply written for each case
_CLOCK_TICK_MS = 20  # the longest wait for the file system's clock

# For each source file, and each distance by which its bytes have moved: the ranges of a file that hold them.
Placement = dict[tuple[Path, int], list[range]]


@dataclass
class _ReusedFile:
    path: Path
    placement: Placement = field(default_factory=dict)
    stamp: tuple[int, ...] | None = None  # its status when the loader got it


class FileReuser:
    """Writes the files of cases, and keeps the large ones in ``folder`` between them.

    For each case, call ``write`` for its files and ``seal`` before the load, then ``take_back`` after it. A file
    that the loader changed or still has open is not taken back. So the files kept never exceed those of one case by
    more than the files that this case leaves out.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._numbers = itertools.count()
        self._kept: dict[str, _ReusedFile] = {}  # by name within the checkpoint
        self._lent: dict[str, _ReusedFile] = {}

    def has(self, name: str) -> bool:
        """Whether a file is kept under this name. Write those first: a new name discards the files still kept."""
        return name in self._kept

    def write(self, name: str, path: Path, entry: Entry) -> None:
        """Create ``path`` as the checkpoint's file ``name``."""
        if entry is None or isinstance(entry, Link | Folder):
            write_entry(path, entry)
            return
        is_small, content = _peek(joined(entry))
        if is_small or not self.can_reuse:
            write_entry(path, content)
            return
        earlier = self._move_kept(name, path)
        self._lent[name] = _ReusedFile(path, _patch(path, earlier, content))

    def seal(self) -> None:
        """Note the status of the files written, so that any write by the loader will show."""
        new = [file for file in self._lent.values() if file.stamp is None]
        if not new:
            return
        for file in new:
            file.stamp = _stamp(file.path)
        if not self._wait_for_clock():
            self._lent.clear()

    def take_back(self) -> None:
        """Move the files that the loader left alone out of the case's folder."""
        for name, file in self._lent.items():
            with contextlib.suppress(OSError):  # it is gone, or the case's folder is on another disk
                if _stamp(file.path) == file.stamp and _is_closed(file.path):
                    file.path = file.path.rename(self._folder / f"kept-{next(self._numbers)}")
                    self._discard([name])
                    self._kept[name] = file
        self._lent.clear()

    def clear(self) -> None:
        """Remove the files that are kept."""
        self._discard(list(self._kept))

    def _discard(self, names: Iterable[str]) -> None:
        for name in names:
            if name in self._kept:
                self._kept.pop(name).path.unlink(missing_ok=True)

    def _move_kept(self, name: str, path: Path) -> Placement:
        """Put a kept file at ``path``, else an empty one. Returns what it holds."""
        file = self._kept.pop(name, None)
        if file is None and self._kept:
            # The weights have other names in this case. They may still have the same bytes.
            file = self._kept.pop(max(self._kept, key=lambda other: self._kept[other].path.stat().st_size))
            self.clear()
        if file is None:
            path.touch(exist_ok=False)
            return {}
        try:
            file.path.rename(path)
        except OSError:  # the case's folder is on another disk
            file.path.unlink(missing_ok=True)
            path.touch(exist_ok=False)
            return {}
        return file.placement

    @cached_property
    def can_reuse(self) -> bool:
        """Whether the system also tells that a file is still open. Only Linux does, and not on every file system."""
        return self.sees_writes and _is_closed(self._folder / "probe")

    @cached_property
    def sees_writes(self) -> bool:
        """Whether even a write through a mapping shows in a file's status. On tmpfs and on Windows it does not."""
        probe = self._folder / "probe"
        probe.write_bytes(b"0")
        before = _stamp(probe)
        if sys.platform == "win32" or not self._wait_for_clock():
            return False
        try:
            with open(probe, "r+b") as file, mmap.mmap(file.fileno(), 1) as mapping:
                mapping[0] += 1
                return _stamp(probe) != before
        except OSError:
            return False

    def _wait_for_clock(self) -> bool:
        """Wait until a change would get a later time than all earlier ones. False if the clock is too coarse."""
        clock = self._folder / "clock"
        clock.touch()
        start = clock.stat().st_ctime_ns
        for _ in range(_CLOCK_TICK_MS):
            clock.touch()
            if clock.stat().st_ctime_ns > start:
                return True
            time.sleep(0.001)
        return False


def _peek(content: Iterator[Piece]) -> tuple[bool, Iterable[Piece]]:
    """Whether the content is small, and the content again."""
    start, size = [], 0
    for piece in content:
        start.append(piece)
        size += len(piece)
        if size >= SMALL_FILE:
            return False, itertools.chain(start, content)
    return True, start


def _patch(path: Path, earlier: Placement, content: Iterable[Piece]) -> Placement:
    """Make the file hold ``content``, skipping what ``earlier`` has in place. Returns the new placement."""
    placement: Placement = {}
    position = 0
    with open(path, "r+b") as file:
        for piece in content:
            place = range(position, position + len(piece))
            position = place.stop
            if isinstance(piece, bytes):
                file.seek(place.start)
                file.write(piece)
                continue
            shift = place.start - piece.start
            for gap in _uncovered(place, earlier.get((piece.path, shift), [])):
                file.seek(gap.start)
                file.writelines(chunks(Span(piece.path, gap.start - shift, len(gap))))
            placement.setdefault((piece.path, shift), []).append(place)
        file.truncate(position)
    return placement


def _uncovered(wanted: range, covered: list[range]) -> Iterator[range]:
    """The stretches of ``wanted`` outside the ranges of ``covered``, which are in order."""
    start = wanted.start
    for other in covered:
        if other.start >= wanted.stop:
            break
        if other.start > start:
            yield range(start, other.start)
        start = max(start, other.stop)
    if start < wanted.stop:
        yield range(start, wanted.stop)


def _stamp(path: Path) -> tuple[int, ...]:
    # A loader can put the time of modification back, but not the time of change.
    status = path.lstat()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _is_closed(path: Path) -> bool:
    """Whether it is certain that no process has the file open or mapped. A patch would change what it has loaded."""
    if sys.platform != "linux":
        return False
    import fcntl

    with open(path, "rb") as file:
        try:
            # Whoever opens the file during the lease sends us a signal, and this one is ignored by default.
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
        except OSError:  # it is open, or this file system has no leases
            return False
    return True
