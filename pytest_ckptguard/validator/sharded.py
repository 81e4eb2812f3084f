"""Weights in several files: a Hugging Face index with its shards, or a numbered series that no index lists."""

import os
import posixpath
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from .errors import MalformedCheckpoint, shortened, shown
from .files import is_inside_folder
from .info import OTHER, TensorInfo, Weights
from .json_text import Json, may_repeat_keys, parse_object, read_json_bytes
from .names import NUMBERED_NAME, SHARD_NAME, needs_config
from .tensor_table import joined_tables
from .weights import read_file

WEIGHT_MAP = "weight_map"
METADATA = "metadata"


@dataclass
class WeightSet:
    """Weights that were read, with what speaks against them."""

    weights: Weights
    lost: list[str] = field(default_factory=list)  # the tensors that their index lists and that none of their files has
    doubts: list[str] = field(default_factory=list)  # why they are not known to be a whole model


def read_index(root: Path, name: str, strict: bool) -> Json:
    """Read the index ``name`` in ``root``. Loaders take the last of a repeated key, so only ``strict`` refuses one."""
    return parse_index(read_json_bytes(root, name, strict), name, unique_keys=strict)


def parse_index(data: bytes, name: str, *, unique_keys: bool = True) -> Json:
    """Check all that the index alone shows. Returns it as it stands."""
    index = parse_object(data, name, unique_keys=False)
    if WEIGHT_MAP not in index:
        raise MalformedCheckpoint(f"{name} has no {WEIGHT_MAP}")
    weight_map = index[WEIGHT_MAP]
    if not isinstance(weight_map, dict) or not weight_map:
        raise MalformedCheckpoint(
            f"{name}: {WEIGHT_MAP} must map the names of tensors to the names of files, and is {shown(weight_map)}"
        )
    if not isinstance(index.get(METADATA), dict | None):
        raise MalformedCheckpoint(f"{name}: {METADATA} must be an object, not {shown(index[METADATA])}")
    try:
        shards = set(weight_map.values())
    except TypeError:  # a list or an object
        shards = {None}
    if not all(isinstance(shard, str) for shard in shards):
        tensor, shard = next(entry for entry in weight_map.items() if not isinstance(entry[1], str))
        raise MalformedCheckpoint(
            f"{name}: {WEIGHT_MAP} gives {shown(shard)} for {shortened(tensor)}, which is not the name of a file"
        )
    if unique_keys and may_repeat_keys(data, strings=2 * len(weight_map) + len(index) + len(index.get(METADATA) or ())):
        parse_object(data, name)
    for shard in sorted(shards):
        if not is_inside_folder(shard):
            raise MalformedCheckpoint(f"{name}: {WEIGHT_MAP} lists {shown(shard)}, which is no file inside its folder")
    return index


def shard_files(index: Json, name: str) -> dict[str, str]:
    """For each shard as the index ``name`` spells it, its name within the same root as the index."""
    shards = sorted(set(index[WEIGHT_MAP].values()))
    return {shard: posixpath.normpath(posixpath.join(posixpath.dirname(name), shard)) for shard in shards}


def read_sharded(root: Path, name: str, index: Json, strict: bool) -> WeightSet:
    """Read and check every shard that the index ``name`` lists."""
    weight_map = index[WEIGHT_MAP]
    shards = {shard: _read_shard(root, file, name, strict) for shard, file in shard_files(index, name).items()}
    held = {shard: part.tensors for shard, part in shards.items()}
    weights = _joined(name, list(shards.values()), merged_tensors(weight_map, held))
    # MLX orders some axes in its own way, and says so only in the shards.
    framework = {"format": "mlx"} if weights.metadata.get("format") == "mlx" else {}
    weights.metadata = framework | (index.get(METADATA) or {})
    # An entry may name the wrong shard, since loaders read the map as a list of files.
    if weights.format == OTHER or weight_map.keys() <= weights.tensors.keys():
        return WeightSet(weights)
    lost = [tensor for tensor in weight_map if tensor not in weights.tensors]
    for shard in dict.fromkeys(weight_map[tensor] for tensor in lost):
        _refuse_copy(shards[shard], shards.values())
    return WeightSet(weights, lost)


