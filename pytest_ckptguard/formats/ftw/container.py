"""Reads and writes FreeToken's FTW v1: a JSON index, and headerless shards that are slices of one byte stream."""

import json
import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import count, pairwise
from pathlib import Path
from typing import Any

from pytest_ckptguard.errors import CheckpointError
from pytest_ckptguard.formats.base import LARGE_FILE, Config, Extent, Indexed, cannot_hold
from pytest_ckptguard.formats.content import Changes, Entry, Piece, Span, pieces, sliced
from pytest_ckptguard.formats.json_text import Json, is_count, is_index_with
from pytest_ckptguard.formats.tensor import Tensor, aligned, from_torch_name, torch_name

TAG = "freetoken_weight"
ALIGN = 4096
MAX_INTEGER = 2**63 - 1
OFFSET = "global_off"
HEADER = {"format": TAG, "version": 1, "align": ALIGN}
TOP_FIELDS = {"shard_limit": int, "total_bytes": int, "shards": list, "tensors": list}
SHARD_FIELDS = {"file": str, OFFSET: int, "nbytes": int}
TENSOR_FIELDS = {"name": str, "kind": str, "dtype": str, "shape": list, OFFSET: int, "nbytes": int}


class FtwContainer(Indexed):
    """An FTW index with its shards, whose spans in order are the ``stream``."""

    name = "FTW"
    suffixes = (f"{TAG}.json",)

    def __init__(self, file: Path) -> None:
        super().__init__(file)
        try:
            check_index(self.index)
        except CheckpointError as error:
            raise CheckpointError(f"{file.name}: {error}") from None
        self.shard_spans = {shard["file"]: self._span(shard) for shard in in_stream_order(self.index["shards"])}
        self._keeps_offsets = False
        self.stream = list(self.shard_spans.values())
        self.files |= {name: Extent(0, len(span)) for name, span in self.shard_spans.items()}
        self.entries: dict[str, Json] = {entry["name"]: entry for entry in self.index["tensors"]}
        self.tensors = {name: self._tensor(entry) for name, entry in self.entries.items()}

    @classmethod
    def recognises(cls, file: Path, head: bytes) -> bool:
        return is_index_with(file, head, TAG, lambda index: index.get("format") == TAG)

    def sample_shard(self) -> str | None:
        return next((name for name, span in reversed(self.shard_spans.items()) if span.length), None)

    def encode(self, tensors: Mapping[str, Tensor], config: Config | None) -> Changes:
        draft = Draft(self)
        draft.stream.clear()
        draft.tensors.clear()
        position = 0
        ordered = self.reshaped_last(tensors) if self._keeps_offsets else tensors
        for name, tensor in ordered.items():
            if not self.can_store(name, tensor):
                raise cannot_hold(self.name, name, tensor)
            fields = {"dtype": tensor.type_name, "shape": list(tensor.shape), OFFSET: position, "nbytes": tensor.nbytes}
            draft.tensors.append({**self.entries.get(name, {"name": name, "kind": "weight"}), **fields})
            draft.stream += self._padded_content(name, tensor)
            position += padded(tensor.nbytes)
        draft.index["total_bytes"] = position
        draft.cut(writer_starts(draft.tensors, self.index["shard_limit"]))
        if isinstance(counts := self.index.get("counts"), dict):  # the converter's note of how many of each kind
            before, after = (
                Counter(entry["kind"] for entry in part) for part in (self.index["tensors"], draft.tensors)
            )
            draft.index["counts"] = {kind: after[kind] if old == before[kind] else old for kind, old in counts.items()}
        return draft.changes()

    def keep_offsets(self) -> None:
        self._keeps_offsets = self.index["total_bytes"] >= LARGE_FILE

    def can_store(self, name: str, tensor: Tensor) -> bool:
        return torch_name(tensor) is not None

    def _padded_content(self, name: str, tensor: Tensor) -> list[Piece]:
        if tensor is self.tensors.get(name):  # with its own padding, so that an untouched shard is seen to be so
            start = self.entries[name][OFFSET]
            return sliced(self.stream, start, start + padded(tensor.nbytes))
        return [*pieces(tensor.content()), bytes(padded(tensor.nbytes) - tensor.nbytes)]

    def _span(self, shard: Json) -> Span:
        path = self.folder / shard["file"]
        if not path.is_file():
            raise CheckpointError(f"{self.file.name} lists the shard {path.name}, and there is no such file")
        span = Span.of(path)
        if span.length != shard["nbytes"]:
            raise CheckpointError(f"{path.name} has {span.length} bytes, and {self.file.name} lists {shard['nbytes']}")
        return span

    def _tensor(self, entry: Json) -> Tensor:
        name, start, size = entry["name"], entry[OFFSET], entry["nbytes"]
        tensor = from_torch_name(
            entry["dtype"], tuple(entry["shape"]), lambda: sliced(self.stream, start, start + size)
        )
        if tensor is None:
            raise CheckpointError(f"{self.file.name}: {name} has the unknown dtype {entry['dtype']!r}")
        if tensor.nbytes != size:
            raise CheckpointError(f"{self.file.name}: {name} needs {tensor.nbytes} bytes, and its nbytes is {size}")
        return tensor


