"""Writes the cases of one valid checkpoint into scratch folders."""

import copy
import itertools
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from pytest_ckptguard.checkpoints.model.structure import ModelStructure
from pytest_ckptguard.checkpoints.workspace.reuse import FileReuser
from pytest_ckptguard.checkpoints.workspace.source import CHECKPOINT_FOLDER, SourceCheckpoint
from pytest_ckptguard.checkpoints.workspace.tree_reuse import MANY_FILES, TreeReuser
from pytest_ckptguard.errors import CheckpointError
from pytest_ckptguard.formats.base import LARGE_FILE, Format
from pytest_ckptguard.formats.checkpoint import Checkpoint
from pytest_ckptguard.formats.content import Changes, Entry, Span, write_entry
from pytest_ckptguard.formats.layout import Layout, list_files, make_folders
from pytest_ckptguard.formats.registry import open_format
from pytest_ckptguard.formats.tensor import Tensor
from pytest_ckptguard.support.scratch import FolderPool, remove_tree
from pytest_ckptguard.validator import ftw

# Fills an empty folder and returns the path that a loader takes. It may raise CannotBuild.
Writer = Callable[[Path], Path]
_REARRANGED = (".safetensors", ".gguf")
_numbers = itertools.count()


class CaseWorkspace:
    """Writes a valid checkpoint, with the changes of a case, into the case's folder.

    The files of ``layout`` may be the user's own, and are only ever read. A case's files are never links to them.
    """

    def __init__(self, source: SourceCheckpoint, folder: Path) -> None:
        self.layout = source.layout
        self.layout.format.keep_offsets()
        self._rearranges = True
        self._source = source
        self._folders = FolderPool(folder)
        self._folder = folder
        self._folder_name = self.layout.root.name or CHECKPOINT_FOLDER  # some loaders tell the family from it
        self._files = FileReuser(folder)
        self._tree = TreeReuser(folder)
        self._forms: dict[tuple[Path, str | None, bool], CaseWorkspace] = {}  # by the weights that each replaces

    @classmethod
    def of(cls, valid: Path | Checkpoint, folder: Path, size_limit: float) -> "CaseWorkspace":
        """Work in ``folder``, which is empty. ``size_limit`` is in MiB. Raises CheckpointError with the way out."""
        folder = Path(os.path.abspath(folder))
        return cls(SourceCheckpoint(valid, folder / "valid", size_limit), folder)

    @cached_property
    def structure(self) -> ModelStructure:
        return ModelStructure(self.layout)

    def with_layout(self, layout: Layout) -> "CaseWorkspace":
        """A view whose cases damage another part of the checkpoint."""
        view = copy.copy(self)
        view.layout = layout
        if self._rearranges:
            layout.format.keep_offsets()
        vars(view).pop("structure", None)
        return view

    def rearranged(self) -> Writer | None:
        """The valid checkpoint as the cases of its large files have it: with padded headers and reordered tensors.

        That leaves most bytes in place from one case to the next. None if no file is so large.
        """
        layout = self.layout
        sizes = {name: (layout.root / name).stat().st_size for name in layout.names}
        large = [name for name in sizes if sizes[name] >= LARGE_FILE and name.endswith(_REARRANGED)]
        if sum(sizes.values()) >= LARGE_FILE:
            large += [name for name in sizes if Path(name).name == ftw.INDEX_NAME]
        if not large:
            return None

        def changes() -> Changes:
            entries: dict[str, Entry] = {}
            for name in large:
                with suppress(CheckpointError):  # a damaged spare, which gets no case
                    stored = open_format(layout.root / name)
                    stored.keep_offsets()
                    entries |= replace(layout, format=stored).with_tensors(_reordered(stored))
            return entries

        return self.writer(changes)

    def as_stored(self) -> "CaseWorkspace":
        """A view whose cases are never rearranged, for a loader that notices it. Each may cost a whole copy."""
        view = copy.copy(self)
        view._rearranges = False
        return view.with_layout(Layout.read(self.layout.path))

    def is_copy_of(self, valid: Path | Checkpoint) -> bool:
        """Whether this workspace was made from ``valid``, and that has not changed since."""
        return self._source.is_same(valid)

    @contextmanager
    def case_folder(self, parent: Path) -> Iterator[Path]:
        """Give an empty folder for one case, and remove it afterwards."""
        folder = parent / str(next(_numbers))
        self._folders.make(folder)
        try:
            yield folder
        finally:
            self.restore()
            self._folders.take_back(folder)

    def restore(self) -> None:
        """Take back the files of the case that has just been loaded, for the next one to reuse."""
        with self._tree.taking_back():
            self._files.take_back()

    def release(self) -> None:
        """Free the space that is kept to make cases quick. Plans that were made before must not be used again."""
        self._files.clear()
        self._tree.clear()
        for form in self._forms.values():
            remove_tree(form.layout.root.parent)
        self._forms.clear()

    def link(self, name: str, path: Path) -> None:
        """Put the bytes of the valid file ``name`` at ``path``."""
        self._write_files({name: path}, {})

    def write(self, folder: Path, changes: Changes | None = None) -> Path:
        """Write the checkpoint with ``changes`` into a new subfolder of ``folder``. Returns what a loader takes."""
        root, layout, changed = self.root_in(folder), self.layout, changes or {}
        empty = [name for name in layout.empty_folders if name not in changed]

        def write_files(unchanged: Sequence[str]) -> None:
            self._write_files({name: _place(root, name) for name in (*unchanged, *changed)}, changed)
            make_folders(root, empty)

        if len(layout.names) >= MANY_FILES and self._tree.is_free and self._files.sees_writes:
            self._tree.fill(root, layout.root, set(layout.names).difference(changed), [*changed, *empty], write_files)
        else:
            self._folders.make(root)
            write_files(layout.names)
        return self.loader_path(root)

    def writer(self, changes: Callable[[], Changes]) -> Writer:
        """A writer that works out its changes only when it is called."""
        return lambda folder: self.write(folder, changes())

    def root_in(self, folder: Path) -> Path:
        """Where ``write`` puts the files."""
        return folder / self._folder_name

    def loader_path(self, root: Path) -> Path:
        """What a loader takes for the checkpoint whose files are in ``root``."""
        return root if self.layout.is_folder else root / self.layout.path.name

    def in_other_form(self, changes: Callable[[], Changes]) -> "CaseWorkspace":
        """A view of the same folder with its weights stored another way. The first file written is their main one."""
        key = self.layout.format.file, self.layout.format.key, self._rearranges
        if key not in self._forms:
            root = self.root_in(Path(tempfile.mkdtemp(dir=self._folder)))
            root.mkdir()
            entries = changes()
            for name in self.layout.names:
                if name not in entries:
                    _symlink_or_copy(self.layout.root / name, _place(root, name))
            for name, entry in entries.items():
                write_entry(_place(root, name), entry)
            stored = open_format(root / next(name for name, entry in entries.items() if entry is not None))
            layout = replace(self.layout, path=root, names=tuple(list_files(root)), format=stored)
            self._forms[key] = self.with_layout(layout)
        return self._forms[key]

    def _write_files(self, paths: dict[str, Path], changes: Changes) -> None:
        try:
            for name in sorted(paths, key=lambda name: not self._files.has(name)):
                entry: Entry = changes[name] if name in changes else Span.of(self.layout.root / name)
                self._files.write(name, paths[name], entry)
        finally:
            self._source.require_intact()  # a change there also explains any error above
        self._files.seal()


def _reordered(stored: Format) -> dict[str, Tensor]:
    """The tensors in the order that a case has which reshapes a small one, other than the last."""
    tensors = stored.tensors
    moved = min(list(tensors)[:-1], key=lambda name: tensors[name].nbytes, default=None)
    return stored.stable_order({name: tensors[name] for name in tensors if name != moved}) | tensors


def _place(root: Path, name: str) -> Path:
    """The path of a file that is about to be written. Its folder is made."""
    if "/" not in name:
        return root / name
    path = Path(os.path.normpath(root / name))
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def _symlink_or_copy(source: Path, path: Path) -> None:
    try:
        path.symlink_to(source)
    except OSError:  # Windows may refuse
        shutil.copyfile(source, path)
