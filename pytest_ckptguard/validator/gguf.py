"""The parser of GGUF, versions 2 and 3, in either byte order, whole or split into parts."""

import re
import struct
from itertools import pairwise
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from .errors import MalformedCheckpoint, shortened, shown
from .files import CUT_SHORT, HEAD_SIZE, HEADER_LIMIT, format_by_content, opened, refuse_zeros
from .gguf_types import ARRAY, BOOL, NUMBER_CODES, STRING, TENSOR_TYPES, UINT32, UINT64, could_be_tensor_type
from .info import TensorInfo

MAGIC = b"GGUF"
ALIGNMENT = "general.alignment"
ARCHITECTURE = "general.architecture"
QUANTIZATION_VERSION = "general.quantization_version"
SPLIT_NO = "split.no"
SPLIT_COUNT = "split.count"
SPLIT_TENSORS = "split.tensors.count"
DEFAULT_ALIGNMENT = 32
MAX_KEY = 2**16 - 1
# The specification's limits. Converters of diffusion models pass both, so only ``strict`` holds a file to them.
MAX_NAME = 64
MAX_RANK = 4
_RANK_LIMIT = 64
_NESTING_LIMIT = 64
_MAX_COUNT = 2**63 - 1
_PART_NAME = re.compile(r"(.*)-([0-9]{5})-of-([0-9]{5})\.gguf", re.DOTALL)


class Field(NamedTuple):
    """How one metadata value is stored."""

    type: int
    item_type: int | None  # of an array
    start: int  # the bytes from ``start`` to ``end`` are the type and then the value
    end: int


class Part(NamedTuple):
    """The header of one sound GGUF file. Its dicts are in the file's order."""

    version: int
    is_big_endian: bool
    alignment: int
    metadata: dict[str, Any]
    fields: dict[str, Field]
    tensors: dict[str, TensorInfo]  # one whose type is not in TENSOR_TYPES has the dtype "type N", and 0 bytes
    tensor_types: dict[str, int]
    header_end: int
    data_end: int  # what follows is padding


class _Record(NamedTuple):
    name: str
    shape: tuple[int, ...]  # in numpy's order; the file has the reverse
    type: int
    offset: int  # from the start of the data


def read_gguf(root: Path, name: str, strict: bool = False) -> dict[str, Part]:
    """Read and check the file ``name`` in ``root``, and all other parts if it is one. The first has the metadata."""
    parts = read_parts(root, name, strict)
    _check_required_keys(parts, strict)
    return parts


def read_parts(root: Path, name: str, strict: bool = False) -> dict[str, Part]:
    """As ``read_gguf``, but it checks only the containers, and demands no key of a model."""
    given = _read_part(root, name, strict)
    parts = {}
    for file in _part_names(name, given):
        try:
            parts[file] = given if file == name else _read_part(root, file, strict)
        except MalformedCheckpoint as error:
            if not error.is_absent:
                raise
            count = shown(given.metadata[SPLIT_COUNT])
            raise MalformedCheckpoint(f"{error}, but {SPLIT_COUNT} is {count} in {name}", is_absent=True) from None
    _check_split(parts)
    return parts


def parse_gguf(stream: BinaryIO, size: int, name: str, strict: bool = False) -> Part:
    """Check the header of one file of ``size`` bytes, which is open at its start."""
    cursor = _Cursor(stream, size, name, strict)
    version = cursor.version()
    tensor_count, key_count = cursor.number(UINT64), cursor.number(UINT64)
    cursor.place = f"the header, which counts {key_count} keys and {tensor_count} tensors,"
    cursor.require(12 * key_count + 24 * tensor_count)  # the least that they can take
    metadata, fields = _read_metadata(cursor, key_count)
    alignment = _alignment(metadata, fields, name)
    records = [_read_record(cursor, number, tensor_count) for number in range(1, tensor_count + 1)]
    header_end = cursor.position
    padding = -header_end % alignment
    if any(stream.read(min(padding, HEAD_SIZE))):
        raise MalformedCheckpoint(
            f"{name}: the header counts {tensor_count} tensors, but their records are followed by more bytes "
            "than the zeros of padding, so that count is probably too low"
        )
    tensors: dict[str, TensorInfo] = {}
    for record in records:
        if record.name in tensors:
            raise MalformedCheckpoint(f"{name}: two tensors have the name {shortened(record.name)}")
        tensors[record.name] = _tensor(record, name, header_end + padding, alignment, strict)
    data_end = _check_ranges(tensors, name, size) or header_end
    types = {record.name: record.type for record in records}
    return Part(version, cursor.order == ">", alignment, metadata, fields, tensors, types, header_end, data_end)


