"""The group ``valid``: the same checkpoint as it may lie on any disk. A loader must take each variant."""

import hashlib
import json
import os
import posixpath
import re
import stat
import struct
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from pytest_ckptguard.checkpoints.faults.case import (
    Case,
    Fault,
    MustMatch,
    Section,
    Subject,
    WholeSection,
)
from pytest_ckptguard.checkpoints.parts.part import Kind
from pytest_ckptguard.checkpoints.workspace import CaseWorkspace
from pytest_ckptguard.errors import CannotBuild
from pytest_ckptguard.formats.base import Config
from pytest_ckptguard.formats.common_rules import JSON_STRING, UNESCAPED, escaped
from pytest_ckptguard.formats.content import Link, write_entry
from pytest_ckptguard.formats.json_text import dump, respaced, reversed_keys
from pytest_ckptguard.formats.layout import Layout, make_folders

_NOTE = "ckptguard_note"
_READ_ONLY = stat.S_IRUSR | stat.S_IRGRP | stat.S_IROTH
_APPLE_DOUBLE = struct.pack(">II16sH", 0x00051607, 0x00020000, b"Mac OS X".ljust(16), 0).ljust(4096, b"\0")


def takes_links(layout: Layout) -> bool:
    """Whether the readers of every format in the checkpoint take a file that is a symbolic link."""
    # An ONNX file may be in a part that is not the main one.
    return layout.format.takes_links and not any(name.endswith(".onnx") for name in layout.names)


def write_linked(workspace: CaseWorkspace, folder: Path) -> Path:
    """Write the checkpoint as the Hugging Face cache holds it."""
    blobs, snapshots = folder / "blobs", folder / "snapshots"
    blobs.mkdir()
    root = workspace.root_in(snapshots)
    for name in workspace.layout.names:
        blob = blobs / hashlib.sha256(os.fsencode(name)).hexdigest()
        workspace.link(name, blob)
        link = root / name
        link.parent.mkdir(parents=True, exist_ok=True)
        write_entry(link, Link(os.path.relpath(blob, link.parent)))
    make_folders(root, workspace.layout.empty_folders)
    return workspace.loader_path(root)


def _linked_folder(workspace: CaseWorkspace, folder: Path) -> Path:
    (folder / "ckptguard-store").mkdir()
    workspace.write(folder / "ckptguard-store")
    try:
        workspace.root_in(folder).symlink_to(workspace.root_in(folder / "ckptguard-store"), target_is_directory=True)
    except (OSError, NotImplementedError) as error:
        raise CannotBuild(f"symbolic links cannot be made here: {error}") from None
    return workspace.loader_path(workspace.root_in(folder))


def _read_only(workspace: CaseWorkspace, folder: Path) -> Path:
    path = workspace.write(folder)
    files = [workspace.root_in(folder) / name for name in workspace.layout.names]
    for file in files:
        file.chmod(_READ_ONLY)
        try:
            file.open("r+b").close()  # on Windows, os.access looks only at the file's attribute
        except PermissionError:
            continue
        raise CannotBuild("this user may write to a read-only file, as root may; run the test as another user")
    return path


def _below(name: str) -> Callable[[CaseWorkspace, Path], Path]:
    def write(workspace: CaseWorkspace, folder: Path) -> Path:
        try:
            (folder / name).mkdir()
        except (OSError, UnicodeError) as error:
            raise CannotBuild(f"a folder cannot have the name {name!a} here: {error}") from None
        return workspace.write(folder / name)

    return write


def _unrelated(workspace: CaseWorkspace, folder: Path) -> Path:
    notes = b"Not part of the model.\n"
    files = {"ckptguard-notes.txt": notes, ".ckptguard": b"", "ckptguard-logs/ckptguard.log": notes}
    return workspace.write(folder, files)


def _joined_by(files_of: Callable[[str], dict[str, bytes]]) -> Callable[[CaseWorkspace, Path], Path]:
    """``files_of`` gets the name of each file, and gives what is added for it."""

    def write(workspace: CaseWorkspace, folder: Path) -> Path:
        names = workspace.layout.names
        added = {other: data for name in names for other, data in files_of(name).items() if other not in names}
        return workspace.write(folder, added)

    return write


def _system_files(name: str) -> dict[str, bytes]:
    folder, file = posixpath.split(name)
    files = {f"._{file}": _APPLE_DOUBLE, ".DS_Store": b"\0\0\0\1Bud1", "desktop.ini": "[Shell]\r\n".encode("utf-16")}
    return {posixpath.join(folder, other): data for other, data in files.items()}


def _download_files(name: str) -> dict[str, bytes]:
    return {
        ".gitattributes": b"*.safetensors filter=lfs diff=lfs merge=lfs -text\n",
        "README.md": b"---\nlicense: mit\n---\n",
        f".cache/huggingface/download/{name}.lock": b"",
        f".cache/huggingface/download/{name}.metadata": b"0123abcd\n0123abcd\n1700000000.0\n",
        f"{name}.ckptguard.sha256": b"0123abcd" * 8 + b"\n",
    }


