"""A malformed checkpoint that a project's own fixture made, as a group of one case."""

import os
import shutil
import tempfile
from pathlib import Path

from pytest_ckptguard.checkpoints.faults.case import (
    Case,
    MustRefuse,
    Plan,
)
from pytest_ckptguard.checkpoints.workspace import CaseWorkspace
from pytest_ckptguard.errors import CheckpointError
from pytest_ckptguard.formats.base import NOT_A_FILE, NOT_FOUND
from pytest_ckptguard.formats.checkpoint import Checkpoint
from pytest_ckptguard.formats.content import DANGLING_LINK, Link, write_entry


def plan_own(workspace: CaseWorkspace, name: str, value: Path | Checkpoint) -> Plan:
    """Plan the one case of the fixture ``name``, which returned ``value``."""
    if not isinstance(value, Checkpoint | str | os.PathLike):
        raise CheckpointError(f"the fixture {name} must return a path or a Checkpoint, not {value!r:.80}")
    source = value if isinstance(value, Checkpoint) else Path(os.path.abspath(value))
    if isinstance(source, Path) and not os.path.lexists(source):
        raise CheckpointError(
            f"the fixture {name} returned {source}, which does not exist, so a refusal would prove nothing. "
            "Return the path of a damaged checkpoint; the group `file` already tries one that is absent"
        )

    def write(folder: Path) -> Path:
        if isinstance(source, Checkpoint):
            return source.write(workspace.root_in(folder))
        root = workspace.root_in(folder)
        root.mkdir()
        # An index that is given as a file needs its shards.
        siblings = () if workspace.layout.is_folder else workspace.layout.names[1:]
        for entry in dict.fromkeys((source.name, *siblings)):
            try:
                (root / entry).parent.mkdir(parents=True, exist_ok=True)
                _copy(source.parent / entry, root / entry, folder, {source.parent.resolve() / entry: root / entry})
            except OSError as error:
                raise CheckpointError(
                    f"{source}, which the fixture {name} returned, cannot be copied: {error}"
                ) from None
        return root / source.name

    os_errors = () if isinstance(source, Checkpoint) else _os_errors(workspace, source)
    case = Case(name, "fixture", "", f"the checkpoint of the fixture {name}", write, MustRefuse(os_errors=os_errors))
    return Plan([case], workspace.write)


def _os_errors(workspace: CaseWorkspace, path: Path) -> tuple[type[OSError], ...]:
    """The errors that match what is absent, dangling or a folder where the valid checkpoint has a file."""
    layout = workspace.layout
    if layout.is_folder:
        files = [path / name for name in layout.names]
        files += [Path(folder, name) for folder, _, names in os.walk(path) for name in names]
    else:
        files = [path, *(path.parent / name for name in layout.names[1:])]
    if any(file.is_dir() for file in files):
        return NOT_A_FILE
    if layout.is_folder and path.is_file():
        return (*NOT_FOUND, NotADirectoryError)
    return () if all(file.exists() for file in files) else NOT_FOUND


def _copy(source: Path, target: Path, case_folder: Path, copies: dict[Path, Path]) -> None:
    """Copy a tree with its links, none of which then leads to a file of the user's. ``copies`` has the trees so far."""
    if source.is_symlink():
        write_entry(target, Link(os.path.relpath(_destination(source, case_folder, copies), target.parent)))
    elif source.is_dir():
        target.mkdir()
        for child in sorted(source.iterdir()):
            _copy(child, target / child.name, case_folder, copies)
    elif source.exists():
        shutil.copy(source, target)


def _destination(link: Path, case_folder: Path, copies: dict[Path, Path]) -> Path:
    """Where the copy of ``link`` leads. What lies outside the copied trees is copied too."""
    if not link.exists():
        return case_folder / DANGLING_LINK.target
    real = link.resolve()
    for source, target in copies.items():
        if real.is_relative_to(source):
            return target / real.relative_to(source)
    copies[real] = Path(tempfile.mkdtemp(prefix="ckptguard-", dir=case_folder), real.name)
    _copy(real, copies[real], case_folder, copies)
    return copies[real]
