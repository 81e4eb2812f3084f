"""Removes scratch folders, whatever a test or a loader did to them."""

import contextlib
import itertools
import os
import shutil
import stat

_MOST_SPARE = 8


def remove_tree(folder: str | os.PathLike[str]) -> None:
    try:
        shutil.rmtree(folder)
    except OSError:
        _make_writable(os.fspath(folder))
        # What is left is open in some process, on Windows; it goes with the folder above.
        shutil.rmtree(folder, ignore_errors=True)


class FolderPool:
    """Keeps empty folders, and renames one for each new use.

    Removing a case's two folders would take a third of a run on ext4, as tests/benchmarks/bench_families.py shows.
    """

    def __init__(self, home: str | os.PathLike[str]) -> None:
        self._home = os.fspath(home)
        self._numbers = itertools.count()
        self._spare: list[str] = []

    def make(self, path: str | os.PathLike[str]) -> None:
        """Make an empty folder at ``path``."""
        if self._spare:
            os.rename(self._spare.pop(), path)
        else:
            os.mkdir(path)

    def take_back(self, folder: str | os.PathLike[str]) -> None:
        """Empty the folder, and move it away."""
        try:
            self._empty_and_keep(os.fspath(folder))
        except OSError:
            remove_tree(folder)

    def _empty_and_keep(self, folder: str) -> None:
        # A link or junction that a loader left must not be followed, nor a folder that it locked be used again.
        status = os.lstat(folder)
        is_folder = stat.S_ISDIR(status.st_mode) and not getattr(status, "st_reparse_tag", 0)
        if not is_folder or ~status.st_mode & stat.S_IRWXU:
            raise NotADirectoryError(folder)
        for entry in list(os.scandir(folder)):
            if entry.is_dir(follow_symlinks=False):
                self._empty_and_keep(entry.path)
            else:
                os.unlink(entry.path)
        if len(self._spare) < _MOST_SPARE:
            spare = os.path.join(self._home, f"spare-{next(self._numbers)}")
            os.rename(folder, spare)
            self._spare.append(spare)
        else:
            os.rmdir(folder)


def _make_writable(folder: str) -> None:
    with contextlib.suppress(OSError):
        os.chmod(folder, stat.S_IRWXU)
        for entry in os.scandir(folder):
            if entry.is_dir(follow_symlinks=False):
                _make_writable(entry.path)
            elif os.name == "nt" and not entry.is_symlink():  # only there does a read-only file resist
                os.chmod(entry.path, stat.S_IWRITE)
