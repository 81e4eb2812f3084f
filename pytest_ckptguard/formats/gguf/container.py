"""Reads and writes GGUF v2 and v3, in one file or split into several. Its metadata is the config."""

import copy
import glob
import mmap
import re
import struct
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import dropwhile, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pytest_ckptguard.errors import CheckpointError
from pytest_ckptguard.formats.base import (
    HEADER_ROOM,
    LARGE_FILE,
    Config,
    Extent,
    Format,
    Unparsed,
    cannot_hold,
    import_extra,
    read_head,
)
from pytest_ckptguard.formats.content import Changes, Content, Piece, Span, pieces
from pytest_ckptguard.formats.json_text import without
from pytest_ckptguard.formats.tensor import Packing, Shape, Tensor, aligned, dtype_named

UINT8, INT8, UINT16, INT16, UINT32, INT32, FLOAT32, BOOL, STRING, ARRAY, UINT64, INT64, FLOAT64 = range(13)
_INTEGERS = {UINT8: "B", INT8: "b", UINT16: "H", INT16: "h", UINT32: "I", INT32: "i", UINT64: "Q", INT64: "q"}
_FLOATS = {FLOAT32: "f", FLOAT64: "d"}
_CODES = {**_INTEGERS, **_FLOATS, BOOL: "B"}
_WIDER_KINDS = (UINT32, INT32, UINT64, INT64, FLOAT32, FLOAT64, BOOL, STRING)
MAX_RANK = 4
MAX_NAME = 64
_PLAIN = {0: "float32", 1: "float16", 24: "int8", 25: "int16", 26: "int32", 27: "int64", 28: "float64", 30: "bfloat16"}
MAGIC = b"GGUF"
ALIGNMENT = "general.alignment"
ARCHITECTURE = "general.architecture"
DEFAULT_ALIGNMENT = 32
PADDING = "ckptguard.padding"
_BIG_ENDIAN_VERSIONS = (b"\0\0\0\2", b"\0\0\0\3")
SPLIT_KEYS = SPLIT_NO, SPLIT_COUNT, SPLIT_TENSORS = "split.no", "split.count", "split.tensors.count"
_PART_NAME = re.compile(r"(.*)-\d{5}-of-(\d{5})(\.gguf)")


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
        if kind in _CODES and types <= ({bool} if kind == BOOL else {int, float} if kind in _FLOATS else {int}):
            try:
                return kind, struct.pack(f"<{len(items)}{_CODES[kind]}", *items)
            except (struct.error, OverflowError):
                continue
    raise ValueError


class Cursor:
    """Reads a header from its start. Raises ValueError with the cause."""

    def __init__(self, data: mmap.mmap) -> None:
        self.data = data
        self.position = 0

    def take(self, count: int) -> bytes:
        if self.position + count > len(self.data):
            raise ValueError(f"a field of {count} bytes at byte {self.position} runs past the end")
        self.position += count
        return self.data[self.position - count : self.position]

    def number(self, size: int) -> int:
        return int.from_bytes(self.take(size), "little")

    def string(self) -> str:
        return self.take(self.number(8)).decode(errors="surrogateescape")

    def values(self, kind: int, count: int) -> list[Any]:
        if kind == STRING:
            return [self.string() for _ in range(count)]
        if kind == ARRAY:
            return [self.values(self.number(4), self.number(8)) for _ in range(count)]
        if kind not in _CODES:
            raise ValueError(f"the value type {kind} before byte {self.position} is unknown")
        data = self.take(count * struct.calcsize(f"<{_CODES[kind]}"))
        if kind == BOOL and data.strip(b"\0\1"):
            raise ValueError(f"a bool before byte {self.position} is neither 0 nor 1")
        return list(struct.unpack(f"<{count}{'?' if kind == BOOL else _CODES[kind]}", data))


def typed(code: int, shape: Shape, content: Callable[[], Content]) -> Tensor | None:
    if code in _PLAIN:
        return Tensor(dtype_named(_PLAIN[code]), shape, content)
    packing = _packings().get(code)
    return Tensor(np.dtype(np.uint8), shape, content, packing) if packing else None


def code_of(tensor: Tensor) -> int | None:
    names = {code: kind.name for code, kind in _packings().items()} if tensor.packing else _PLAIN
    return next((code for code, name in names.items() if name == tensor.type_name), None)


def has_whole_blocks(tensor: Tensor) -> bool:
    return tensor.packing is None or (bool(tensor.shape) and tensor.shape[-1] % tensor.packing.elements == 0)


def _packings() -> dict[int, Packing]:
    gguf = import_extra("gguf", "gguf", "a GGUF file with quantised tensors")
    return {kind.value: Packing(kind.name, *sizes) for kind, sizes in gguf.GGML_QUANT_SIZES.items()}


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


