"""GGUF's metadata values, to and from bytes."""

import struct
from mmap import mmap
from typing import Any, NamedTuple

import numpy as np

from pytest_ckptguard.errors import CheckpointError

UINT8, INT8, UINT16, INT16, UINT32, INT32, FLOAT32, BOOL, STRING, ARRAY, UINT64, INT64, FLOAT64 = range(13)
_INTEGERS = {UINT8: "B", INT8: "b", UINT16: "H", INT16: "h", UINT32: "I", INT32: "i", UINT64: "Q", INT64: "q"}
_FLOATS = {FLOAT32: "f", FLOAT64: "d"}
_CODES = {**_INTEGERS, **_FLOATS, BOOL: "B"}
_WIDER_KINDS = (UINT32, INT32, UINT64, INT64, FLOAT32, FLOAT64, BOOL, STRING)


class Pair(NamedTuple):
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
    """With the type that ``like`` has if the value fits it, else with the first type that it fits."""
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

    def __init__(self, data: mmap) -> None:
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
