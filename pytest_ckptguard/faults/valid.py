"""The group ``valid``: other forms of the same checkpoint, all of which a loader must take."""

import hashlib
import os
import stat
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from pytest_ckptguard.errors import CannotBuild
from pytest_ckptguard.faults.case import Case, Fault
from pytest_ckptguard.formats.content import Link, write_entry
from pytest_ckptguard.formats.json_text import dump, respaced, reversed_keys
from pytest_ckptguard.workspace import CaseWorkspace

_ODD_FOLDER = "ckptguard mod\u00e8les (copie 1)"


def _linked(workspace: CaseWorkspace, folder: Path) -> Path:
    blobs, snapshots = folder / "blobs", folder / "snapshots"
    blobs.mkdir()
    root = workspace.root_in(snapshots)
    for name in workspace.layout.names:
        blob = blobs / hashlib.sha256(os.fsencode(name)).hexdigest()
        workspace.link(name, blob)
        link = root / name
        link.parent.mkdir(parents=True, exist_ok=True)
        write_entry(link, Link(os.path.relpath(blob, link.parent)))
    return workspace.loader_path(root)


def _read_only(workspace: CaseWorkspace, folder: Path) -> Path:
    # This reaches the copy through its links, and `restore` undoes it.
    path = workspace.write(folder)
    for name in workspace.layout.names:
        (workspace.root_in(folder) / name).chmod(stat.S_IRUSR | stat.S_IRGRP | stat.S_IROTH)
    return path


def _odd_path(workspace: CaseWorkspace, folder: Path) -> Path:
    try:
        (folder / _ODD_FOLDER).mkdir()
    except (OSError, UnicodeError) as error:
        raise CannotBuild(f"a folder's name cannot have accents here: {error}") from None
    return workspace.write(folder / _ODD_FOLDER)


def _unrelated(workspace: CaseWorkspace, folder: Path) -> Path:
    notes = b"Not part of the model.\n"
    files = {"ckptguard-notes.txt": notes, ".ckptguard": b"", "ckptguard-logs/ckptguard.log": notes}
    return workspace.write(folder, files)


TREE_VARIANTS = (
    Fault("hub-links", "every file is a link to a blob with no suffix, as in the Hugging Face cache", _linked),
    Fault("read-only", "every file is read-only", _read_only),
    Fault("odd-path", "the path has spaces, brackets and an accent", _odd_path),
    Fault("unrelated-files", "a text file, a hidden file and a folder lie beside the checkpoint's files", _unrelated),
)
CONFIG_VARIANTS = (
    Fault("config-key-order", "the config's keys are in reverse order", lambda config: dump(reversed_keys(config))),
    Fault("config-whitespace", "the config has tabs, CRLF and more spaces", respaced),
    Fault("config-unknown-key", "the config has one more key", lambda config: dump({**config, "ckptguard_note": "ok"})),
)
VARIANTS = (*TREE_VARIANTS, *CONFIG_VARIANTS)


def cases(workspace: CaseWorkspace, exhaustive: bool) -> Iterator[Case]:
    """The variants that apply to every format."""
    # ONNX forbids links to its external data.
    takes_links = not any(name.endswith(".onnx") for name in workspace.layout.names)
    for variant in TREE_VARIANTS:
        if takes_links or variant.how is not _linked:
            yield Case("valid", variant.name, "", variant.summary, partial(variant.how, workspace))
    if name := workspace.layout.config_file:
        for rewrite in CONFIG_VARIANTS:
            write = partial(workspace.write, changes={name: rewrite.how(workspace.layout.config or {})})
            yield Case("valid", rewrite.name, name, rewrite.summary, write)