class Draft:
    """A copy of an FTW checkpoint for the writer or a rule to alter. Its ``shards`` are in stream order."""

    def __init__(self, stored: FtwContainer) -> None:
        self.stored = stored
        self.shards = [dict(entry) for entry in in_stream_order(stored.index["shards"])]
        self.tensors = [dict(entry) for entry in stored.index["tensors"]]
        self.index: Json = {**stored.index, "shards": self.shards, "tensors": self.tensors}
        self.stream: list[Piece] = list(stored.stream)
        self.files: dict[str, Entry] = {}

    @property
    def total(self) -> int:
        return int(self.index["total_bytes"])

    def changes(self) -> Changes:
        return {**self.files, self.stored.file.name: json.dumps(self.index).encode()}

    def content(self, shard: Json) -> list[Piece]:
        return sliced(self.stream, shard[OFFSET], shard[OFFSET] + shard["nbytes"])

    def cut(self, starts: Iterable[int]) -> None:
        """Slice the stream anew, with a shard at each of ``starts``."""
        old_names = [shard["file"] for shard in self.shards]
        self.shards.clear()
        self.files |= dict.fromkeys(old_names)
        for number, (start, end) in enumerate(pairwise([*sorted(set(starts)), self.total])):
            name = old_names[number] if number < len(old_names) else new_shard_name(self.files)
            self.shards.append({"file": name, OFFSET: start, "nbytes": end - start})
            self.files[name] = self.content(self.shards[-1])
        for name, whole in self.stored.shard_spans.items():
            if self.files.get(name) == [whole]:
                del self.files[name]

    def cut_also_at(self, *starts: int) -> None:
        self.cut([*(shard[OFFSET] for shard in self.shards), *starts])

    def add_shard(self, size: int) -> Json:
        """One more shard of zeros at the end. ``total_bytes`` is the caller's concern."""
        name = new_shard_name(shard["file"] for shard in self.shards)
        self.shards.append({"file": name, OFFSET: sum(map(len, self.stream)), "nbytes": size})
        self.stream.append(bytes(size))
        self.files[name] = bytes(size)
        return self.shards[-1]

    def list_tensor(self, name: str, shape: list[int], offset: int, **fields: Any) -> Json:
        """An entry for a tensor of bytes, with no room made for it."""
        entry = {"name": name, "kind": "weight", "dtype": "uint8", "shape": shape}
        self.tensors.append({**entry, OFFSET: offset, "nbytes": math.prod(shape), **fields})
        return self.tensors[-1]

    def add_tensor(self, name: str, shape: list[int], **fields: Any) -> Json:
        """One more tensor of bytes, in shards of its own, so that the checkpoint stays sound."""
        entry = self.list_tensor(name, shape, self.total, **fields)
        for _ in range(padded(math.prod(shape)) // ALIGN):
            self.add_shard(ALIGN)
            self.index["total_bytes"] += ALIGN
        return entry


def writer_starts(entries: Iterable[Json], limit: int) -> list[int]:
    """Where FreeToken's writer begins a shard: it splits a tensor only if that is larger than a shard."""
    starts: list[int] = []
    for entry in entries:
        end = entry[OFFSET] + entry["nbytes"]
        if not starts or (entry["nbytes"] <= limit < end - starts[-1]):
            starts.append(entry[OFFSET])
        while end - starts[-1] > limit:
            starts.append(starts[-1] + limit)
    return starts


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
