"""The group ``references``: real models, or snapshots of them, which the loader must go on loading."""

import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from pytest_ckptguard.checkpoints.faults.case import Case, Fault, MustLoad, StandIn, Subject, WholeSection
from pytest_ckptguard.checkpoints.faults.groups import REFERENCES_GROUP as GROUP
from pytest_ckptguard.checkpoints.parts.part import Kind
from pytest_ckptguard.checkpoints.snapshots import Snapshot, is_snapshot, read_snapshot
from pytest_ckptguard.checkpoints.snapshots.chosen_files import is_tokenizer
from pytest_ckptguard.checkpoints.workspace import CaseWorkspace
from pytest_ckptguard.checkpoints.workspace.source import copy_files
from pytest_ckptguard.errors import CannotBuild, CheckpointError
from pytest_ckptguard.formats.content import Entry, zeros
from pytest_ckptguard.formats.layout import list_folder
from pytest_ckptguard.support.text import shortened
from pytest_ckptguard.validator import CheckpointInfo, MalformedCheckpoint, validate

LOAD = Fault("load", "a checkpoint or a snapshot that the setting `references` matches")
_WEIGHTS = {"weight", "bias", "gamma", "beta"}  # no loader asks more of their values than of the family's own


def cases(subject: Subject) -> Iterator[Case]:
    """One case for each reference. Raises CheckpointError for an invalid one, which is no fault of the loader."""
    workspace = subject.workspace
    for name, path in subject.references.items():
        if is_snapshot(path):
            snapshot = read_snapshot(path)
            description = f"the snapshot {path.name} of {snapshot.source}, at its true size and filled with zeros"
            write = partial(_write_snapshot, workspace, snapshot)
            expected = replace(_expected_of(snapshot, subject), renamed=_with_other_names(snapshot, subject))
        else:
            description = f"a copy of the reference {path.name}"
            write = partial(_write_copy, workspace, path, _read(path))
            expected = MustLoad(is_real_size=True)
        yield Case(GROUP, LOAD.name, name, description, write, expected)


def _expected_of(snapshot: Snapshot, subject: Subject) -> MustLoad:
    """A snapshot has no values and lacks files, so a loader that needs either is not judged by it.

    The family's own files never fill the holes, since no real model has the tokenizer of another.
    """
    folders = tuple(name for name in snapshot.left_out if name.endswith("/"))
    lacks_tokenizer = any(map(is_tokenizer, snapshot.left_out))  # its files may have other names than the family's
    absent = [
        name
        for name in subject.workspace.layout.names
        if name not in snapshot.files
        and (name in snapshot.left_out or name.startswith(folders) or (lacks_tokenizer and is_tokenizer(name)))
    ]

    without = f" and without {shortened(', '.join(absent), 200)}" if absent else ""
    why = (
        f"the loader also refuses the family's own checkpoint when that is filled with zeros{without}, as this "
        "snapshot is; record the files that it needs with `ckptguard snapshot --include`, or use the real model"
    )
    lacks = tuple(name for name in snapshot.left_out if name not in folders)
    return MustLoad(is_real_size=True, lacks=lacks, zeroed=StandIn(partial(_write_stand_in, subject, absent), why))


def _write_stand_in(subject: Subject, absent: list[str], folder: Path) -> Path:
    """Write the family's own checkpoint as a snapshot would have it: filled with zeros, and without ``absent``."""
    changes: dict[str, Entry] = {}
    for layout in (part.layout for part in subject.parts if Kind.TENSORS in part.kind):
        tensors = layout.format.tensors
        zeroed = {name: replace(each, content=partial(zeros, each.nbytes)) for name, each in tensors.items()}
        changes |= layout.with_tensors(zeroed) if zeroed else {}
    path = subject.workspace.write(folder, changes | dict.fromkeys(absent))
    for emptied in sorted({parent for name in absent for parent in Path(name).parents[:-1]}, reverse=True):
        with suppress(OSError):  # it has other files
            (subject.workspace.root_in(folder) / emptied).rmdir()
    return path


def _with_other_names(snapshot: Snapshot, subject: Subject) -> StandIn | None:
    """Rename the kinds of tensor that only the snapshot has. Raises CheckpointError if it is not valid."""
    try:
        sets = snapshot.info().weights.values()
    except CannotBuild:
        return None  # its case is skipped for the same reason
    own = {_kind_of(name) for part in subject.parts for name in part.layout.format.tensors}
    kinds = sorted({_kind_of(name) for weights in sets for name in weights.tensors} - own - _WEIGHTS)
    if not kinds:
        return None

    def write(folder: Path) -> Path:
        renamed = read_snapshot(snapshot.path, {kind: f"ckptguard_{number}" for number, kind in enumerate(kinds)})
        return _write_snapshot(subject.workspace, renamed, folder)

    listed = shortened(", ".join(kinds), 200)
    return StandIn(write, f"the loader may check the values of {listed}, which are zeros here; use the real model")


def _kind_of(tensor: str) -> str:
    return tensor.rpartition(".")[2]


def _read(path: Path) -> CheckpointInfo:
    try:
        return validate(path)
    except MalformedCheckpoint as error:
        raise CheckpointError(
            f"the reference {path} is not a valid checkpoint: {error}. Mend it, or narrow the setting `references`"
        ) from None


def _write_snapshot(workspace: CaseWorkspace, snapshot: Snapshot, folder: Path) -> Path:
    root = workspace.root_in(folder)
    snapshot.write(root)
    return _loader_path(workspace, root, snapshot.weights[0])


def _write_copy(workspace: CaseWorkspace, path: Path, info: CheckpointInfo, folder: Path) -> Path:
    """A copy and no link, since a loader may write to its files."""
    source = path if info.is_folder else path.parent
    first = next(iter(info.weights.values()), None)
    if info.is_folder:
        files, empty_folders = list_folder(path)
    else:
        # ONNX keeps its data in a file such as model.onnx.data.
        beside = [file.name for file in source.iterdir() if path.suffix == ".onnx" and file.name.startswith(path.name)]
        files, empty_folders = sorted({path.name, *(first.files if first else ()), *beside}), []
    root = workspace.root_in(folder)
    try:
        size = sum((source / name).stat().st_size for name in files)
        if size > shutil.disk_usage(folder).free // 2:
            raise CannotBuild(
                f"a copy of the reference {path} would take {size >> 20:,} MiB, over half of the free room in "
                f"{folder}; use a snapshot of it, from `ckptguard snapshot`"
            )
        copy_files(source, root, files, empty_folders)
    except OSError as error:
        raise CannotBuild(f"the reference {path} cannot be copied: {error}") from None
    return _loader_path(workspace, root, first.file if first else path.name)


def _loader_path(workspace: CaseWorkspace, root: Path, weights: str) -> Path:
    """A loader gets a folder or a file, as it does for the family's own checkpoint."""
    return root if workspace.layout.is_folder else root / weights


SECTIONS = (WholeSection(GROUP, [LOAD], cases),)
