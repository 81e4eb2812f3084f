"""A GGUF file in a snapshot: its metadata with each value's type, and its tensors.

A vocabulary takes megabytes, so only the start of a long array is recorded. It is written out at its true length,
with made-up strings or its last number again.
"""

import math
from typing import Any

from pytest_ckptguard.checkpoints.snapshots.credentials import Scrubber
from pytest_ckptguard.checkpoints.snapshots.sparse import SparseFile
from pytest_ckptguard.checkpoints.snapshots.tensor_table import TensorSpec, from_table, to_table
from pytest_ckptguard.errors import CheckpointError
from pytest_ckptguard.formats.content import read_all
from pytest_ckptguard.formats.gguf.container import TYPE_CODES, GgufFile, Pair, Record, pair, u32
from pytest_ckptguard.formats.tensor import aligned
from pytest_ckptguard.validator.gguf import ALIGNMENT, DEFAULT_ALIGNMENT, Field, Part
from pytest_ckptguard.validator.gguf_types import ARRAY, FLOAT32, FLOAT64, STRING, TENSOR_TYPES

KEPT_ITEMS = 1024  # enough for a value for each layer, and for the special and the byte tokens of most vocabularies
_LENGTH_LIMIT = 4_000_000
_TYPE_NAMES = (
    *("uint8", "int8", "uint16", "int16", "uint32", "int32", "float32", "bool"),
    *("string", "array", "uint64", "int64", "float64"),
)
_VOCABULARY = ("tokenizer.ggml.tokens", "tokenizer.ggml.merges")


def record_gguf(part: Part, name: str, scrubber: Scrubber) -> dict[str, Any]:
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
        "metadata": {
            key: _record_value(key, value, part.fields[key], scrubber)
            for key, value in part.metadata.items()
            if not scrubber.drops(key, value)
        },
        "tensors": to_table({key: TensorSpec(tensor.dtype, tensor.shape) for key, tensor in part.tensors.items()}),
    }


def gguf_file(entry: dict[str, Any]) -> SparseFile:
    """The inverse of ``record_gguf``."""
    metadata, tensors = entry["metadata"], from_table(entry["tensors"])
    alignment = metadata[ALIGNMENT]["value"] if ALIGNMENT in metadata else DEFAULT_ALIGNMENT
    records = []
    for name, spec in tensors.items():
        if spec.dtype not in TYPE_CODES:
            raise ValueError(f"{name} has the dtype {spec.dtype}, which GGUF lacks")
        kind = TENSOR_TYPES[TYPE_CODES[spec.dtype]]
        tensor = spec.without_data(kind.block_elements, kind.block_bytes)
        records.append(Record(name, spec.shape, TYPE_CODES[spec.dtype], tensor))
    pairs = tuple(_pair(key, value) for key, value in metadata.items())
    head = read_all(next(GgufFile(entry["version"], pairs, tuple(records), alignment).content()))
    return SparseFile(head, len(head) + sum(aligned(record.tensor.nbytes, alignment) for record in records))


def _record_value(key: str, value: Any, field: Field, scrubber: Scrubber) -> dict[str, Any]:
    if field.item_type is None:
        return {"type": _TYPE_NAMES[field.type], "value": _plain(scrubber.value(value))}
    items = list(map(_plain, value[:KEPT_ITEMS]))
    kept = items if key in _VOCABULARY else scrubber.value(items)
    return {"type": _TYPE_NAMES[field.item_type], "length": len(value), "items": kept}


def _plain(value: Any) -> Any:
    """JSON has no infinity and no NaN, so they become strings."""
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _pair(key: str, entry: dict[str, Any]) -> Pair:
    if entry["type"] not in _TYPE_NAMES:
        raise ValueError(f"{entry['type']!r:.80} is no type of GGUF")
    kind, is_array = _TYPE_NAMES.index(entry["type"]), "value" not in entry
    items = _all_items(kind, entry["items"], entry["length"]) if is_array else [entry["value"]]
    if kind in (FLOAT32, FLOAT64):
        items = list(map(float, items))
    types = u32(ARRAY) + u32(kind) if is_array else u32(kind)
    encoded = pair(key, items if is_array else items[0], like=Pair(key, types))
    if not encoded.raw.startswith(types):
        raise ValueError(f"{key} has a value that is no {entry['type']}")
    return encoded


def _all_items(kind: int, items: list[Any], length: int) -> list[Any]:
    if not len(items) <= length <= _LENGTH_LIMIT:
        raise ValueError(f"an array with {len(items)} items has the length {length}; the limit is {_LENGTH_LIMIT:,}")
    if kind == STRING:
        # Tokens must differ, and a merge is two tokens with a space between them.
        return items + [f"ckptguard {number}" for number in range(len(items), length)]
    return items + items[-1:] * (length - len(items))
