"""The words of an FTW index, and the check that one is sound."""

import re
from collections.abc import Iterable
from itertools import count
from typing import Any

from pytest_ckptguard.errors import CheckpointError
from pytest_ckptguard.formats.json_text import Json, is_count
from pytest_ckptguard.formats.tensor import aligned

TAG = "freetoken_weight"
ALIGN = 4096
MAX_INTEGER = 2**63 - 1
OFFSET = "global_off"
HEADER = {"format": TAG, "version": 1, "align": ALIGN}
TOP_FIELDS = {"shard_limit": int, "total_bytes": int, "shards": list, "tensors": list}
SHARD_FIELDS = {"file": str, OFFSET: int, "nbytes": int}
TENSOR_FIELDS = {"name": str, "kind": str, "dtype": str, "shape": list, OFFSET: int, "nbytes": int}


def padded(size: int) -> int:
    return aligned(size, ALIGN)


def in_stream_order(entries: Iterable[Json]) -> list[Json]:
    return sorted(entries, key=lambda entry: (entry[OFFSET], entry["nbytes"]))


def new_shard_name(taken: Iterable[str]) -> str:
    taken = set(taken)
    return next(name for number in count() if (name := f"freetoken-{number:05d}.ftw") not in taken)


def check_index(index: Json) -> None:
    """Raises CheckpointError unless the fields have their types, and shards and tensors both tile the stream."""
    for key, expected in HEADER.items():
        if repr(index.get(key)) != repr(expected):
            raise CheckpointError(f"{key} must be {expected!r}, not {index.get(key)!r}")
    _check_fields(index, TOP_FIELDS, "the index")
    limit = index["shard_limit"]
    if not limit or limit % ALIGN:
        raise CheckpointError(f"shard_limit must be a positive multiple of {ALIGN}, not {limit}")
    _check_tiling(index, "shards", SHARD_FIELDS, "file")
    _check_tiling(index, "tensors", TENSOR_FIELDS, "name")
    for shard in index["shards"]:
        if shard["file"] in ("", ".", "..") or re.search(r"[/\\\0\ud800-\udfff]", shard["file"]):
            raise CheckpointError(f"the shard name {shard['file']!r} is not a plain file name")
        if shard["nbytes"] % ALIGN or not bool(index["total_bytes"]) <= shard["nbytes"] <= limit:
            raise CheckpointError(f"{shard['file']} has nbytes {shard['nbytes']}: empty, unaligned or over the limit")
    if bool(index["shards"]) != bool(index["tensors"]):
        raise CheckpointError("it has shards and no tensors, or tensors and no shards")
    for tensor in index["tensors"]:
        if not all(map(_is_integer, tensor["shape"])):
            raise CheckpointError(f"the shape of {tensor['name']} must be a list of sizes, not {tensor['shape']}")


def _is_integer(value: Any) -> bool:
    return is_count(value) and value <= MAX_INTEGER


def _check_fields(entry: Any, fields: dict[str, type], place: str) -> None:
    for key, kind in fields.items():
        value = entry.get(key) if isinstance(entry, dict) else None
        if not (_is_integer(value) if kind is int else isinstance(value, kind)):
            expected = "an integer from 0 to 2^63-1" if kind is int else f"a {kind.__name__}"
            raise CheckpointError(f"{key} in {place} must be {expected}, not {value!r:.60}")


def _check_tiling(index: Json, key: str, fields: dict[str, type], label: str) -> None:
    for position, entry in enumerate(index[key]):
        _check_fields(entry, fields, f"{key}[{position}]")
    end, seen = 0, set()
    for entry in in_stream_order(index[key]):
        if entry[label] in seen:
            raise CheckpointError(f"{entry[label]!r} is in {key} twice")
        if entry[OFFSET] != end:
            raise CheckpointError(f"{entry[label]!r} begins at {entry[OFFSET]}, not at {end}")
        seen.add(entry[label])
        end += padded(entry["nbytes"])
    if end != index["total_bytes"]:
        raise CheckpointError(f"the {key} end at {end}, and total_bytes is {index['total_bytes']}")
