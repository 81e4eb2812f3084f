"""Reads and writes GGUF v2 and v3, in one file or split into several. Its metadata is the config."""

import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import dropwhile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pytest_ckptguard.errors import CheckpointError
from pytest_ckptguard.formats.base import HEADER_ROOM, LARGE_FILE, Config, Extent, Format, Unparsed, cannot_hold
from pytest_ckptguard.formats.content import Changes, Piece, Span, pieces, read_all
from pytest_ckptguard.formats.json_text import without
from pytest_ckptguard.formats.tensor import Packing, Shape, Tensor, aligned
from pytest_ckptguard.validator.gguf import (
    ALIGNMENT,
    DEFAULT_ALIGNMENT,
    MAGIC,
    MAX_NAME,
    MAX_RANK,
    SPLIT_COUNT,
    SPLIT_NO,
    SPLIT_TENSORS,
    Part,
    read_parts,
)
from pytest_ckptguard.validator.gguf_types import (
    ARRAY,
    BOOL,
    FLOAT32,
    FLOAT64,
    INT32,
    INT64,
    NUMBER_CODES,
    STRING,
    TENSOR_TYPES,
    UINT32,
    UINT64,
)

PADDING = "ckptguard.padding"
SPLIT_KEYS = (SPLIT_NO, SPLIT_COUNT, SPLIT_TENSORS)
_WIDER_KINDS = (UINT32, INT32, UINT64, INT64, FLOAT32, FLOAT64, BOOL, STRING)
_PYTHON_TYPES: dict[int, set[type]] = {BOOL: {bool}, FLOAT32: {int, float}, FLOAT64: {int, float}}  # else int
TYPE_CODES = {kind.dtype: code for code, kind in TENSOR_TYPES.items()}


class Pair(NamedTuple):
    """A metadata key with its encoded value."""

    key: str
    raw: bytes  # the type, then the value


def u32(number: int) -> bytes:
    return number.to_bytes(4, "little")


def u64(number: int) -> bytes:
    return number.to_bytes(8, "little")


def string(text: str) -> bytes:
    data = text.encode(errors="surrogateescape")
    return u64(len(data)) + data


def pair(key: str, value: Any, like: Pair | None = None) -> Pair:
    """Encode a value with the type that ``like`` has if the value fits it, else with the first type that it fits."""
    value = value.tolist() if isinstance(value, np.generic | np.ndarray) else value
    old_kinds = struct.unpack_from("<II", like.raw + bytes(4)) if like else None
    old = () if old_kinds is None else (old_kinds[old_kinds[0] == ARRAY],)
    try:
        kind, data = _encoded([value], old)
    except ValueError:
        raise CheckpointError(f"GGUF has no type for {key} = {value!r:.60}") from None
    return Pair(key, u32(kind) + data)


def _encoded(items: Any, preferred: tuple[int, ...]) -> tuple[int, bytes]:
    """The one type of all these items, and their bytes."""
    if items and all(isinstance(item, list | tuple) for item in items):
        arrays = ((len(item), *_encoded(item, preferred)) for item in items)
        return ARRAY, b"".join(u32(kind) + u64(count) + data for count, kind, data in arrays)
    types = set(map(type, items))
    for kind in (*preferred, *_WIDER_KINDS):
        if kind == STRING and types <= {str}:
            return kind, b"".join(map(string, items))
        if kind in NUMBER_CODES and types <= _PYTHON_TYPES.get(kind, {int}):
            try:
                return kind, struct.pack(f"<{len(items)}{NUMBER_CODES[kind]}", *items)
            except (struct.error, OverflowError):
                continue
    raise ValueError


class Record(NamedTuple):
    """A tensor as the header lists it."""

    name: str
    shape: Shape  # in numpy's order; the file has the reverse
    code: int
    tensor: Tensor
    lead: int = 0  # bytes put before the data
    shift: int = 0  # added to the offset that the record states


@dataclass(frozen=True)
class GgufFile:
    """The fields of one GGUF file, which can be written again, right or wrong."""

    version: int
    pairs: tuple[Pair, ...]
    records: tuple[Record, ...]
    alignment: int
    magic: bytes = MAGIC
    miscounted_pairs: int = 0
    miscounted_records: int = 0
    header_size: int = 0  # a shorter header is filled to this size by one more key, PADDING

    def find(self, key: str) -> Pair | None:
        return next((each for each in self.pairs if each.key == key), None)

    def with_value(self, key: str, value: Any) -> "GgufFile":
        new = pair(key, value, self.find(key))
        pairs = [new if old.key == key else old for old in self.pairs]
        return replace(self, pairs=tuple(pairs)) if new in pairs else self.with_pair(new)

    def with_pair(self, added: Pair) -> "GgufFile":
        return replace(self, pairs=(*self.pairs, added))

    def without(self, key: str) -> "GgufFile":
        return replace(self, pairs=tuple(each for each in self.pairs if each.key != key))

    def content(self) -> Iterator[Piece]:
        """The data is packed in the order of the records, as ggml's reader demands."""
        header = self._header()
        room = self.header_size - len(header) - len(string(PADDING) + pair(PADDING, "").raw)
        if room >= 0:
            # Not at the end, where rules add their faults, nor first, where some readers expect the architecture.
            header = replace(self, pairs=(*self.pairs[:1], pair(PADDING, " " * room), *self.pairs[1:]))._header()
        yield header + bytes(-len(header) % self.alignment)
        for record in self.records:
            yield bytes(record.lead)
            yield from pieces(record.tensor.content())
            yield bytes(-(record.lead + record.tensor.nbytes) % self.alignment)

    def _header(self) -> bytes:
        counts = u64(len(self.records) + self.miscounted_records) + u64(len(self.pairs) + self.miscounted_pairs)
        fields = [self.magic, u32(self.version), counts, *(string(key) + raw for key, raw in self.pairs)]
        offset = 0
        for record in self.records:
            fields += [string(record.name), u32(len(record.shape)), *map(u64, reversed(record.shape))]
            fields += [u32(record.code), u64(offset + record.lead + record.shift)]
            offset += aligned(record.lead + record.tensor.nbytes, self.alignment)
        return b"".join(fields)