class _Cursor:
    """Reads a header from its start, and never past the end of the file or the limit."""

    def __init__(self, stream: BinaryIO, size: int, file: str, strict: bool) -> None:
        self.file = file
        self.strict = strict  # llama.cpp takes some files that the specification forbids
        self.place = "the header"  # what is being read, for messages
        self.position = 0
        self.order = "<"
        self._stream = stream
        self._size = size

    def fault(self, problem: str) -> MalformedCheckpoint:
        return MalformedCheckpoint(f"{self.file}: {self.place} {problem}")

    def require(self, length: int) -> None:
        end = self.position + length
        if end > self._size:
            raise self.fault(
                f"needs a length of {length} bytes at byte {self.position}, but the file has {self._size}; "
                f"a count or a length is wrong, or {CUT_SHORT}"
            )
        if end > HEADER_LIMIT:
            raise self.fault(f"reaches byte {end}, and the limit for a header is {HEADER_LIMIT}")

    def take(self, length: int) -> bytes:
        self.require(length)
        data = self._stream.read(length)
        if len(data) < length:
            raise self.fault("cannot be read, as the file has become shorter")
        self.position += length
        return data

    def version(self) -> int:
        """Read the magic and the version, which also shows the byte order."""
        head = self._stream.read(HEAD_SIZE)
        self._stream.seek(0)
        refuse_zeros(self.file, head)
        magic = self.take(4)
        if magic != MAGIC:
            other = format_by_content(head)
            cause = f"it is a {other} file under this name" if other else "it is probably not a GGUF file"
            raise self.fault(f"has the magic {magic!r}, not {MAGIC!r}; {cause}")
        version = self.number(UINT32)
        if version in (2 << 24, 3 << 24):
            self.order = ">"
            version >>= 24
        if version not in (2, 3):
            raise self.fault(f"has the version {version}, not 2 or 3")
        return version

    def number(self, kind: int) -> int:
        data = self.take(4 if kind == UINT32 else 8)
        return int.from_bytes(data, "little" if self.order == "<" else "big")

    def string(self) -> str:
        # Published vocabularies have tokens that are not UTF-8.
        return self.take(self.number(UINT64)).decode(errors="surrogateescape")

    def array(self, depth: int = 0) -> tuple[int, list[Any]]:
        """The type of an array's items, and the items."""
        if depth > _NESTING_LIMIT:
            raise self.fault(f"has arrays that are nested more than {_NESTING_LIMIT} deep")
        kind = self.number(UINT32)
        return kind, self.values(kind, self.number(UINT64), depth)

    def values(self, kind: int, count: int, depth: int = 0) -> list[Any]:
        if kind in (STRING, ARRAY):
            self.require(8 * count)
            return [self.string() if kind == STRING else self.array(depth + 1)[1] for _ in range(count)]
        if kind not in NUMBER_CODES:
            raise self.fault(f"has the value type {kind}, which is not one of 0 to 12")
        code = NUMBER_CODES[kind]
        data = self.take(count * struct.calcsize(self.order + code))
        if self.strict and kind == BOOL and max(data, default=0) > 1:
            raise self.fault(f"has a bool that is {max(data)}, not 0 or 1")
        return list(struct.unpack(f"{self.order}{count}{code}", data))


