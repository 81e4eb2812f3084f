"""Taking a snapshot of a file, a folder or a model on the Hugging Face Hub."""

import json
import os
import posixpath
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pytest_ckptguard.checkpoints.snapshots import chosen_files, hub, pytorch_record
from pytest_ckptguard.checkpoints.snapshots.chosen_files import is_in_a_log, is_included, is_known_config
from pytest_ckptguard.checkpoints.snapshots.credentials import Scrubber
from pytest_ckptguard.checkpoints.snapshots.gguf_record import record_gguf
from pytest_ckptguard.checkpoints.snapshots.snapshot import FORMAT, VERSION
from pytest_ckptguard.checkpoints.snapshots.tensor_table import TensorSpec, to_table
from pytest_ckptguard.errors import CheckpointError
from pytest_ckptguard.support.files import decode_text
from pytest_ckptguard.validator import CheckpointInfo, MalformedCheckpoint, Weights, ftw, names, validate
from pytest_ckptguard.validator.files import HEADER_LIMIT
from pytest_ckptguard.validator.gguf import read_gguf
from pytest_ckptguard.validator.safetensors import read_safetensors

_PARSED = ("safetensors", "gguf", "ftw")
_LINE_LENGTH = 120


class Recording(NamedTuple):
    """A new snapshot, and what went into it."""

    text: str
    files: dict[str, list[str]]  # each config, text and set of weights, with the credentials taken out of it
    left_out: list[str]
    not_text: list[str]  # the files that were chosen, and are left out because they are binary


def take_snapshot(source: str, include: Sequence[str] = ()) -> Recording:
    """Record a path or ``hf://org/name``, with the text files that the globs ``include`` match.

    Raises CheckpointError if the model cannot be read, and SettingsError for a glob that matches nothing.
    """
    try:
        if not source.startswith(hub.SCHEME):
            path = Path(os.path.abspath(source))
            return _record(path, path.name, include, [])
        with tempfile.TemporaryDirectory(prefix="ckptguard-") as folder:
            mirror = hub.mirror_headers(source, Path(folder), include)
            return _record(mirror.path, mirror.source, include, mirror.left_out)
    except (MalformedCheckpoint, OSError) as error:
        raise CheckpointError(str(error)) from None
    except RecursionError:
        raise CheckpointError("one of its configs is nested too deeply to be recorded") from None


def _record(path: Path, source: str, include: Sequence[str], unfetched: list[str]) -> Recording:
    info = validate(path)
    root = path if info.is_folder else path.parent
    all_weights = _chosen_weights(info)
    weight_files = {file for weights in all_weights for file in weights.files}
    folders = chosen_files.model_folders(root, info, weight_files) if info.is_folder else set()
    files = sorted({*chosen_files.visible_files(root, folders), *unfetched}) if info.is_folder or include else []
    chosen_files.require_matches(include, files)

    scrubbers: dict[str, Scrubber] = {}
    configs, texts, not_text = {}, {}, []
    for name in files:
        is_config = is_known_config(name) and posixpath.dirname(name) in folders
        if name in weight_files or names.is_index(name) or not (is_config or is_included(name, include)):
            continue
        text = None if name in unfetched else _text_of(root, name)
        if text is None:
            not_text.append(name)
            continue
        scrubber = scrubbers[name] = Scrubber()
        if is_config and name in info.configs and _is_plain_json(info.configs[name]):
            configs[name] = scrubber.value(info.configs[name])
        else:
            texts[name] = scrubber.file(text, name)
    others = set(files) - weight_files - set(scrubbers)
    left_out = chosen_files.folded(others, folders | set(map(posixpath.dirname, texts))) if info.is_folder else []
    document = {
        "format": FORMAT,
        "version": VERSION,
        "source": source,
        "is_folder": info.is_folder,
        "configs": configs,
        "texts": texts,
        "weights": [_record_weights(root, each, scrubbers.setdefault(each.file, Scrubber())) for each in all_weights],
        "left_out": left_out,
    }
    text = _dump(document) + "\n"
    if len(text) > HEADER_LIMIT:
        raise CheckpointError(f"its snapshot would have {len(text):,} bytes, and the limit is {HEADER_LIMIT:,}")
    removed = {name: list(dict.fromkeys(scrubber.removed)) for name, scrubber in scrubbers.items()}
    return Recording(text, removed, left_out, not_text)


def _text_of(root: Path, name: str) -> str | None:
    """Return the file's text, or None if it is binary."""
    if chosen_files.is_binary(name):
        return None
    size = (root / name).stat().st_size
    if size > HEADER_LIMIT:
        raise CheckpointError(f"{name} has {size:,} bytes, and the limit for a snapshot is {HEADER_LIMIT:,}")
    try:
        text = decode_text((root / name).read_bytes())
    except UnicodeDecodeError:
        return None
    return None if "\0" in text else text


def _chosen_weights(info: CheckpointInfo) -> list[Weights]:
    """Those of the parsed formats, and PyTorch files only where their folder has no others."""
    all_weights = [each for each in info.weights.values() if each.is_main or not is_in_a_log(each.file)]
    parsed_folders = {posixpath.dirname(weights.file) for weights in all_weights if weights.format in _PARSED}
    chosen = [
        weights
        for weights in all_weights
        if weights.format in _PARSED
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


def _record_weights(root: Path, weights: Weights, scrubber: Scrubber) -> dict[str, Any]:
    if weights.format == "ftw":
        return {"format": "ftw", "file": weights.file, "index": scrubber.value(ftw.read_ftw(root, weights.file))}
    if weights.format == "gguf":
        parts = read_gguf(root, weights.file)
        return {"format": "gguf", "files": {name: record_gguf(part, name, scrubber) for name, part in parts.items()}}
    is_safetensors = weights.format == "safetensors"
    entry: dict[str, Any] = {"format": "safetensors" if is_safetensors else "pytorch"}
    files = weights.files
    if weights.file.endswith(".json"):
        entry["index"] = {"file": weights.file, "metadata": scrubber.value(weights.metadata)}
        files = files[1:]
    entry["files"] = {
        name: _record_safetensors(root, name, scrubber) if is_safetensors else pytorch_record.record_pytorch(root, name)
        for name in files
    }
    return entry


def _record_safetensors(root: Path, name: str, scrubber: Scrubber) -> dict[str, Any]:
    header = read_safetensors(root, name)
    tensors = {key: TensorSpec(tensor.dtype, tensor.shape) for key, tensor in header.tensors.items()}
    return {"metadata": scrubber.value(header.metadata), "tensors": to_table(tensors)}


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
