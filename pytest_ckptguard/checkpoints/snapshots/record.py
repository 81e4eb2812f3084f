"""Taking a snapshot of a file, a folder or a model on the Hugging Face Hub."""

import json
import os
import posixpath
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pytest_ckptguard.checkpoints.snapshots import hub, pytorch_record
from pytest_ckptguard.checkpoints.snapshots.gguf_record import record_gguf
from pytest_ckptguard.checkpoints.snapshots.snapshot import FORMAT, VERSION
from pytest_ckptguard.checkpoints.snapshots.tensor_table import TensorSpec, to_table
from pytest_ckptguard.errors import CheckpointError
from pytest_ckptguard.validator import MalformedCheckpoint, Weights, ftw, names, validate
from pytest_ckptguard.validator.gguf import read_gguf
from pytest_ckptguard.validator.safetensors import read_safetensors

# A config under a name that is not known is recorded up to this size.
SMALL_FILE_LIMIT = 16 << 10
_TOKENIZER = re.compile(r"tokenizer|vocab|special_tokens_map|added_tokens")
_LINE_LENGTH = 120


def take_snapshot(source: str) -> str:
    """The JSON text of the snapshot of a path or of ``hf://org/name``. Raises CheckpointError with the cause."""
    try:
        if not source.startswith(hub.SCHEME):
            path = Path(os.path.abspath(source))
            return _dump(_record(path, path.name, [])) + "\n"
        with tempfile.TemporaryDirectory(prefix="ckptguard-") as folder:
            mirror = hub.mirror_headers(source, Path(folder), is_recorded_whole)
            return _dump(_record(mirror.path, mirror.source, mirror.left_out)) + "\n"
    except (MalformedCheckpoint, OSError) as error:
        raise CheckpointError(str(error)) from None


def is_recorded_whole(name: str, size: int) -> bool:
    """Whether a file that holds no weights goes into the snapshot. A tokenizer is too large to."""
    base = posixpath.basename(name)
    if _TOKENIZER.match(base) or names.is_index(base):
        return False
    return base in names.CONFIGS or (base.endswith((".json", ".yaml", ".yml")) and size <= SMALL_FILE_LIMIT)


def _record(path: Path, source: str, left_out: list[str]) -> dict[str, Any]:
    info = validate(path)
    root = path if info.is_folder else path.parent
    chosen = _chosen_weights(list(info.weights.values()))
    others = {*info.configs, *(each.file for each in info.unchecked)}
    others |= {posixpath.join(posixpath.dirname(name), names.MODULE_LIST) for name in info.configs}
    others -= {file for weights in chosen for file in weights.files}
    configs, texts = {}, {}
    for name in sorted(others):
        if not (root / name).is_file():
            continue
        if not is_recorded_whole(name, (root / name).stat().st_size):
            left_out.append(name)
        elif name in info.configs and _is_plain_json(info.configs[name]):
            configs[name] = info.configs[name]
        else:
            texts[name] = (root / name).read_bytes().decode(errors="surrogateescape")
    return {
        "format": FORMAT,
        "version": VERSION,
        "source": source,
        "is_folder": info.is_folder,
        "configs": configs,
        "texts": texts,
        "weights": [_record_weights(root, weights) for weights in chosen],
        "left_out": sorted(left_out),
    }


def _chosen_weights(all_weights: list[Weights]) -> list[Weights]:
    """Those of the parsed formats, and PyTorch files only where their folder has no others."""
    parsed_folders = {posixpath.dirname(weights.file) for weights in all_weights if weights.format != "other"}
    chosen = [
        weights
        for weights in all_weights
        if weights.format != "other"
        or (
            posixpath.dirname(weights.file) not in parsed_folders
            and weights.files[-1].endswith(pytorch_record.SUFFIXES)
            and (weights is all_weights[0] or names.is_usual(posixpath.basename(weights.file)))
        )
    ]
    if not chosen:
        found = f"{all_weights[0].file} is in another format" if all_weights else "it has no weights"
        raise CheckpointError(
            f"a snapshot holds safetensors, GGUF, FTW or a PyTorch state dict, and {found}. "
            "A small checkpoint can itself be a reference"
        )
    return chosen


def _record_weights(root: Path, weights: Weights) -> dict[str, Any]:
    if weights.format == "ftw":
        return {"format": "ftw", "file": weights.file, "index": ftw.read_ftw(root, weights.file)}
    if weights.format == "gguf":
        parts = read_gguf(root, weights.file)
        return {"format": "gguf", "files": {name: record_gguf(part, name) for name, part in parts.items()}}
    is_safetensors = weights.format == "safetensors"
    entry: dict[str, Any] = {"format": "safetensors" if is_safetensors else "pytorch"}
    files = weights.files
    if weights.file.endswith(".json"):
        entry["index"] = {"file": weights.file, "metadata": weights.metadata}
        files = files[1:]
    record = _record_safetensors if is_safetensors else pytorch_record.record_pytorch
    return {**entry, "files": {name: record(root, name) for name in files}}


def _record_safetensors(root: Path, name: str) -> dict[str, Any]:
    header = read_safetensors(root, name)
    tensors = {key: TensorSpec(tensor.dtype, tensor.shape) for key, tensor in header.tensors.items()}
    return {"metadata": header.metadata, "tensors": to_table(tensors)}


def _is_plain_json(value: Any) -> bool:
    """False for a config with Infinity or NaN, which would make the snapshot itself invalid JSON."""
    try:
        json.dumps(value, allow_nan=False)
    except ValueError:
        return False
    return True


def _dump(value: Any, indent: str = "") -> str:
    """Indented JSON that keeps each short object and each list of plain values on one line."""
    text = json.dumps(value)
    inner = indent + " "
    if len(text) <= _LINE_LENGTH:
        return text
    if isinstance(value, Mapping):
        lines = [f"{inner}{json.dumps(key)}: {_dump(member, inner)}" for key, member in value.items()]
        return "{\n" + ",\n".join(lines) + f"\n{indent}}}"
    if isinstance(value, list) and isinstance(value[0], Mapping):
        return "[\n" + ",\n".join(inner + _dump(item, inner) for item in value) + f"\n{indent}]"
    return text