def _read_metadata(cursor: _Cursor, count: int) -> tuple[dict[str, Any], dict[str, Field]]:
    metadata: dict[str, Any] = {}
    fields: dict[str, Field] = {}
    for number in range(1, count + 1):
        cursor.place = f"key {number} of the {count} that the header counts"
        key = cursor.string()
        cursor.place = f"the key {shown(key)} (number {number} of {count})"
        if not key:
            raise cursor.fault("is empty")
        if cursor.strict and not key.isascii():
            raise cursor.fault("is not ASCII")
        if cursor.strict and len(key) > MAX_KEY:
            raise cursor.fault(f"has {len(key)} bytes, and the most is {MAX_KEY}")
        start = cursor.position
        kind = cursor.number(UINT32)
        item_type, value = cursor.array() if kind == ARRAY else (None, cursor.values(kind, 1)[0])
        if key in metadata:
            raise cursor.fault(f"is there twice, as {shown(metadata[key])} and as {shown(value)}")
        metadata[key] = value
        fields[key] = Field(kind, item_type, start, cursor.position)
    return metadata, fields


def _alignment(metadata: dict[str, Any], fields: dict[str, Field], file: str) -> int:
    if ALIGNMENT not in metadata:
        return DEFAULT_ALIGNMENT
    if fields[ALIGNMENT].type != UINT32:
        raise MalformedCheckpoint(
            f"{file}: {ALIGNMENT} has the value type {fields[ALIGNMENT].type}, not {UINT32} (uint32)"
        )
    alignment: int = metadata[ALIGNMENT]
    if not alignment or alignment % 8:
        raise MalformedCheckpoint(f"{file}: {ALIGNMENT} is {alignment}, which is not a positive multiple of 8")
    return alignment


def _read_record(cursor: _Cursor, number: int, count: int) -> _Record:
    cursor.place = f"tensor {number} of the {count} that the header counts"
    start = cursor.position
    name = cursor.string()
    name_length = cursor.position - start - 8
    cursor.place = f"the tensor {shortened(name)} (number {number} of {count})"
    if cursor.strict and name_length > MAX_NAME:
        raise cursor.fault(f"has a name of {name_length} bytes, and the most is {MAX_NAME}")
    rank = cursor.number(UINT32)
    most = MAX_RANK if cursor.strict else _RANK_LIMIT
    if rank > most:
        raise cursor.fault(f"has {rank} dimensions, and the most is {most}")
    shape = tuple(reversed(cursor.values(UINT64, rank)))
    return _Record(name, shape, cursor.number(UINT32), cursor.number(UINT64))


