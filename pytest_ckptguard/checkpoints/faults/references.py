"""The group ``references``: real models, or snapshots of them, which the loader must go on loading."""

import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from pytest_ckptguard.checkpoints.faults.case import (
    Case,
    Fault,
    MustLoad,
    Subject,
    WholeSection,
)
from pytest_ckptguard.checkpoints.faults.groups import REFERENCES_GROUP as GROUP
from pytest_ckptguard.checkpoints.snapshots import Snapshot, is_snapshot, read_snapshot
from pytest_ckptguard.checkpoints.workspace import CaseWorkspace
from pytest_ckptguard.errors import CannotBuild, CheckpointError
from pytest_ckptguard.formats.layout import list_folder, make_folders
from pytest_ckptguard.validator import CheckpointInfo, MalformedCheckpoint, names, validate

LOAD = Fault("load", "a checkpoint or a snapshot that the setting `references` matches")


def cases(subject: Subject) -> Iterator[Case]:
    """One case for each reference. Raises CheckpointError for an invalid one, which is no fault of the loader."""
    workspace = subject.workspace
    for name, path in subject.references.items():
        if is_snapshot(path):
            snapshot = read_snapshot(path)
            description = f"the snapshot {path.name} of {snapshot.source}, at its true size and filled with zeros"
            write = partial(_write_snapshot, workspace, snapshot)
            _require_valid(snapshot)
        else:
            description = f"a copy of the reference {path.name}"
            write = partial(_write_copy, workspace, path, _read(path))
        yield Case(GROUP, LOAD.name, name, description, write, MustLoad(is_real_size=True))


def _require_valid(snapshot: Snapshot) -> None:
    try:
        snapshot.info()
    except CannotBuild:
        return  # its case is skipped for the same reason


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
    # A snapshot has no tokenizer, and a loader may need one, so the family's own stands in.
    for name in snapshot.left_out:
        holds_weights = names.preference(Path(name).name) not in (None, names.Preference.UNKNOWN)
        if name in workspace.layout.names and not holds_weights and not (root / name).exists():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            workspace.link(name, root / name)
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
        for name in files:
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source / name, root / name)
        make_folders(root, empty_folders)
    except OSError as error:
        raise CannotBuild(f"the reference {path} cannot be copied: {error}") from None
    return _loader_path(workspace, root, first.file if first else path.name)


def _loader_path(workspace: CaseWorkspace, root: Path, weights: str) -> Path:
    """A loader gets a folder or a file, as it does for the family's own checkpoint."""
    return root if workspace.layout.is_folder else root / weights


SECTIONS = (WholeSection(GROUP, [LOAD], cases),)
