"""Reuses the folder of a checkpoint with many files, so that a case writes only the files in which it differs.

Without this, a run's time would grow with the square of the parts. The folder is moved out of one case and into the
next. It is thrown away if the loader has touched anything in it.
"""

import contextlib
import os
import posixpath
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import attrgetter
from pathlib import Path

from pytest_ckptguard.checkpoints.workspace.reuse import SMALL_FILE
from pytest_ckptguard.support.scratch import remove_tree

MANY_FILES = 12  # fewer are written as quickly as they are checked
_LONG_AGO = (10**9, 10**9)  # any write then shows in the time of modification, however coarse the clock is
_stamp = attrgetter("st_ino", "st_mtime_ns", "st_ctime_ns", "st_mode")


class TreeReuser:
    """Keeps the small, unchanged files of one case in ``folder``, for the next case."""

    def __init__(self, folder: Path) -> None:
        self._home = folder / "tree"
        self._lent_to: Path | None = None
        self._source: Path | None = None  # of the files that are kept
        self._kept: set[str] = set()
        self._own: list[str] = []  # what belongs to the present case alone
        self._stamps: dict[str, tuple[int, ...]] = {}  # of the kept files, and of every folder

    @property
    def is_free(self) -> bool:
        return self._lent_to is None

    def fill(
        self, root: Path, source: Path, unchanged: set[str], own: Sequence[str], write: Callable[[list[str]], None]
    ) -> None:
        """Make the folder ``root``. ``write`` gets the ``unchanged`` files that it lacks, and adds the case's own."""
        if self._source == source:
            self._home.rename(root)
        else:
            self.clear()
            root.mkdir()
        self._source, self._lent_to = None, root  # nothing is kept unless the writing succeeds
        own, gone = list(map(posixpath.normpath, own)), [*self._kept - unchanged]
        self._remove(root, gone)
        new = sorted(unchanged - self._kept)
        write(new)
        small = {name for name in new if os.lstat(f"{root}/{name}").st_size < SMALL_FILE}
        touched = [name for name in (*gone, *self._own, *new, *own) if not name.startswith("..")]
        for name in {".", *small, *_folders_above(touched)}:
            with contextlib.suppress(FileNotFoundError):
                os.utime(f"{root}/{name}", _LONG_AGO)
                self._stamps[name] = _stamp(os.lstat(f"{root}/{name}"))
        self._own = [name for name in (*own, *new) if name not in small and not name.startswith("..")]
        self._kept |= small
        self._source = source

    @contextlib.contextmanager
    def taking_back(self) -> Iterator[None]:
        """Check the lent folder, let the block take files out of it, and then move it out of the case's folder."""
        root, self._lent_to = self._lent_to, None
        is_intact = root is not None and self._source is not None and self._is_as_stamped(root)
        yield
        if root and is_intact:
            with contextlib.suppress(OSError):
                self._remove(root, self._own)
                root.rename(self._home)
                return
        if root:
            self.clear()

    def clear(self) -> None:
        """Remove the files that are kept."""
        remove_tree(self._home)
        self._source, self._kept, self._own, self._stamps = None, set(), [], {}

    def _is_as_stamped(self, root: Path) -> bool:
        try:
            folder = os.open(root, os.O_RDONLY | os.O_NOFOLLOW)
            try:
                return [_stamp(os.lstat(name, dir_fd=folder)) for name in self._stamps] == [*self._stamps.values()]
            finally:
                os.close(folder)
        except OSError:
            return False

    def _remove(self, root: Path, names: Sequence[str]) -> None:
        """Remove these entries, and the folders that are empty without them."""
        for name in names:
            try:
                (root / name).unlink(missing_ok=True)
            except OSError:
                remove_tree(root / name)
            self._kept.discard(name)
            self._stamps.pop(name, None)
        for name in sorted(_folders_above(names), reverse=True):
            with contextlib.suppress(OSError):
                (root / name).rmdir()
                self._stamps.pop(name, None)


def _folders_above(names: Iterable[str]) -> set[str]:
    folders = set()
    for name in names:
        while name := posixpath.dirname(name):
            folders.add(name)
    return folders