def _tensor(record: _Record, file: str, data_start: int, alignment: int, strict: bool) -> TensorInfo:
    place = f"{file}: {shortened(record.name)}"
    count = 1
    for size in record.shape:
        count *= size
        if max(count, size) > _MAX_COUNT:
            raise MalformedCheckpoint(f"{place} has the shape {record.shape}, whose count of elements overflows")
    if record.offset % alignment:
        raise MalformedCheckpoint(
            f"{place} has the offset {record.offset}, which is not a multiple of the alignment {alignment}"
        )
    offset = data_start + record.offset
    if record.type not in TENSOR_TYPES:
        if strict or not could_be_tensor_type(record.type):
            raise MalformedCheckpoint(f"{place} has the type {record.type}, which is unknown or retired")
        return TensorInfo(file, f"type {record.type}", record.shape, offset, 0)
    dtype, block_elements, block_bytes = TENSOR_TYPES[record.type]
    row = record.shape[-1] if record.shape else 1
    if row % block_elements:
        raise MalformedCheckpoint(f"{place} has rows of {row} elements, but a block of {dtype} has {block_elements}")
    return TensorInfo(file, dtype, record.shape, offset, count // block_elements * block_bytes)


def _check_ranges(tensors: dict[str, TensorInfo], file: str, size: int) -> int:
    """Refuse data that overlaps or lies past the end. Returns where the data ends, or 0 if there is none."""
    ranges = sorted(
        (tensor.offset, tensor.offset + tensor.nbytes, name) for name, tensor in tensors.items() if all(tensor.shape)
    )
    for (_, end, name), (begin, _, following) in pairwise(ranges):
        if begin < end:
            raise MalformedCheckpoint(
                f"{file}: the offset of {shortened(following)} is at byte {begin}, "
                f"but {shortened(name)} ends at byte {end}, so they overlap"
            )
    if not ranges:
        return 0
    _, end, name = ranges[-1]
    if end > size:
        raise MalformedCheckpoint(
            f"{file}: the data of {shortened(name)} ends at byte {end}, but the file has {size}; "
            f"its offset is wrong, or {CUT_SHORT}"
        )
    return end


def _read_part(root: Path, name: str, strict: bool) -> Part:
    with opened(root, name) as (stream, size):
        return parse_gguf(stream, size, name, strict)


def _is_split(part: Part) -> bool:
    return part.metadata.get(SPLIT_COUNT, 0) not in (0, 1)  # llama.cpp's merge leaves a count of 0


def _part_names(name: str, given: Part) -> list[str]:
    """As llama.cpp finds them: by name, where the metadata says that there are several."""
    if not _is_split(given):
        return [name]
    match = _PART_NAME.fullmatch(name)
    if not match or not 1 <= int(match[2]) <= int(match[3]):
        raise MalformedCheckpoint(
            f"{name}: {SPLIT_COUNT} is {shown(given.metadata[SPLIT_COUNT])}, but the other parts cannot be found, "
            "since this one has no name such as model-00001-of-00003.gguf",
            is_absent=True,
        )
    return [f"{match[1]}-{number:05d}-of-{match[3]}.gguf" for number in range(1, int(match[3]) + 1)]


def _check_split(parts: dict[str, Part]) -> None:
    if not any(map(_is_split, parts.values())):
        return
    homes: dict[str, str] = {}
    for file, part in parts.items():
        for name in part.tensors:
            if homes.setdefault(name, file) != file:
                raise MalformedCheckpoint(f"{file}: the tensor {shortened(name)} is in {homes[name]} too")
    for number, (file, part) in enumerate(parts.items()):
        for key, found in {SPLIT_NO: number, SPLIT_COUNT: len(parts), SPLIT_TENSORS: len(homes)}.items():
            # llama.cpp reads the totals from the first part alone.
            if part.metadata.get(key) != found and (key in part.metadata or key == SPLIT_NO or not number):
                raise MalformedCheckpoint(
                    f"{file}: {key} is {shown(part.metadata.get(key))}, but the files make it {found}; "
                    "the parts may come from different splits"
                )


def _check_required_keys(parts: dict[str, Part], strict: bool) -> None:
    """Published GGUF files that are no language model lack these keys, so other keys must show that it is one."""
    file = next(iter(parts))
    metadata = parts[file].metadata
    tensors = {name: tensor for part in parts.values() for name, tensor in part.tensors.items()}
    architecture = metadata.get(ARCHITECTURE)
    if architecture is None:
        if strict or any(key.endswith(".block_count") for key in metadata):
            raise MalformedCheckpoint(f"{file}: the required key {ARCHITECTURE} is absent")
    elif not isinstance(architecture, str):
        raise MalformedCheckpoint(f"{file}: {ARCHITECTURE} must be a string, not {shown(architecture)}")
    elif any(name.startswith("blk.") for name in tensors):
        absent = [key for key in ("block_count", "embedding_length") if f"{architecture}.{key}" not in metadata]
        others = ("context_length", "feed_forward_length", "attention.head_count")
        if len(absent) == 1 and (strict or any(f"{architecture}.{key}" in metadata for key in others)):
            raise MalformedCheckpoint(f"{file}: the required key {shortened(architecture)}.{absent[0]} is absent")
    if strict and QUANTIZATION_VERSION not in metadata:
        for part in parts.values():
            for name, code in part.tensor_types.items():
                if TENSOR_TYPES[code].block_elements > 1:
                    raise MalformedCheckpoint(
                        f"{file}: {shortened(name)} is {TENSOR_TYPES[code].dtype}, but {QUANTIZATION_VERSION} is absent"
                    )