def read_series(root: Path, files: list[str], strict: bool) -> Weights:
    """Read and check the files of one series as mlx-lm and vLLM take them, which need no index."""
    absent = _first_absent(files)
    if absent:
        raise MalformedCheckpoint(
            f"{absent} does not exist, but {files[0]} is a part of the same series; the download is incomplete",
            is_absent=True,
        )
    parts = [read_file(root, file, strict) for file in files]
    weights = _joined(files[0], parts, merged_tensors({}, {part.file: part.tensors for part in parts}))
    is_free = not needs_config(posixpath.basename(files[0]))
    if is_free and len(parts) > 1 and all(part.tensors.keys() == weights.tensors.keys() for part in parts):
        return Weights(files[0], OTHER, weights.files)  # each has a slice of every tensor, for one device
    if len(weights.tensors) < sum(len(part.tensors) for part in parts):
        for part in parts:
            _refuse_copy(part, parts)
    return weights


def merged_tensors(
    weight_map: Mapping[str, str], held: Mapping[str, Mapping[str, TensorInfo]]
) -> Mapping[str, TensorInfo]:
    """The tensors of all shards. An overlay holds a name twice on purpose, and the index says which one counts."""
    table = joined_tables(list(held.values()))
    if table is not None:
        return table
    tensors: dict[str, TensorInfo] = {}
    for of_shard in held.values():
        tensors.update(of_shard)
    if len(tensors) < sum(map(len, held.values())):
        for name, shard in weight_map.items():
            if name in held[shard]:
                tensors[name] = held[shard][name]
    return tensors


def series_of(name: str) -> tuple[str, ...] | None:
    """What the parts of one series have in common. None for a file that is no part."""
    match = SHARD_NAME.fullmatch(name)
    if match:
        return match.group("stem", "count", "suffix")
    match = NUMBERED_NAME.fullmatch(name)
    return match.group("stem", "suffix") if match else None


def siblings(shard: str, names: Iterable[str]) -> list[str]:
    """Those of ``names`` that differ from ``shard`` only in their number, as in model-00002-of-00003.safetensors."""
    series = series_of(shard)
    return [name for name in names if series and series_of(name) == series]


def _first_absent(files: list[str]) -> str | None:
    """The name of the first part that the series lacks. Some series count from 0."""
    matches = [match for file in files if (match := SHARD_NAME.fullmatch(file) or NUMBERED_NAME.fullmatch(file))]
    numbers, first = {int(match["number"]) for match in matches}, matches[0]
    if first.re is SHARD_NAME:
        start = 0 if 0 in numbers else 1
        expected = range(start, start + int(first["count"]))
    else:
        expected = range(max(numbers))
    absent = next((number for number in expected if number not in numbers), None)
    if absent is None:
        return None
    return f"{files[0][: first.start('number')]}{absent:0{len(first['number'])}d}{files[0][first.end('number') :]}"


def _joined(name: str, parts: list[Weights], tensors: Mapping[str, TensorInfo]) -> Weights:
    files = tuple(dict.fromkeys((name, *(file for part in parts for file in part.files))))
    if any(part.format == OTHER for part in parts):
        return Weights(name, OTHER, files)
    return Weights(name, parts[0].format, files, tensors, dict(parts[0].metadata))


def _read_shard(root: Path, file: str, index_name: str, strict: bool) -> Weights:
    try:
        return read_file(root, file, strict)
    except MalformedCheckpoint as error:
        if os.path.lexists(root / file):
            raise
        raise MalformedCheckpoint(
            f"{error}, but {index_name} lists it; the download is incomplete, or the index is of another sharding",
            is_absent=True,
        ) from None


def _refuse_copy(shard: Weights, shards: Iterable[Weights]) -> None:
    for other in shards:
        if other.file != shard.file and shard.tensors and shard.tensors.keys() == other.tensors.keys():
            raise MalformedCheckpoint(
                f"{shard.file} holds the same tensors as {other.file}, and not its own; one is a copy of the other"
            )
