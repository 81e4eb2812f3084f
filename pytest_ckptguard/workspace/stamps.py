"""Notices that a loader wrote to a file, at the cost of one ``stat`` where that can be trusted."""

import mmap
import os
import stat
import zlib
from pathlib import Path

from pytest_ckptguard.formats.content import CHUNK

# Any write moves a file's time away from this one (2020), however coarse the clock is.
_LONG_AGO_NS = 1_600_000_000 * 10**9
_ALWAYS_READ_BELOW = 1 << 16


class FileStamp:
    """The state of a file of ours. Taking it sets the file's time back."""

    def __init__(self, path: Path, trust_time: bool) -> None:
        os.utime(path, ns=(_LONG_AGO_NS, _LONG_AGO_NS))
        status = path.stat()
        self._path = os.fspath(path)
        self._mode = status.st_mode
        self._state = status.st_size, status.st_mtime_ns
        # Reading a small file costs little, and also finds a loader that sets the time back.
        self._checksum = None if trust_time and status.st_size >= _ALWAYS_READ_BELOW else self._read_checksum()

    def holds(self, was_linked: bool) -> bool:
        """Whether the bytes are as they were. They are read only if a case had the file. A changed mode is put back."""
        try:
            status = os.stat(self._path)
            if status.st_mode != self._mode:
                os.chmod(self._path, stat.S_IMODE(self._mode))
            if (status.st_size, status.st_mtime_ns) != self._state:
                return False
            return not was_linked or self._checksum is None or self._checksum == self._read_checksum()
        except OSError:
            return False

    def _read_checksum(self) -> int:
        checksum, size = 0, self._state[0]
        descriptor = os.open(self._path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
        try:
            for start in range(0, size, CHUNK):
                checksum = zlib.crc32(os.read(descriptor, min(CHUNK, size - start)), checksum)
        finally:
            os.close(descriptor)
        return checksum


def time_shows_mapped_writes(folder: Path) -> bool:
    """Some file systems, tmpfs among them, leave a file's time alone when it is written through a mapping."""
    path = folder / "probe"
    path.write_bytes(b"0")
    try:
        os.utime(path, ns=(_LONG_AGO_NS, _LONG_AGO_NS))
        before = path.stat().st_mtime_ns
        with open(path, "r+b") as file, mmap.mmap(file.fileno(), 1) as mapping:
            mapping[0] += 1
            return path.stat().st_mtime_ns != before
    except OSError:
        return False
    finally:
        path.unlink()
