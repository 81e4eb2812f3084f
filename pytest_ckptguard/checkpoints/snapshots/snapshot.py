"""Reading a snapshot, and writing it out as a checkpoint of zeros. docs/references.md describes its JSON."""

import json
import posixpath
import tempfile
from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pytest_ckptguard.checkpoints.snapshots.gguf_record import gguf_file
from pytest_ckptguard.checkpoints.snapshots.pytorch_record import write_pytorch
from pytest_ckptguard.checkpoints.snapshots.sparse import SparseFile
from pytest_ckptguard.checkpoints.snapshots.tensor_table import TensorSpec, from_table
from pytest_ckptguard.errors import CannotBuild, CheckpointError
from pytest_ckptguard.formats.content import read_all
from pytest_ckptguard.formats.safetensors.container import encode_safetensors
from pytest_ckptguard.validator import CheckpointInfo, MalformedCheckpoint, ftw, names, safetensors, validate
from pytest_ckptguard.validator.files import is_inside_folder
from pytest_ckptguard.validator.json_text import parse_object, read_json_bytes
from pytest_ckptguard.validator.sharded import METADATA, WEIGHT_MAP

FORMAT = "ckptguard-snapshot"
VERSION = 1
_FILE_SIZE_LIMIT = 1 << 42
_SAFETENSORS_BITS = dict(safetensors.DTYPES.values())
_AGAIN = "take it again with `ckptguard snapshot`"


@dataclass
class Snapshot:
    """A snapshot that was read. A file's name is its path inside the checkpoint."""

    path: Path
    source: str
    is_folder: bool
    left_out: list[str]  # the model's other files, such as its tokenizer. A name with a final slash is a whole folder
    weights: list[str] = field(default_factory=list)  # the file that a loader opens, for each set of weights
    files: dict[str, SparseFile] = field(default_factory=dict)
    state_dicts: dict[str, dict[str, TensorSpec]] = field(default_factory=dict)  # the files that torch writes

    def write(self, root: Path) -> Path:
        """Write the model into the new folder ``root``, at its true size. Returns the folder or file to load."""
        try:
            root.mkdir(parents=True)
            for name, file in self.files.items():
                file.write(root / name)
            for name, tensors in self.state_dicts.items():
                write_pytorch(tensors, root / name)
        except OSError as error:
            raise CannotBuild(f"the snapshot {self.path} cannot be written out in {root}: {error}") from None
        return root if self.is_folder else root / self.weights[0]

    def info(self) -> CheckpointInfo:
        """What ``validate`` reads from the model. Raises CheckpointError if that is malformed."""
        with tempfile.TemporaryDirectory(prefix="ckptguard-") as folder:
            try:
                return validate(self.write(Path(folder, "model")))
            except MalformedCheckpoint as error:
                raise CheckpointError(f"the snapshot {self.path} is damaged: {error}; {_AGAIN}") from None


def is_snapshot(path: Path) -> bool:
    """Whether a reference is meant as a snapshot. The name decides, so that a damaged one is reported as such."""
    is_index = names.is_index(path.name) or path.name.endswith((ftw.INDEX_NAME, ".weights.json"))
    return path.suffix.lower() == ".json" and not is_index and not path.is_dir()


def is_snapshot_text(content: bytes) -> bool:
    """Whether these are the bytes of a snapshot, of any version. One that is cut short is known by its start."""
    try:
        return bool(parse_object(content, "", unique_keys=False).get("format") == FORMAT)
    except MalformedCheckpoint:
        return b"".join(content[:100].split()).startswith(f'{{"format":"{FORMAT}"'.encode())


def read_snapshot(path: Path, renamed: Mapping[str, str] | None = None) -> Snapshot:
    """Read a snapshot. Raises CheckpointError for one that is absent, damaged or newer than this version.

    ``renamed`` replaces the last part of its tensors' names.
    """
    try:
        document = parse_object(read_json_bytes(path.parent, path.name), path.name)
    except MalformedCheckpoint as error:
        raise CheckpointError(f"the snapshot {path} cannot be read: {error}. Restore it, or {_AGAIN}") from None
    if document.get("format") != FORMAT:
        raise CheckpointError(f'{path} is not a snapshot, which has "format": "{FORMAT}"')
    version = document.get("version")
    if type(version) is not int or version != VERSION:
        advice = "upgrade pytest-ckptguard" if type(version) is int and version > VERSION else _AGAIN
        raise CheckpointError(
            f"the snapshot {path} has the version {version!r:.40}, and this release reads version {VERSION}; {advice}"
        )
    try:
        for old, new in (renamed or {}).items():
            document["weights"] = json.loads(json.dumps(document["weights"]).replace(f'.{old}"', f'.{new}"'))
        return _decode(document, path)
    except KeyError as error:
        raise CheckpointError(f"the snapshot {path} is damaged: an entry lacks the key {error}; {_AGAIN}") from None
    except (ValueError, TypeError, AttributeError, ArithmeticError, RecursionError) as error:
        raise CheckpointError(f"the snapshot {path} is damaged: {error}; {_AGAIN}") from None


