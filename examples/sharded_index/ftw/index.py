"""The index, checked as a whole before any tensor is read."""

import math
import re
import stat
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes
import numpy as np

from ftw.fields import MAX_INTEGER, Fields, FormatError, check_integer, read_json

INDEX_NAME = "freetoken_weight.json"
HEADER = {"format": "freetoken_weight", "version": 1, "align": 4096}
ALIGN = HEADER["align"]
DTYPES = {
    np.dtype(kind).name: np.dtype(kind)
    for kind in (
        *("bool", "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64"),
        *("float16", "float32", "float64", "complex64", "complex128"),
        *(ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2),
        *(ml_dtypes.float8_e4m3fnuz, ml_dtypes.float8_e5m2fnuz, ml_dtypes.float8_e8m0fnu),
    )
}


def padded(size):
    return -(-size // ALIGN) * ALIGN


@dataclass(frozen=True)
class Shard:
    name: str
    path: Path
    start: int
    nbytes: int


@dataclass(frozen=True)
class Tensor:
    name: str
    kind: str
    dtype: np.dtype
    shape: tuple[int, ...]
    start: int
    nbytes: int


def read_index(folder):
    """The shards in stream order, and the tensors in the order of the index."""
    index = Fields(INDEX_NAME, read_json(folder / INDEX_NAME))
    for key, expected in HEADER.items():
        index.require(key, expected)
    limit = index.integer("shard_limit", ALIGN)
    if limit == 0:
        raise FormatError("shard_limit", "must not be 0")
    total = index.integer("total_bytes", ALIGN)
    shards = [_shard(entry, folder, limit) for entry in index.objects("shards")]
    tensors = [_tensor(entry) for entry in index.objects("tensors")]

    _check_empty_shards(shards, tensors, total)
    _check_ranges("shards", shards, total)
    _check_ranges("tensors", tensors, total)
    _check_banks(index, tensors)
    for shard in shards:
        _check_file(shard)
    return sorted(shards, key=lambda shard: shard.start), tensors


def _shard(entry, folder, limit):
    name = entry.get("file", str)
    # A colon is a drive on Windows. Lone surrogates are legal in JSON, but not in a file name.
    if name in ("", ".", "..") or re.search(r"[/\\:\0\ud800-\udfff]", name):
        raise FormatError(entry.name_of("file"), f"{name!r} is not a plain file name")
    nbytes = entry.integer("nbytes", ALIGN)
    if nbytes > limit:
        raise FormatError(entry.name_of("nbytes"), f"{nbytes} is over the shard_limit of {limit}")
    return Shard(name, folder / name, entry.integer("global_off", ALIGN), nbytes)


def _tensor(entry):
    name = entry.get("name", str)
    entry = Fields(f"tensor {name!r}", entry.members)
    dtype = DTYPES.get(entry.get("dtype", str))
    if dtype is None:
        raise FormatError(entry.name_of("dtype"), f"{entry.members['dtype']!r} is unknown")
    shape = tuple(check_integer(entry.name_of("shape"), size) for size in entry.get("shape", list))
    # An empty tensor has no bytes, but its strides must still fit.
    if math.prod(size or 1 for size in shape) * dtype.itemsize > MAX_INTEGER:
        raise FormatError(entry.name_of("shape"), f"{shape} is too large")
    nbytes = entry.integer("nbytes")
    if nbytes != math.prod(shape) * dtype.itemsize:
        raise FormatError(entry.name_of("nbytes"), f"{nbytes} does not fit {dtype} of shape {shape}")
    return Tensor(name, entry.get("kind", str), dtype, shape, entry.integer("global_off", ALIGN), nbytes)


def _check_empty_shards(shards, tensors, total):
    """A writer opens its first shard for its first tensor, and any other only when it has bytes for it."""
    if total == 0:
        expected = 1 if tensors else 0
        if len(shards) != expected:
            raise FormatError("shards", f"expected {expected} for {len(tensors)} empty tensors, found {len(shards)}")
        return
    for shard in shards:
        if shard.nbytes == 0:
            raise FormatError("shards", f"{shard.name!r} is empty")


def _check_ranges(field, entries, total):
    """Names are unique, and the padded ranges cover the stream once."""
    for name, count in Counter(entry.name for entry in entries).items():
        if count > 1:
            raise FormatError(field, f"{name!r} is listed {count} times")
    end = 0
    for entry in sorted(entries, key=lambda entry: (entry.start, entry.nbytes)):
        if entry.start != end:
            problem = "leaves a gap" if entry.start > end else "overlaps another"
            raise FormatError(field, f"{entry.name!r} {problem}: its global_off is {entry.start}, not {end}")
        end += padded(entry.nbytes)
    if end != total:
        raise FormatError(field, f"they end at {end}, but total_bytes is {total}")


def _check_banks(index, tensors):
    """An expert bank is one tensor with the rows of all layers, or one tensor for each layer."""
    flat, layers_of = {}, defaultdict(set)
    for tensor in tensors:
        if tensor.kind == "experts_bank":
            if match := re.fullmatch(r"(.+)#L(\d{5})", tensor.name):
                layers_of[match[1]].add(int(match[2]))
            else:
                flat[tensor.name] = tensor
    stated = "expert_bank_num_layers"
    count = index.integer(stated) if index.members.get(stated) is not None else 0
    for name, layers in layers_of.items():
        if name in flat:
            raise FormatError(f"bank {name!r}", "is stored both flat and per layer")
        for layer in sorted(layers ^ set(range(count or len(layers)))):
            problem = f"is past the {count} layers of {stated}" if layer in layers else "is absent"
            raise FormatError(f"tensor '{name}#L{layer:05d}'", problem)
    for name, tensor in flat.items():
        if count and (not tensor.shape or tensor.shape[0] % count):
            raise FormatError(f"bank {name!r}", f"the rows of shape {tensor.shape} do not divide into {count} layers")


def _check_file(shard):
    try:
        status = shard.path.stat()  # follows links, as in a hub cache
    except OSError as error:
        raise FormatError(shard.name, f"cannot be opened ({error.strerror})") from error
    if not stat.S_ISREG(status.st_mode):
        raise FormatError(shard.name, "is not a file")
    if status.st_size != shard.nbytes:
        raise FormatError(shard.name, f"has {status.st_size} bytes, but its nbytes is {shard.nbytes}")