def read_part(file: Path) -> tuple[GgufFile, Config, Extent]:
    with open(file, "rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data:
        try:
            return _parse(file, Cursor(data))
        except Unparsed:
            raise
        except (ValueError, RecursionError) as error:
            raise CheckpointError(f"{file.name}: {error}") from None


def _parse(file: Path, cursor: Cursor) -> tuple[GgufFile, Config, Extent]:
    magic, version = cursor.take(4), cursor.number(4)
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
    return (
        GgufFile(version, tuple(pairs.values()), tuple(records), alignment),
        config,
        Extent(cursor.position, data_end),
    )


def alignment_of(stated: Pair | None) -> int:
    if stated is None:
        return DEFAULT_ALIGNMENT
    alignment = int.from_bytes(stated.raw[4:], "little")
    if not stated.raw.startswith(u32(UINT32)) or not alignment or alignment % 8:
        raise CheckpointError(f"{ALIGNMENT} must be a uint32 that is a positive multiple of 8")
    return alignment


def _record_fields(cursor: Cursor) -> tuple[str, Shape, int, int]:
    name, rank = cursor.string(), cursor.number(4)
    shape = tuple(cursor.number(8) for _ in range(rank))[::-1]
    return name, shape, cursor.number(4), cursor.number(8)


def _tensor(name: str, shape: Shape, code: int, file: Path, start: int) -> Tensor:
    tensor = typed(code, shape, lambda: Span(file, start, size))
    if tensor is None:
        raise Unparsed(f"{name} has the type {code}, which is retired, unknown or newer than the gguf package")
    if not has_whole_blocks(tensor):
        raise ValueError(f"the rows of {name}, of shape {shape}, are not whole {tensor.type_name} blocks")
    size: int = tensor.nbytes
    return tensor


class GgufContainer(Format):
    """A GGUF checkpoint, whose ``parts`` are its files by name."""

    name = "GGUF"
    suffixes = (".gguf",)

    def __init__(self, file: Path) -> None:
        if read_head(file)[4:8] in _BIG_ENDIAN_VERSIONS:
            raise Unparsed("it is big-endian GGUF, which is not read here", _parts_present(file))
        try:
            self._read(file)
        except Unparsed as error:
            raise Unparsed(str(error), _parts_present(file)) from None

    def _read(self, file: Path) -> None:
        names = _part_names(file)
        super().__init__(file.with_name(names[0]))
        self.parts: dict[str, GgufFile] = {}
        metadata = []
        for name in names:
            if not (self.folder / name).is_file() or not (self.folder / name).stat().st_size:
                raise CheckpointError(f"the part {name} is absent or empty")
            self.parts[name], values, self.files[name] = read_part(self.folder / name)
            metadata.append(values)
            for record in self.parts[name].records:
                if self.tensors.setdefault(record.name, record.tensor) is not record.tensor:
                    raise CheckpointError(f"{name}: the tensor {record.name} is there twice")
        self.metadata = without(metadata[0], *SPLIT_KEYS)
        self.config = copy.deepcopy(self.metadata)
        self._check_split(metadata)

    @classmethod
    def recognises(cls, file: Path, head: bytes) -> bool:
        return head.startswith(MAGIC)

    def encode(self, tensors: Mapping[str, Tensor], config: Config | None) -> Changes:
        homes = {record.name: file for file, part in self.parts.items() for record in part.records}
        last = list(self.parts)[-1]
        changes = {}
        for file, old in self.parts.items():
            ordered = self.reshaped_last(tensors) if old.header_size else tensors
            held = (name for name in ordered if homes.get(name, last) == file)
            part = replace(old, records=tuple(self._record(name, tensors[name]) for name in held))
            if file == self.file.name and config is not None:
                part = replace(part, pairs=self._pairs(config))
                part = replace(part, alignment=alignment_of(part.find(ALIGNMENT)))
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
        return name_fits and rank_fits and has_whole_blocks(tensor) and code_of(tensor) is not None

    def _record(self, name: str, tensor: Tensor) -> Record:
        code = code_of(tensor)
        if code is None or not self._fits(name, tensor):
            raise cannot_hold(self.name, name, tensor)
        return Record(name, tensor.shape, code, tensor)

    def _pairs(self, config: Config) -> tuple[Pair, ...]:
        old = {each.key: each for each in self.parts[self.file.name].pairs}
        # repr tells True from 1, and finds NaN equal to itself.
        pairs = (
            old[key]
            if key in self.metadata and repr(value) == repr(self.metadata[key])
            else pair(key, value, old.get(key))
            for key, value in config.items()
        )
        return (*pairs, *(each for key, each in old.items() if key in SPLIT_KEYS and key not in config))

    def _check_split(self, metadata: list[Config]) -> None:
        count = metadata[0].get(SPLIT_COUNT, 0)
        if len(metadata) == 1 and count in (0, 1):  # llama.cpp's merge leaves a count of 0
            return
        for number, (name, values) in enumerate(zip(self.parts, metadata, strict=True)):
            for key, found in {SPLIT_NO: number, SPLIT_COUNT: len(metadata), SPLIT_TENSORS: len(self.tensors)}.items():
                if values.get(key) != found:
                    raise CheckpointError(
                        f"{name}: {key} is {values.get(key)}, not {found}; "
                        "every part must be in this folder, with a name such as model-00001-of-00003.gguf"
                    )


def _part_names(file: Path) -> list[str]:
    """As llama.cpp finds them: by name, where the metadata says that there are several."""
    match = _PART_NAME.fullmatch(file.name)
    if not (match and int(match[2]) > 1 and read_part(file)[1].get(SPLIT_COUNT)):
        return [file.name]
    return [f"{match[1]}-{number:05d}-of-{match[2]}{match[3]}" for number in range(1, int(match[2]) + 1)]


def _parts_present(file: Path) -> list[str]:
    """The files that are named as parts of the same checkpoint."""
    match = _PART_NAME.fullmatch(file.name)
    pattern = f"{glob.escape(match[1])}-?????-of-{match[2]}{match[3]}" if match else glob.escape(file.name)
    return sorted(path.name for path in file.parent.glob(pattern))


def _sizes(tensor: Tensor) -> Shape:
    """The shape without its leading ones."""
    return tuple(dropwhile(lambda size: size == 1, tensor.shape))
