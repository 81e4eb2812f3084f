"""The copy of a valid checkpoint from which every case is written."""

import copy
import itertools
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

from pytest_ckptguard.errors import CheckpointError
from pytest_ckptguard.formats.checkpoint import Checkpoint
from pytest_ckptguard.formats.content import Changes, Span, link_or_copy, write_entry
from pytest_ckptguard.formats.layout import Layout
from pytest_ckptguard.model.structure import ModelStructure
from pytest_ckptguard.scratch import remove_tree
from pytest_ckptguard.workspace.source import CHECKPOINT_FOLDER, SourceCheckpoint
from pytest_ckptguard.workspace.stamps import FileStamp, time_shows_mapped_writes

# Fills an empty folder and returns the path that a loader takes. It may raise CannotBuild.
Writer = Callable[[Path], Path]
_numbers = itertools.count()


class CaseWorkspace:
    """The worker's one copy of a valid checkpoint; cases hard-link to the files that they leave alone."""

    def __init__(self, origin: SourceCheckpoint, path: Path, sources: Callable[[], Changes]) -> None:
        """``path`` is written already, and ``sources`` gives its files again."""
        self.layout = Layout.read(path)
        self._origin = origin
        self._sources = sources
        self._folder_name = self.layout.root.name
        self._paths = {name: os.fspath(self.layout.root / name) for name in self.layout.names}
        self._trust_time = time_shows_mapped_writes(self.layout.root.parent.parent)
        self._stamps = {name: FileStamp(Path(file), self._trust_time) for name, file in self._paths.items()}
        self._other_form: CaseWorkspace | None = None
        self._forms = [self]  # this copy and every other form, of all views
        self._linked: set[str] = set()  # the files that cases have linked to since the last ``restore``

    @classmethod
    def of(cls, valid: Path | Checkpoint, folder: Path, size_limit: float) -> "CaseWorkspace":
        """Copy into ``folder``, which is empty. ``size_limit`` is in MiB. Raises CheckpointError with the way out."""
        folder = Path(os.path.abspath(folder))
        origin = SourceCheckpoint(valid, folder / "origin", size_limit)

        def sources() -> Changes:
            origin.require_intact()
            return {name: Span.of(origin.root / name) for name in origin.names}

        # The folder keeps its name, from which some loaders tell the family.
        root = folder / "copy" / (origin.root.name or CHECKPOINT_FOLDER)
        try:
            root.mkdir(parents=True)
            _write_entries(os.fspath(root), sources())
        except OSError as error:
            raise CheckpointError(
                f"the valid checkpoint {valid} cannot be copied to {folder}: {error}. "
                "Check that it can be read, and that the temporary folder has room"
            ) from None
        return cls(origin, root / origin.path.relative_to(origin.root), sources)

    @cached_property
    def structure(self) -> ModelStructure:
        return ModelStructure(self.layout)

    def with_layout(self, layout: Layout) -> "CaseWorkspace":
        """A view of the same files whose cases damage another part. ``layout`` has the same path and names."""
        view = copy.copy(self)
        view.layout, view._other_form = layout, None
        vars(view).pop("structure", None)
        return view

    def is_copy_of(self, valid: Path | Checkpoint) -> bool:
        return self._origin.is_same(valid)

    @contextmanager
    def case_folder(self, parent: Path) -> Iterator[Path]:
        """Give an empty folder for one case. Afterwards it is removed, and the valid copy is repaired."""
        folder = parent / str(next(_numbers))
        folder.mkdir()
        try:
            yield folder
        finally:
            remove_tree(folder)
            self.restore()

    def restore(self) -> None:
        """Undo whatever a loader did to the copy through a case's links."""
        linked = {name for form in self._forms for name in form._linked}  # the forms share files of the same name
        for form in self._forms:
            form._restore(linked)

    def link(self, name: str, path: str | Path) -> None:
        """Put the file ``name`` at ``path``."""
        self._linked.add(name)
        link_or_copy(self._paths[name], path)

    def write(self, folder: Path, changes: Changes | None = None) -> Path:
        """The checkpoint with ``changes``, in a new subfolder of ``folder``. Returns what a loader takes."""
        root = f"{folder}{os.sep}{self._folder_name}"
        changes = changes or {}
        os.mkdir(root)
        for name in self._paths:
            if name not in changes:
                self.link(name, _place(root, name))
        _write_entries(root, changes)
        return self.loader_path(root)

    def writer(self, changes: Callable[[], Changes]) -> Writer:
        return lambda folder: self.write(folder, changes())

    def root_in(self, folder: Path) -> Path:
        """Where ``write`` puts the files."""
        return folder / self._folder_name

    def loader_path(self, root: str | Path) -> Path:
        return Path(root) if self.layout.is_folder else Path(root, self.layout.path.name)

    def in_other_form(self, changes: Callable[[], Changes]) -> "CaseWorkspace":
        """The same model stored another way. It is written at the first call, and restored with this copy."""

        def sources() -> Changes:
            return {**{name: Span.of(Path(path)) for name, path in self._paths.items()}, **changes()}

        if self._other_form is None:
            folder = Path(tempfile.mkdtemp(dir=self.layout.root.parent.parent))
            self._other_form = CaseWorkspace(self._origin, self.write(folder, changes()), sources)
            self._forms.append(self._other_form)
        return self._other_form

    def _restore(self, linked: set[str]) -> None:
        damaged = [name for name, stamp in self._stamps.items() if not stamp.holds(name in linked)]
        sources = self._sources() if damaged else {}
        for name in damaged:
            # A new file, since the loader may still have the old one open or mapped.
            path = Path(self._paths[name])
            path.unlink(missing_ok=True)
            write_entry(path, sources[name])
            self._stamps[name] = FileStamp(path, self._trust_time)
        self._linked.clear()


def _write_entries(root: str, entries: Changes) -> None:
    for name, entry in entries.items():
        write_entry(_place(root, name), entry)


def _place(root: str, name: str) -> str:
    """The path of a file to be, whose folder now exists. Paths are strings here, as this runs for every case."""
    if "/" not in name:
        return f"{root}{os.sep}{name}"
    path = os.path.normpath(os.path.join(root, name))
    os.makedirs(os.path.dirname(path), exist_ok=True)
    return path
