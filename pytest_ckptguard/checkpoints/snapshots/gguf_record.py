"""A GGUF file in a snapshot: its metadata with each value's type, and its tensors.

A vocabulary takes megabytes, so only the start of a long array is recorded. It is written out at its true length,
with made-up strings or its last number again.
"""

import math
import struct
from typing import Any

from pytest_ckptguard.checkpoints.snapshots.sparse import SparseFile
from pytest_ckptguard.checkpoints.snapshots.tensor_table import TensorSpec, from_table, to_table
from pytest_ckptguard.errors import CheckpointError
from pytest_ckptguard.validator.gguf import ALIGNMENT, DEFAULT_ALIGNMENT, MAGIC, Field, Part
from pytest_ckptguard.validator.gguf_types import ARRAY, FLOAT32, FLOAT64, NUMBER_CODES, STRING, TENSOR_TYPES

KEPT_ITEMS = 1024  # enough for a value for each layer, and for the special and the byte tokens of most vocabularies
_LENGTH_LIMIT = 4_000_000
_TYPE_NAMES = (
    *("uint8", "int8", "uint16", "int16", "uint32", "int32", "float32", "bool"),
    *("string", "array", "uint64", "int64", "float64"),
)
_TENSOR_CODES = {kind.dtype: code for code, kind in TENSOR_TYPES.items()}


def record_gguf(part: Part, name: str) -> dict[str, Any]:
    """The snapshot's entry for one file."""
    if part.is_big_endian:
        raise CheckpointError(f"{name} is big-endian; make a little-endian copy with gguf-convert-endian")
    for tensor, code in part.tensor_types.items():
        if code not in TENSOR_TYPES:
            raise CheckpointError(f"{name}: {tensor} has the type {code}, whose size this version does not know")
    for key, field in part.fields.items():
        if field.item_type == ARRAY:
            raise CheckpointError(f"{name}: {key} is an array of arrays, which a snapshot cannot hold")
    return {
        "version": part.version,
        "metadata": {key: _record_value(value, part.fields[key]) for key, value in part.metadata.items()},
        "tensors": to_table({key: TensorSpec(tensor.dtype, tensor.shape) for key, tensor in part.tensors.items()}),
    }


def gguf_file(entry: dict[str, Any]) -> SparseFile:
    """The inverse of ``record_gguf``."""
    metadata, tensors = entry["metadata"], from_table(entry["tensors"])
    alignment = metadata[ALIGNMENT]["value"] if ALIGNMENT in metadata else DEFAULT_ALIGNMENT
    fields = [MAGIC, struct.pack("<IQQ", entry["version"], len(tensors), len(metadata))]
    fields += [_string(key) + _value_bytes(value) for key, value in metadata.items()]
    offset = 0
    for name, (dtype, shape) in tensors.items():
        if dtype not in _TENSOR_CODES:
            raise ValueError(f"{name} has the dtype {dtype}, which GGUF lacks")
        code = _TENSOR_CODES[dtype]
        fields += [_string(name), struct.pack(f"<I{len(shape)}QIQ", len(shape), *reversed(shape), code, offset)]
        size = math.prod(shape) // TENSOR_TYPES[code].block_elements * TENSOR_TYPES[code].block_bytes
        offset += size + -size % alignment
    head = b"".join(fields)
    return SparseFile(head, len(head) + -len(head) % alignment + offset)


def _record_value(value: Any, field: Field) -> dict[str, Any]:
    if field.item_type is None:
        return {"type": _TYPE_NAMES[field.type], "value": _plain(value)}
    return {"type": _TYPE_NAMES[field.item_type], "length": len(value), "items": list(map(_plain, value[:KEPT_ITEMS]))}


def _plain(value: Any) -> Any:
    """JSON has no infinity and no NaN, so they become strings."""
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _value_bytes(entry: dict[str, Any]) -> bytes:
    if entry["type"] not in _TYPE_NAMES:
        raise ValueError(f"{entry['type']!r:.80} is no type of GGUF")
    kind = _TYPE_NAMES.index(entry["type"])
    if "value" in entry:
        return struct.pack("<I", kind) + _items_bytes(kind, [entry["value"]])
    items, length = entry["items"], entry["length"]
    if not len(items) <= length <= _LENGTH_LIMIT:
        raise ValueError(f"an array with {len(items)} items has the length {length}; the limit is {_LENGTH_LIMIT:,}")
    if kind == STRING:
        # Tokens must differ, and a merge is two tokens with a space between them.
        rest: list[Any] = [f"ckptguard {number}" for number in range(len(items), length)]
    else:
        rest = items[-1:] * (length - len(items))
    return struct.pack("<IIQ", ARRAY, kind, length) + _items_bytes(kind, items + rest)


def _items_bytes(kind: int, items: list[Any]) -> bytes:
    if kind == STRING:
        return b"".join(map(_string, items))
    numbers = map(float, items) if kind in (FLOAT32, FLOAT64) else items
    return struct.pack(f"<{len(items)}{NUMBER_CODES[kind]}", *numbers)


def _string(text: str) -> bytes:
    data = text.encode(errors="surrogateescape")
    return struct.pack("<Q", len(data)) + data
