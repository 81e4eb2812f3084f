"""A copy of an FTW checkpoint that the writer or a rule alters."""

import json
import math
from collections.abc import Iterable
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from pytest_ckptguard.formats.content import Changes, Entry, Piece, sliced
from pytest_ckptguard.formats.ftw.index import ALIGN, OFFSET, in_stream_order, new_shard_name, padded
from pytest_ckptguard.formats.json_text import Json

if TYPE_CHECKING:
    from pytest_ckptguard.formats.ftw import Ftw


class Draft:
    """``shards`` and ``tensors`` are the lists of ``index``. The shards are in stream order."""

    def __init__(self, stored: "Ftw") -> None:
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
