"""Sparse files: a header, and then zeros that take no room on the disk."""

import os
import sys
from pathlib import Path
from typing import BinaryIO, NamedTuple

from pytest_ckptguard.errors import CannotBuild

# A file system without sparse files writes every zero. Up to this size, that does no harm.
_DENSE_LIMIT = 64 << 20
_PROBE_SIZE = 8 << 20
_FSCTL_SET_SPARSE = 0x900C4


class SparseFile(NamedTuple):
    """The first bytes of a file, and its whole size."""

    head: bytes
    size: int

    @classmethod
    def of(cls, data: bytes) -> "SparseFile":
        """A file that is all head."""
        return cls(data, len(data))

    def write(self, path: Path) -> None:
        """Create ``path``. Raises CannotBuild where its zeros would fill the disk."""
        path.parent.mkdir(parents=True, exist_ok=True)
        if self.size - len(self.head) > _DENSE_LIMIT:
            require_sparse_files(path.parent)
        with open(path, "xb") as file:
            _allow_holes(file)
            file.write(self.head)
            if self.size > len(self.head):
                file.seek(self.size - 1)  # on Windows, ``truncate`` would write the zeros
                file.write(b"\0")


def require_sparse_files(folder: Path) -> None:
    """Raise CannotBuild unless the folder's file system leaves holes."""
    probe = folder / ".ckptguard-probe"
    with open(probe, "xb") as file:
        is_sparse = _allow_holes(file)
        file.seek(_PROBE_SIZE)
        file.write(b"\0")
    if sys.platform != "win32":
        is_sparse = os.stat(probe).st_blocks * 512 < _PROBE_SIZE
    probe.unlink()
    if not is_sparse:
        raise CannotBuild(f"the file system of {folder} has no sparse files; set TMPDIR to a folder on one that has")


def _allow_holes(file: BinaryIO) -> bool:
    """Windows must be asked for each file. Returns False if it refuses."""
    if sys.platform == "win32":
        import ctypes
        import msvcrt

        handle, returned = ctypes.c_void_p(msvcrt.get_osfhandle(file.fileno())), ctypes.byref(ctypes.c_ulong())
        return bool(ctypes.windll.kernel32.DeviceIoControl(handle, _FSCTL_SET_SPARSE, None, 0, None, 0, returned, None))
    return True