def _decode(document: dict[str, Any], path: Path) -> Snapshot:
    snapshot = Snapshot(
        path, _typed(document, "source", str), _typed(document, "is_folder", bool), _typed(document, "left_out", list)
    )
    for name, config in _typed(document, "configs", dict).items():
        snapshot.files[name] = _json_file(config)
    for name, text in _typed(document, "texts", dict).items():
        snapshot.files[name] = SparseFile.of(text.encode(errors="surrogateescape"))
    for entry in _typed(document, "weights", list):
        _add_weights(snapshot, entry)
    if not all(isinstance(name, str) for name in snapshot.left_out):
        raise TypeError("left_out must be a list of names")
    if not snapshot.weights:
        raise ValueError("it lists no weights")
    for name in (*snapshot.files, *snapshot.state_dicts):
        if not is_inside_folder(name) or not name.isprintable():
            raise ValueError(f"{name!r} is not the name of a file inside a checkpoint")
    for name, file in snapshot.files.items():
        if file.size > _FILE_SIZE_LIMIT:
            raise ValueError(f"{name} would be larger than the limit of {_FILE_SIZE_LIMIT >> 40} TiB")
    return snapshot


def _typed(entry: Mapping[str, Any], key: str, kind: type) -> Any:
    if not isinstance(entry[key], kind):
        raise TypeError(f"{key} must be a {kind.__name__}, not {entry[key]!r:.80}")
    return entry[key]


def _add_weights(snapshot: Snapshot, entry: dict[str, Any]) -> None:
    if entry["format"] == "ftw":
        name = _typed(entry, "file", str)
        index = ftw.parse_ftw(json.dumps(entry["index"]).encode(), name)
        snapshot.files[name] = _json_file(index)
        snapshot.files |= {ftw.shard_path(name, shard): SparseFile(b"", shard["nbytes"]) for shard in index["shards"]}
        snapshot.weights.append(name)
        return
    files = _typed(entry, "files", dict)
    if not files:
        raise ValueError("a set of weights has no files")
    for name, file in files.items():
        if entry["format"] == "safetensors":
            snapshot.files[name] = _safetensors_file(file)
        elif entry["format"] == "gguf":
            snapshot.files[name] = gguf_file(file)
        elif entry["format"] == "pytorch":
            snapshot.state_dicts[name] = _typed_tensors(file, ftw.DTYPE_SIZES, "torch")
        else:
            raise ValueError(f"the format {entry['format']!r:.80} is unknown")
    if "index" in entry:
        name = _typed(entry["index"], "file", str)
        snapshot.files[name] = _index_file(name, entry["index"][METADATA], files)
        snapshot.weights.append(name)
    else:
        snapshot.weights.append(next(iter(files)))


def _json_file(document: Any) -> SparseFile:
    return SparseFile.of(json.dumps(document, indent=2).encode() + b"\n")


def _index_file(name: str, metadata: dict[str, Any], shards: dict[str, Any]) -> SparseFile:
    weight_map: dict[str, str] = {}
    for shard, entry in shards.items():
        weight_map |= dict.fromkeys(
            from_table(entry["tensors"]), posixpath.relpath(shard, posixpath.dirname(name) or ".")
        )
    return _json_file({METADATA: metadata, WEIGHT_MAP: dict(sorted(weight_map.items()))})


def _typed_tensors(entry: dict[str, Any], dtypes: Container[str], owner: str) -> dict[str, TensorSpec]:
    tensors = from_table(entry["tensors"])
    for name, (dtype, _) in tensors.items():
        if dtype not in dtypes:
            raise ValueError(f"{name} has the dtype {dtype}, which {owner} lacks")
    return tensors


def _safetensors_file(entry: dict[str, Any]) -> SparseFile:
    specs = _typed_tensors(entry, _SAFETENSORS_BITS, "safetensors")
    # Widest first, as the format's own writer has them, so that every tensor is aligned.
    order = sorted(specs, key=lambda name: (-_SAFETENSORS_BITS[specs[name].dtype], name))
    tensors = {name: specs[name].without_data(8, _SAFETENSORS_BITS[specs[name].dtype]) for name in order}
    head = read_all(next(encode_safetensors(tensors, entry.get("metadata"))))
    return SparseFile(head, len(head) + sum(tensor.nbytes for tensor in tensors.values()))
