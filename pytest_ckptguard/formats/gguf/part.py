"""One GGUF file, as fields that can be written again, right or wrong."""

import mmap
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from pytest_ckptguard.errors import CheckpointError
from pytest_ckptguard.formats.base import Config, Extent
from pytest_ckptguard.formats.content import Piece, Span, pieces
from pytest_ckptguard.formats.gguf.tensor_types import MAX_RANK, has_whole_blocks, typed
from pytest_ckptguard.formats.gguf.values import UINT32, Cursor, Pair, pair, string, u32, u64
from pytest_ckptguard.formats.tensor import Shape, Tensor, aligned

MAGIC = b"GGUF"
ALIGNMENT = "general.alignment"
ARCHITECTURE = "general.architecture"
DEFAULT_ALIGNMENT = 32
SPLIT_KEYS = SPLIT_NO, SPLIT_COUNT, SPLIT_TENSORS = "split.no", "split.count", "split.tensors.count"


class Record(NamedTuple):
    name: str
    shape: Shape  # in numpy's order; the file has the reverse
    code: int
    tensor: Tensor
    lead: int = 0  # bytes put before the data
    shift: int = 0  # added to the offset that the record states


@dataclass(frozen=True)
class Part:
    version: int
    pairs: tuple[Pair, ...]
    records: tuple[Record, ...]
    alignment: int
    magic: bytes = MAGIC
    miscounted_pairs: int = 0
    miscounted_records: int = 0

    def find(self, key: str) -> Pair | None:
        return next((each for each in self.pairs if each.key == key), None)

    def with_value(self, key: str, value: Any) -> "Part":
        new = pair(key, value, self.find(key))
        pairs = [new if old.key == key else old for old in self.pairs]
        return replace(self, pairs=tuple(pairs)) if new in pairs else self.with_pair(new)

    def with_pair(self, added: Pair) -> "Part":
        return replace(self, pairs=(*self.pairs, added))

    def without(self, key: str) -> "Part":
        return replace(self, pairs=tuple(each for each in self.pairs if each.key != key))

    def content(self) -> Iterator[Piece]:
        """The data is packed in the order of the records, as ggml's reader demands."""
        counts = u64(len(self.records) + self.miscounted_records) + u64(len(self.pairs) + self.miscounted_pairs)
        fields = [self.magic, u32(self.version), counts, *(string(key) + raw for key, raw in self.pairs)]
        offset = 0
        for record in self.records:
            fields += [string(record.name), u32(len(record.shape)), *map(u64, reversed(record.shape))]
            fields += [u32(record.code), u64(offset + record.lead + record.shift)]
            offset += aligned(record.lead + record.tensor.nbytes, self.alignment)
        header = b"".join(fields)
        yield header + bytes(-len(header) % self.alignment)
        for record in self.records:
            yield bytes(record.lead)
            yield from pieces(record.tensor.content())
            yield bytes(-(record.lead + record.tensor.nbytes) % self.alignment)


def read_part(file: Path) -> tuple[Part, Config, Extent]:
    with open(file, "rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data:
        try:
            return _parse(file, Cursor(data))
        except (ValueError, RecursionError) as error:
            raise CheckpointError(f"{file.name}: {error}") from None


def _parse(file: Path, cursor: Cursor) -> tuple[Part, Config, Extent]:
    magic, version = cursor.take(4), cursor.number(4)
    if magic == MAGIC and version in (2 << 24, 3 << 24):
        raise ValueError("big-endian GGUF is not read here; make a little-endian copy with gguf-convert-endian")
    if magic != MAGIC or version not in (2, 3):
        raise ValueError(f"it begins with {magic!r} and version {version}, not with {MAGIC!r} and version 2 or 3")
    record_count, pair_count = cursor.number(8), cursor.number(8)
    pairs: dict[str, Pair] = {}
    config: Config = {}
    for _ in range(pair_count):
        key = cursor.string()
        if key in config:
            raise ValueError(f"the key {key!r} is there twice")
        start = cursor.position
        [config[key]] = cursor.values(cursor.number(4), 1)
        pairs[key] = Pair(key, cursor.data[start : cursor.position])
    alignment = alignment_of(pairs.get(ALIGNMENT))
    fields = [_record_fields(cursor) for _ in range(record_count)]
    start = aligned(cursor.position, alignment)
    if any(cursor.data[cursor.position : start]):
        raise ValueError(f"its {record_count} tensor records are not followed by zeros: it may have more")
    records, ranges = [], []
    for name, shape, code, offset in fields:
        if offset % alignment:
            raise ValueError(f"the offset of {name} is {offset}, which is not a multiple of {alignment}")
        records.append(Record(name, shape, code, _tensor(name, shape, code, file, start + offset)))
        if size := records[-1].tensor.nbytes:
            ranges.append((start + offset, start + offset + size, name))
    for (_, end, name), (begin, _, other) in pairwise(sorted(ranges)):
        if begin < end:
            raise ValueError(f"the data of {name} and of {other} overlap")
    data_end = max((end for _, end, _ in ranges), default=cursor.position)
    if data_end > len(cursor.data):
        raise ValueError(f"it is cut: its data ends at byte {data_end}, and it has {len(cursor.data)}")
    return Part(version, tuple(pairs.values()), tuple(records), alignment), config, Extent(cursor.position, data_end)


def alignment_of(stated: Pair | None) -> int:
    if stated is None:
        return DEFAULT_ALIGNMENT
    alignment = int.from_bytes(stated.raw[4:], "little")
    if not stated.raw.startswith(u32(UINT32)) or not alignment or alignment % 8:
        raise CheckpointError(f"{ALIGNMENT} must be a uint32 that is a positive multiple of 8")
    return alignment


def _record_fields(cursor: Cursor) -> tuple[str, Shape, int, int]:
    name, rank = cursor.string(), cursor.number(4)
    if rank > MAX_RANK:
        raise ValueError(f"{name!r:.80} has {rank} dimensions, and the most is {MAX_RANK}")
    shape = tuple(cursor.number(8) for _ in range(rank))[::-1]
    return name, shape, cursor.number(4), cursor.number(8)


def _tensor(name: str, shape: Shape, code: int, file: Path, start: int) -> Tensor:
    tensor = typed(code, shape, lambda: Span(file, start, size))
    if tensor is None:
        raise ValueError(f"{name} has the type {code}, which is retired, unknown or newer than the gguf package")
    if not has_whole_blocks(tensor):
        raise ValueError(f"the rows of {name}, of shape {shape}, are not whole {tensor.type_name} blocks")
    size: int = tensor.nbytes
    return tensor
