"""The user's valid checkpoint: checked before it is copied, and recognised when it comes again."""

import os
import weakref
import zlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from pytest_ckptguard.errors import CheckpointError
from pytest_ckptguard.formats.checkpoint import Checkpoint
from pytest_ckptguard.formats.layout import Layout, list_files

MIB = 1 << 20
CHECKPOINT_FOLDER = "checkpoint"
_SMALLER = "use a tiny model of the same family (Checkpoint.from_transformers makes one), or raise `size-limit`"


class SourceCheckpoint:
    """The user's files, which are only ever read. A ``Checkpoint``, which may be edited later, goes into ``spare``."""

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
            layout = _read(Path(os.path.abspath(valid)), size_limit)
            self.path, self.root, self.names = layout.path, layout.root, layout.names
            self._is_folder = layout.is_folder
            self._state = self._file_state()
        except (CheckpointError, OSError) as error:
            raise CheckpointError(f"{self._label} cannot be used: {error}") from None

    def is_same(self, valid: Path | Checkpoint) -> bool:
        if isinstance(valid, Checkpoint):
            return self._checkpoint is not None and self._checkpoint() is valid and self._contents == _contents(valid)
        return isinstance(valid, str | os.PathLike) and Path(os.path.abspath(valid)) == self.path and self._is_intact()

    def require_intact(self) -> None:
        if not self._is_intact():
            raise CheckpointError(f"{self._label} changed while its cases ran; run the test again")

    def _is_intact(self) -> bool:
        try:
            return self._file_state() == self._state
        except (CheckpointError, OSError):
            return False

    def _file_state(self) -> dict[str, tuple[int, ...]]:
        statuses = {
            name: (self.root / name).stat() for name in (list_files(self.root) if self._is_folder else self.names)
        }
        return {name: (s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in statuses.items()}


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
    if (total := sum(sizes.values())) > size_limit * MIB:
        largest = max(sizes, key=sizes.__getitem__)
        raise CheckpointError(
            f"it holds {_mib(total)} ({largest} has {_mib(sizes[largest])}) and the limit is {size_limit:g} MiB. "
            f"Most cases write the weights again, so {_SMALLER}"
        )


def _mib(size: int) -> str:
    return f"{size / MIB:,.{1 if size >= MIB else 3}f} MiB"


def _contents(checkpoint: Checkpoint) -> object:
    arrays = {name: np.asarray(array) for name, array in checkpoint.tensors.items()}
    return repr(checkpoint.config), [(name, a.dtype, a.shape, zlib.crc32(a.tobytes())) for name, a in arrays.items()]