def _with_decoys(config: Config) -> bytes:
    decoys = {key: value + 1 if type(value) is int else None for key, value in config.items()}
    return dump({f"{_NOTE}_1": [decoys], **config, f"{_NOTE}_2": json.dumps(decoys)})


def _with_other_numbers(config: Config) -> bytes:
    """Each float has an exponent and no point, so that a parser of YAML or of plain decimals misreads it."""

    def respelt(found: re.Match[str]) -> str:
        if found["whole"] is None:
            return found[0]
        exponent = int(found["exponent"] or 0) - len(found["fraction"])
        return f"{int(found['whole'] + found['fraction'])}E{exponent:+}"

    pattern = JSON_STRING + r"|(?P<whole>\d+)\.(?P<fraction>\d+)(?:e(?P<exponent>[-+]\d+))?"
    return re.sub(pattern, respelt, json.dumps(config)).encode()


FOLDER_VARIANTS = (
    Fault("hub-links", "every file is a link to a blob with no suffix, as in the Hugging Face cache", write_linked),
    Fault("read-only", "every file is read-only", _read_only),
    Fault("odd-path", "the path has spaces, brackets and an accent", _below("ckptguard mod\u00e8les (copie 1)")),
    Fault("unrelated-files", "a text file, a hidden file and a folder lie beside the checkpoint's files", _unrelated),
    Fault("glob-path", "the path has `run[1]`, which a glob takes for a pattern", _below("ckptguard-run[1]")),
    Fault("special-path", "the path has `#`, `%20`, braces, a plus and a quote", _below("ckptguard #1 %20 {0} c++ 'a")),
    Fault(
        "dotted-path", "the path has dots and the suffixes of formats", _below("ckptguard-1.5.gguf.bin.safetensors.d")
    ),
    Fault("linked-folder", "the checkpoint's folder is a link", _linked_folder),
    Fault(
        "system-files",
        "macOS and Windows have left their files, such as `._model.safetensors`",
        _joined_by(_system_files),
    ),
    Fault("download-files", "a download has left a model card, checksums and a `.cache`", _joined_by(_download_files)),
)
SECOND_LOAD = Fault("second-load", "the same checkpoint is loaded again, into any model that the test keeps")
CONFIG_VARIANTS = (
    Fault("config-key-order", "the config's keys are in reverse order", lambda config: dump(reversed_keys(config))),
    Fault("config-whitespace", "the config has tabs, CRLF and more spaces", respaced),
    Fault("config-unknown-key", "the config has one more key", lambda config: dump({**config, _NOTE: "ok"})),
    Fault(
        "config-utf8",
        "the config holds UTF-8 that is not escaped, and no space or line end",
        lambda config: json.dumps({**config, _NOTE: UNESCAPED}, ensure_ascii=False, separators=(",", ":")).encode(
            errors="backslashreplace"
        ),
    ),
    Fault(
        "config-escapes", "keys and strings have `\\u` escapes", lambda config: escaped({**config, _NOTE: UNESCAPED})
    ),
    Fault("config-decoys", "unknown keys hold the config's own keys again, with other values", _with_decoys),
    Fault("config-exponents", "a float such as 10000.0 is written as `100000E-1`", _with_other_numbers),
)


def folder_cases(subject: Subject) -> Iterator[Case]:
    """The variants of the checkpoint as a whole."""
    workspace = subject.workspace
    may_link = takes_links(workspace.layout)
    for variant in FOLDER_VARIANTS:
        if may_link or variant.how not in (write_linked, _linked_folder):
            yield Case("valid", variant.name, "", variant.summary, partial(variant.how, workspace), MustMatch())
    yield Case("valid", SECOND_LOAD.name, "", SECOND_LOAD.summary, workspace.write, MustMatch(is_repeat=True))


def config_cases(workspace: CaseWorkspace, exhaustive: bool) -> Iterator[Case]:
    """The variants of a config's JSON text."""
    name, config = workspace.layout.config_file, workspace.layout.config
    if name and config is not None and not workspace.layout.has_yaml_config:
        for variant in CONFIG_VARIANTS:
            write = workspace.writer(partial(_rewritten, name, variant.how, config))
            yield Case("valid", variant.name, name, variant.summary.replace("the config", name, 1), write, MustMatch())


def _rewritten(name: str, text: Callable[[Config], bytes], config: Config) -> dict[str, bytes]:
    return {name: text(config)}


SECTIONS = (
    WholeSection("valid", (*FOLDER_VARIANTS, SECOND_LOAD), folder_cases),
    Section("valid", Kind.CONFIG, CONFIG_VARIANTS, config_cases),
)