class GgufContainer(Format):
    """A GGUF checkpoint, whose ``parts`` are its files by name."""

    name = "GGUF"
    suffixes = (".gguf",)

    def __init__(self, file: Path) -> None:
        parsed = read_parts(file.parent, file.name)
        super().__init__(file.with_name(next(iter(parsed))))
        self.metadata = self.config = without(parsed[self.file.name].metadata, *SPLIT_KEYS)
        self.parts: dict[str, GgufFile] = {}
        for name, part in parsed.items():
            if part.is_big_endian:
                raise Unparsed("it is big-endian GGUF, which is not read here", list(parsed))
            unknown = set(part.tensor_types.values()) - TENSOR_TYPES.keys()
            if unknown:
                raise Unparsed(f"it has tensors of the type {min(unknown)}, which is not known here", list(parsed))
            self.parts[name] = _stored_file(self.folder / name, part)
            self.files[name] = Extent(part.header_end, part.data_end)
            self.tensors |= {record.name: record.tensor for record in self.parts[name].records}

    @classmethod
    def recognises(cls, file: Path, head: bytes) -> bool:
        return head.startswith(MAGIC)

    def encode(self, tensors: Mapping[str, Tensor], config: Config | None) -> Changes:
        homes = {record.name: file for file, part in self.parts.items() for record in part.records}
        last = list(self.parts)[-1]
        changes = {}
        for file, old in self.parts.items():
            ordered = self.stable_order(tensors) if old.header_size else tensors
            held = (name for name in ordered if homes.get(name, last) == file)
            part = replace(old, records=tuple(self._record(name, tensors[name]) for name in held))
            if file == self.file.name and config is not None:
                part = replace(part, pairs=self._pairs(config))
                part = replace(part, alignment=_alignment(part.find(ALIGNMENT)))
            if part.find(SPLIT_TENSORS):
                part = part.with_value(SPLIT_TENSORS, len(tensors))
            if part != old:
                changes[file] = part.content()
        return changes

    def keep_offsets(self) -> None:
        for name, part in self.parts.items():
            if self.files[name].data_end >= LARGE_FILE and not part.find(PADDING):
                size = aligned(self.files[name].header_end + HEADER_ROOM, 2 * part.alignment)
                self.parts[name] = replace(part, header_size=size)

    def can_store(self, name: str, tensor: Tensor) -> bool:
        # ggml gives every tensor four dimensions, so a leading 1 more or less is the same tensor, and no fault.
        old = self.tensors.get(name, tensor)
        return self._fits(name, tensor) and (old.shape == tensor.shape or _sizes(old) != _sizes(tensor))

    def _fits(self, name: str, tensor: Tensor) -> bool:
        """Converters write longer names and higher ranks than GGUF allows. Such a tensor may stay as it is in that."""
        old = self.tensors.get(name)
        name_fits = old is not None or len(name.encode(errors="surrogateescape")) <= MAX_NAME
        rank_fits = len(tensor.shape) <= max(MAX_RANK, len(old.shape) if old else 0)
        row = tensor.shape[-1] if tensor.shape else 1
        has_whole_blocks = tensor.packing is None or row % tensor.packing.elements == 0
        return name_fits and rank_fits and has_whole_blocks and tensor.type_name in TYPE_CODES

    def _record(self, name: str, tensor: Tensor) -> Record:
        if not self._fits(name, tensor):
            raise cannot_hold(self.name, name, tensor)
        return Record(name, tensor.shape, TYPE_CODES[tensor.type_name], tensor)

    def _pairs(self, config: Config) -> tuple[Pair, ...]:
        old = {each.key: each for each in self.parts[self.file.name].pairs}
        pairs = []
        for key, value in config.items():
            # repr tells True from 1, and finds NaN equal to itself. It is slow for a vocabulary, so `is` comes first.
            is_same = key in self.metadata and (value is self.metadata[key] or repr(value) == repr(self.metadata[key]))
            pairs.append(old[key] if is_same else pair(key, value, old.get(key)))
        return (*pairs, *(each for key, each in old.items() if key in SPLIT_KEYS and key not in config))


def _stored_file(path: Path, part: Part) -> GgufFile:
    header = read_all(Span(path, 0, part.header_end))
    pairs = tuple(Pair(key, header[field.start : field.end]) for key, field in part.fields.items())
    records = []
    for name, info in part.tensors.items():
        code = part.tensor_types[name]
        packing = Packing(*TENSOR_TYPES[code]) if TENSOR_TYPES[code].block_elements > 1 else None
        records.append(Record(name, info.shape, code, Tensor.stored(path, info, packing)))
    return GgufFile(part.version, pairs, tuple(records), part.alignment)


def _alignment(stated: Pair | None) -> int:
    if stated is None:
        return DEFAULT_ALIGNMENT
    alignment = int.from_bytes(stated.raw[4:], "little")
    if not stated.raw.startswith(u32(UINT32)) or not alignment or alignment % 8:
        raise CheckpointError(f"{ALIGNMENT} must be a uint32 that is a positive multiple of 8")
    return alignment


def _sizes(tensor: Tensor) -> Shape:
    """The shape without its leading ones."""
    return tuple(dropwhile(lambda size: size == 1, tensor.shape))
