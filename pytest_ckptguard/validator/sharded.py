"""The parser of a Hugging Face index, whose ``weight_map`` names the shard of each tensor."""

import os
import posixpath
import re
from collections.abc import Iterable, Mapping
from pathlib import Path, PureWindowsPath

from .errors import MalformedCheckpoint, shortened, shown
from .info import TensorInfo, Weights
from .json_text import Json, may_repeat_keys, parse_object, read_json_bytes
from .other_formats import check_other_file
from .safetensors import read_safetensors

WEIGHT_MAP = "weight_map"
METADATA = "metadata"
SHARD_NAME = re.compile(r"(?P<stem>.*)-(?P<number>[0-9]{1,9})-of-(?P<count>[0-9]{1,9})(?P<suffix>\.[^/]*)", re.DOTALL)


def read_sharded(root: Path, name: str, strict: bool = False) -> Weights:
    """Read and check the index ``name`` in ``root``, and every shard that it lists."""
    index = parse_index(read_json_bytes(root, name, strict), name)
    weight_map = index[WEIGHT_MAP]
    files = shard_files(index, name)
    held = {shard: _read_shard(root, file, name, strict) for shard, file in files.items()}
    weights = Weights(name, "safetensors", (name, *files.values()), metadata=index.get(METADATA) or {})
    if None in held.values():
        weights.format = "other"
    else:
        weights.tensors = merged_tensors(weight_map, {shard: tensors or {} for shard, tensors in held.items()})
        _check_listed_tensors(weights, weight_map)
    _check_unlisted_shards(root, weights)
    return weights


def parse_index(data: bytes, name: str) -> Json:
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
    if may_repeat_keys(data, strings=2 * len(weight_map) + len(index) + len(index.get(METADATA) or ())):
        parse_object(data, name)
    for shard in sorted(shards):
        path = PureWindowsPath(shard)  # it knows both kinds of slash
        if path.anchor or not path.parts or ".." in path.parts:
            raise MalformedCheckpoint(f"{name}: {WEIGHT_MAP} lists {shown(shard)}, which is no file inside its folder")
    return index


def shard_files(index: Json, name: str) -> dict[str, str]:
    """For each shard as the index ``name`` spells it, its name within the same root as the index."""
    return {shard: posixpath.normpath(posixpath.join(posixpath.dirname(name), shard)) for shard in _shards(index)}


def merged_tensors(
    weight_map: Mapping[str, str], held: Mapping[str, Mapping[str, TensorInfo]]
) -> dict[str, TensorInfo]:
    """The tensors of all shards. An overlay holds a name twice on purpose, and the index says which one counts."""
    tensors: dict[str, TensorInfo] = {}
    for of_shard in held.values():
        tensors.update(of_shard)
    if len(tensors) < sum(map(len, held.values())):
        for name, shard in weight_map.items():
            if name in held[shard]:
                tensors[name] = held[shard][name]
    return tensors


def siblings(shard: str, names: Iterable[str]) -> list[str]:
    """Those of ``names`` that differ from ``shard`` only in their number, as in model-00002-of-00003.safetensors."""
    series = _series(shard)
    return [name for name in names if series and _series(name) == series]


def shard_count(shard: str) -> int:
    """How many shards there are, by the name of one."""
    match = SHARD_NAME.fullmatch(shard)
    return int(match["count"]) if match else 1


def _series(name: str) -> tuple[str, ...] | None:
    match = SHARD_NAME.fullmatch(name)
    return match.group("stem", "count", "suffix") if match else None


def _shards(index: Json) -> list[str]:
    return sorted(set(index[WEIGHT_MAP].values()))


def _read_shard(root: Path, file: str, index_name: str, strict: bool) -> dict[str, TensorInfo] | None:
    """The shard's tensors; None where its format is not parsed here."""
    try:
        if file.endswith(".safetensors") or check_other_file(root, file, strict) == "safetensors":
            return read_safetensors(root, file).tensors
    except MalformedCheckpoint as error:
        if os.path.lexists(root / file):
            raise
        raise MalformedCheckpoint(
            f"{error}, but {index_name} lists it; the download is incomplete, or the index is of another sharding",
            is_absent=error.is_absent,
        ) from None
    return None


def _check_listed_tensors(weights: Weights, weight_map: Mapping[str, str]) -> None:
    """An entry may name the wrong shard, since loaders read the map as a list of files."""
    if weight_map.keys() <= weights.tensors.keys():
        return
    lost = [name for name in weight_map if name not in weights.tensors]
    more = f", nor are {len(lost) - 1} more" if len(lost) > 1 else ""
    raise MalformedCheckpoint(
        f"{weights.file} lists {shortened(lost[0])} in {shortened(weight_map[lost[0]])}, but it is in no shard{more}; "
        "the index and the shards may come from different saves",
        is_absent=True,
    )


def _check_unlisted_shards(root: Path, weights: Weights) -> None:
    """Refuse an index that has lost a whole shard, unless its ``total_size`` shows that this was meant."""
    first = weights.files[1]
    folder = posixpath.dirname(first)
    try:
        beside = [posixpath.join(folder, name) for name in sorted(os.listdir(root / folder))]
    except OSError:
        return  # a folder may let its files be opened and not be listed
    unlisted = [name for name in siblings(first, beside) if name not in weights.files]
    if not unlisted:
        return
    fault = f"{weights.file}: no entry of {WEIGHT_MAP} names the shard {unlisted[0]}"
    stated = weights.metadata.get("total_size")
    if weights.format == "other":
        if isinstance(stated, int) and stated > sum(os.path.getsize(root / file) for file in weights.files[1:]):
            raise MalformedCheckpoint(f"{fault}, and total_size is {shown(stated)}, more than the listed shards hold")
        return
    if stated == sum(tensor.nbytes for tensor in weights.tensors.values()):
        return
    for file in unlisted:
        lost = [name for name in _read_shard(root, file, weights.file, False) or () if name not in weights.tensors]
        if lost:
            raise MalformedCheckpoint(
                f"{weights.file}: no entry of {WEIGHT_MAP} names the shard {file}, so {shortened(lost[0])} is lost",
                is_absent=True,
            )
