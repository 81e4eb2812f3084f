"""The group ``file``: what a failed download or a wrong copy does to a file, in any format."""

import posixpath
import struct
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import numpy as np

from pytest_ckptguard.checkpoints.faults.case import (
    Case,
    Fault,
    MustRefuse,
    Section,
)
from pytest_ckptguard.checkpoints.parts.part import Kind
from pytest_ckptguard.checkpoints.workspace import CaseWorkspace
from pytest_ckptguard.formats.base import NOT_A_FILE, NOT_FOUND, Extent
from pytest_ckptguard.formats.content import CHUNK, DANGLING_LINK, Changes, Entry, Folder, Link, Span, read_all
from pytest_ckptguard.formats.layout import Layout
from pytest_ckptguard.formats.registry import LFS_SIGNATURE, read_head
from pytest_ckptguard.formats.safetensors import Safetensors, encode_safetensors
from pytest_ckptguard.formats.sharded import Sharded
from pytest_ckptguard.formats.tensor import Tensor
from pytest_ckptguard.validator.names import MODEL, holds_weights, is_index, model_key

_LFS_POINTER = LFS_SIGNATURE + b".github.com/spec/v1\noid sha256:" + b"0123456789abcdef" * 4 + b"\nsize %d\n"
_HTML_PAGE = b"<!DOCTYPE html>\n<html><head><title>404 Not Found</title></head><body>Not Found</body></html>\n"
_EMPTY_GGUF = b"GGUF" + struct.pack("<IQQ", 3, 0, 0) + bytes(8)

# Gets the valid file and its extent. Returns the entry in its place, or the valid file where that would be no fault.
Damage = Callable[[Span, Extent], Entry]


def _cut(length: Callable[[Extent], int]) -> Damage:
    def damage(valid: Span, extent: Extent) -> Entry:
        kept = Span(valid.path, 0, length(extent))
        return kept if 0 < kept.length < extent.data_end else valid

    return damage


def _replaced(content: Callable[[Span], bytes]) -> Damage:
    def damage(valid: Span, extent: Extent) -> Entry:
        data = content(valid)
        # A file of bare data is known by its size alone, and one that has room to spare may be of any larger size.
        has_wrong_size = len(data) < extent.data_end or extent.data_end == valid.length != len(data)
        return data if extent.header_end or has_wrong_size else valid

    return damage


def _zeros(valid: Span, extent: Extent) -> Entry:
    whole, rest = divmod(valid.length, CHUNK)
    return [bytes(CHUNK)] * whole + [bytes(rest)] if extent.header_end else valid


def _other_format(valid: Span) -> bytes:
    if Safetensors.recognises(valid.path, read_head(valid.path)):
        return _EMPTY_GGUF
    return read_all(encode_safetensors({"ckptguard": Tensor.of(np.zeros(3, np.float32))}, None))


ACCIDENTS = (
    Fault("empty", "the file is empty", _replaced(lambda _: b"")),
    Fault("lfs-pointer", "the file is a Git LFS pointer", _replaced(lambda valid: _LFS_POINTER % valid.length)),
    Fault("html", "the file is an HTML page", _replaced(lambda _: _HTML_PAGE)),
    Fault("absent", "the file is absent", lambda *_: None),
    Fault("dangling-link", "the file is a link to nothing", lambda *_: DANGLING_LINK),
    Fault("folder", "the file is a folder", lambda *_: Folder()),
    Fault("link-loop", "the file is a link to itself", lambda valid, _: Link(valid.path.name)),
)
FAULTS = (
    Fault("cut-magic", "the file ends after three bytes", _cut(lambda extent: 3 if extent.header_end > 7 else 0)),
    Fault("cut-header", "the file ends inside its header", _cut(lambda extent: extent.header_end // 2)),
    Fault("cut-data", "the file ends inside its data", _cut(lambda extent: sum(extent) // 2)),
    Fault("cut-last-byte", "the file lacks the last byte of its data", _cut(lambda extent: extent.data_end - 1)),
    Fault("zeros", "the file has its size, and only zero bytes", _zeros),
    Fault("other-format", "the file is in another format, and does not hold the model", _replaced(_other_format)),
    *ACCIDENTS,
)
# The faults that leave no file to open, with the errors that are a refusal of each.
ABSENCES = {"absent": NOT_FOUND, "dangling-link": NOT_FOUND, "folder": NOT_A_FILE, "link-loop": (OSError,)}
# A refusal that says one of these has found the cause, even if it does not name the file.
_CAUSES = {"lfs-pointer": ("git-lfs", "git lfs", "lfs pointer"), "html": ("html",)}


def cases(workspace: CaseWorkspace, exhaustive: bool) -> Iterator[Case]:
    """Damage the main file, and the last shard or all of them."""
    layout = workspace.layout
    (main, main_extent), *shards = layout.format.files.items()
    faults: Iterable[Fault] = FAULTS
    moved: Changes = {}
    if isinstance(layout.format, Sharded):
        # Shards are whole without an index (the form `no-index`), and beside a damaged one if a glob finds them.
        moved = layout.placed(layout.format.hiding_shards())
    # Without the main file, a loader may rightly turn to the same weights in another format.
    if isinstance(layout.format, Sharded) or spare_weights(layout):
        faults = [fault for fault in FAULTS if fault.name not in ABSENCES]
    yield from file_cases(workspace, "file", layout.name_of(main), main_extent, faults, moved)
    for name, extent in shards if exhaustive else shards[-1:]:
        yield from file_cases(workspace, "file", layout.name_of(name), extent, FAULTS)


def spare_weights(layout: Layout) -> list[str]:
    """Files that hold the model once more, as ``pytorch_model.bin`` does beside ``model.safetensors``."""
    own = {layout.name_of(name) for name in layout.format.files}
    folder = posixpath.dirname(layout.name_of(layout.format.file.name))
    beside = (name for name in layout.names if name.rpartition("/")[0] == folder)
    keys = (MODEL, model_key(layout.format.file.name))
    files = {name: posixpath.basename(name) for name in beside if name not in own}
    return [name for name, file in files.items() if (holds_weights(file) or is_index(file)) and model_key(file) in keys]


def file_cases(
    workspace: CaseWorkspace,
    group: str,
    name: str,
    extent: Extent,
    faults: Iterable[Fault],
    also: Changes | None = None,
) -> Iterator[Case]:
    """A case for each of ``faults`` that is a fault in the file ``name``. Each has the changes of ``also`` too."""
    valid = Span.of(workspace.layout.root / name)
    for fault in faults:
        entry = fault.how(valid, extent)
        if entry is not valid:
            write = partial(workspace.write, changes={**(also or {}), name: entry})
            description = fault.summary.replace("the file", name, 1)
            names = (name.split("/")[-1], *_CAUSES.get(fault.name, ()))
            os_errors = ABSENCES.get(fault.name, ())
            yield Case(group, fault.name, name, description, write, MustRefuse(names, os_errors=os_errors))


SECTIONS = (Section("file", Kind.FILE, FAULTS, cases),)
