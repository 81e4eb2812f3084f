"""Opens the user's valid checkpoint, checks its size, and recognises it when it comes again."""

import contextlib
import os
import shutil
import weakref
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from pytest_ckptguard.errors import CheckpointError
from pytest_ckptguard.formats.base import LARGE_FILE
from pytest_ckptguard.formats.checkpoint import Checkpoint
from pytest_ckptguard.formats.layout import Layout, list_files, make_folders

MIB = 1 << 20
CHECKPOINT_FOLDER = "checkpoint"
_SMALLER = "use a tiny model of the same family (Checkpoint.from_transformers makes one), or raise `size-limit`"


class SourceCheckpoint:
    """The valid checkpoint from which every case is written. The files of its ``layout`` are only ever read.

    A ``Checkpoint`` is written into ``spare`` first, since its owner may edit it later. Small files are copied there,
    since a fixture may write them again while another worker runs. Large ones are read where they are.
    """

    def __init__(self, valid: Path | Checkpoint, spare: Path, size_limit: float) -> None:
        self._checkpoint: weakref.ref[Checkpoint] | None = None
        self._contents: object = None
        self._label = f"the valid checkpoint {valid}"
        if not isinstance(valid, Checkpoint | str | os.PathLike):
            raise CheckpointError(f"`valid_checkpoint` must return a path or a Checkpoint, not {valid!r:.80}")
        try:
            if isinstance(valid, Checkpoint):
                _check_size(valid.sizes(), size_limit)
                self._checkpoint, self._contents = weakref.ref(valid), _contents(valid)
                valid = valid.write(spare / CHECKPOINT_FOLDER)
            self.layout = self._given = _read(Path(os.path.abspath(valid)), size_limit)
            self._state = _file_state(self._given.root, self._given.names)
            is_small = sum(size for size, *_ in self._state.values()) < LARGE_FILE
            if is_small and self._checkpoint is None:
                self.layout = Layout.read(_copied(self._given, spare))
        except (CheckpointError, OSError) as error:
            raise CheckpointError(f"{self._label} cannot be used: {error}") from None

    def is_same(self, valid: Path | Checkpoint) -> bool:
        if isinstance(valid, Checkpoint):
            return self._checkpoint is not None and self._checkpoint() is valid and self._contents == _contents(valid)
        given = self._given
        if not isinstance(valid, str | os.PathLike) or Path(os.path.abspath(valid)) != given.path:
            return False
        try:
            return self._state == _file_state(given.root, list_files(given.root) if given.is_folder else given.names)
        except (CheckpointError, OSError):
            return False

    def require_intact(self) -> None:
        """Raise CheckpointError if the files of ``layout`` are no longer those that were opened."""
        if self.layout is not self._given or self._checkpoint is not None:
            return  # they are ours
        with contextlib.suppress(OSError):
            if self._state == _file_state(self.layout.root, self.layout.names):
                return
        raise CheckpointError(f"{self._label} changed while its cases ran; run the test again")


def _file_state(root: Path, names: Iterable[str]) -> dict[str, tuple[int, ...]]:
    statuses = {name: (root / name).stat() for name in names}
    return {name: (s.st_size, s.st_ino, s.st_mtime_ns, s.st_ctime_ns) for name, s in statuses.items()}


def copy_files(source: Path, target: Path, names: Iterable[str], empty_folders: Iterable[str]) -> None:
    """Copy files from one folder to another, with neither their links nor their modes."""
    for name in names:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source / name, target / name)
    make_folders(target, empty_folders)


def _copied(layout: Layout, folder: Path) -> Path:
    """Copy the files into a subfolder with the name of theirs. Returns what a loader takes."""
    root = folder / (layout.root.name or CHECKPOINT_FOLDER)
    copy_files(layout.root, root, layout.names, layout.empty_folders)
    return root / layout.path.relative_to(layout.root)


def _read(path: Path, size_limit: float) -> Layout:
    if not path.exists():
        cause = f"is a link to {os.readlink(path)}, which does not exist" if path.is_symlink() else "does not exist"
        raise CheckpointError(f"it {cause}. Put a small valid checkpoint there, or correct the setting `checkpoints`")
    # The size comes first, as some formats must be read whole to be opened.
    root, names = (path, list_files(path)) if path.is_dir() else (path.parent, [path.name])
    _check_size({name: (root / name).stat().st_size for name in names}, size_limit)
    try:
        layout = Layout.read(path)
    except CheckpointError as error:
        raise CheckpointError(f"{error}. Every case is made from it, so download or write it again") from None
    _check_size({name: (root / name).stat().st_size for name in layout.names}, size_limit)
    return layout


def _check_size(sizes: Mapping[str, int], size_limit: float) -> None:
    total = sum(sizes.values())
    if total > size_limit * MIB:
        largest = max(sizes, key=sizes.__getitem__)
        raise CheckpointError(
            f"it holds {_mib(total)} ({largest} has {_mib(sizes[largest])}) and the limit is {size_limit:g} MiB. "
            f"The test loads it once for each case, so {_SMALLER}"
        )


def _mib(size: int) -> str:
    return f"{size / MIB:,.{1 if size >= MIB else 3}f} MiB"


def _contents(checkpoint: Checkpoint) -> object:
    arrays = {name: np.asarray(array) for name, array in checkpoint.tensors.items()}
    return repr(checkpoint.config), [(name, a.dtype, a.shape, zlib.crc32(a.tobytes())) for name, a in arrays.items()]
