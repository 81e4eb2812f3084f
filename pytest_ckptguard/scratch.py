"""Removes scratch folders, whatever a test or a loader did to them."""

import contextlib
import os
import shutil
import stat


def remove_tree(folder: str | os.PathLike[str]) -> None:
    try:
        shutil.rmtree(folder)
    except OSError:
        _make_writable(os.fspath(folder))
        # What is left is open in some process, on Windows; it goes with the folder above.
        shutil.rmtree(folder, ignore_errors=True)


def _make_writable(folder: str) -> None:
    with contextlib.suppress(OSError):
        os.chmod(folder, stat.S_IRWXU)
        for entry in os.scandir(folder):
            if entry.is_dir(follow_symlinks=False):
                _make_writable(entry.path)
            elif os.name == "nt" and not entry.is_symlink():  # only there does a read-only file resist
                os.chmod(entry.path, stat.S_IWRITE)
