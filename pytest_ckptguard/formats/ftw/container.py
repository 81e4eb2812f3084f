"""Reads and writes FreeToken's FTW v1: a JSON index, and headerless shards that are slices of one byte stream."""

import json
import math
from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import count, pairwise
from pathlib import Path
from typing import Any

from pytest_ckptguard.formats.base import LARGE_FILE, Config, Extent, Indexed, Unparsed, cannot_hold
from pytest_ckptguard.formats.content import Changes, Entry, Piece, Span, pieces, sliced
from pytest_ckptguard.formats.json_text import Json, is_index_with
from pytest_ckptguard.formats.tensor import Tensor, aligned, from_torch_name, torch_name
from pytest_ckptguard.validator.ftw import ALIGN, OFFSET, TAG, in_stream_order, read_ftw


class FtwContainer(Indexed):
    """An FTW index with its shards, whose spans in order are the ``stream``."""

    name = "FTW"
    suffixes = (f"{TAG}.json",)

    def __init__(self, file: Path) -> None:
        super().__init__(file, read_ftw(file.parent, file.name))
        names = [shard["file"] for shard in in_stream_order(self.index["shards"])]
        self.shard_spans = {name: Span.of(self.folder / name) for name in names}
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
        ordered = self.stable_order(tensors) if self._keeps_offsets else tensors
        for name, tensor in ordered.items():
            if not self.can_store(name, tensor):
                raise cannot_hold(self.name, name, tensor)
            fields = {"dtype": tensor.type_name, "shape": list(tensor.shape), OFFSET: position, "nbytes": tensor.nbytes}
            draft.tensors.append({**self.entries.get(name, {"name": name, "kind": "weight"}), **fields})
            draft.stream += self._padded_content(name, tensor)
            position += padded(tensor.nbytes)
        draft.index["total_bytes"] = position
        draft.cut(writer_starts(draft.tensors, self.index["shard_limit"]))
        counts = self.index.get("counts")  # the converter's note of how many there are of each kind
        if isinstance(counts, dict):
            before = Counter(entry["kind"] for entry in self.index["tensors"])
            after = Counter(entry["kind"] for entry in draft.tensors)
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

    def _tensor(self, entry: Json) -> Tensor:
        name, start, size = entry["name"], entry[OFFSET], entry["nbytes"]
        tensor = from_torch_name(
            entry["dtype"], tuple(entry["shape"]), lambda: sliced(self.stream, start, start + size)
        )
        if tensor is None:
            raise Unparsed(f"{name} has the dtype {entry['dtype']}, which is not read here", list(self.files))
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
        """The index, and the shards that differ."""
        return {**self.files, self.stored.file.name: json.dumps(self.index).encode()}

    def content(self, shard: Json) -> list[Piece]:
        """The bytes of the stream that belong to a shard."""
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


def new_shard_name(taken: Iterable[str]) -> str:
    taken = set(taken)
    return next(name for number in count() if (name := f"freetoken-{number:05d}.ftw") not in taken)
