"""The parser of FTW v1: a JSON index, and headerless shards that are slices of one byte stream."""

import math
import re
from bisect import bisect_right
from pathlib import Path, PureWindowsPath
from typing import Any

from .errors import MalformedCheckpoint, shortened, shown
from .files import CUT_SHORT, file_size, opened
from .info import TensorInfo
from .json_text import Json, parse_object, read_json_bytes

TAG = "freetoken_weight"
INDEX_NAME = f"{TAG}.json"
ALIGN = 4096
MAX_INTEGER = 2**63 - 1
OFFSET = "global_off"
HEADER = {"format": TAG, "version": 1, "align": ALIGN}
TOP_FIELDS = {"shard_limit": int, "total_bytes": int, "shards": list, "tensors": list}
SHARD_FIELDS = {"file": str, OFFSET: int, "nbytes": int}
TENSOR_FIELDS = {"name": str, "kind": str, "dtype": str, "shape": list, OFFSET: int, "nbytes": int}
BANK_KIND = "experts_bank"
BANK_LAYERS = "expert_bank_num_layers"
# The bytes of one element, by each name that torch has for a dtype of plain values.
DTYPE_SIZES = {
    **{f"{sign}int{bits}": max(bits // 8, 1) for sign in ("", "u") for bits in (*range(1, 9), 16, 32, 64)},
    **{f"float8_{kind}": 1 for kind in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")},
    **dict.fromkeys(("bool", "float4_e2m1fn_x2", "bits8", "bits1x8", "bits2x4", "bits4x2"), 1),
    **dict.fromkeys(("float16", "bfloat16", "bits16", "half", "short"), 2),
    **dict.fromkeys(("float32", "complex32", "float", "int", "chalf"), 4),
    **dict.fromkeys(("float64", "complex64", "double", "long", "cfloat"), 8),
    **dict.fromkeys(("complex128", "cdouble"), 16),
}
_EXPECTED = {int: "an integer from 0 to 2^63-1", str: "a string", list: "a list"}
_LAYER_ENTRY = re.compile(r"(.+)#L([0-9]{5})")


def read_ftw(root: Path, name: str, strict: bool = False) -> Json:
    """Read and check the index ``name`` in ``root``, and the sizes of its shards. Returns the index as it stands."""
    index = parse_ftw(read_json_bytes(root, name, strict), name)
    for shard in index["shards"]:
        _check_shard_file(root, shard_path(name, shard), shard["nbytes"], name)
    return index


def parse_ftw(data: bytes, name: str) -> Json:
    """Check all that the index alone shows."""
    index = parse_object(data, name, parse_float=_finite, parse_constant=_finite)
    try:
        _check_header(index)
        for position, shard in enumerate(index["shards"]):
            _check_shard(shard, position, index)
        for position, tensor in enumerate(index["tensors"]):
            _check_tensor(tensor, position)
        _check_tiling(index, "shards", "file")
        _check_tiling(index, "tensors", "name")
        _check_shard_count(index)
        _check_banks(index)
    except MalformedCheckpoint as error:
        raise MalformedCheckpoint(f"{name}: {error}") from None
    return index


def shard_path(index_name: str, shard: Json) -> str:
    """The name of a shard's file, within the same root as the index."""
    folder, slash, _ = index_name.rpartition("/")
    return f"{folder}{slash}{shard['file']}"


def in_stream_order(entries: list[Json]) -> list[Json]:
    """Shards or tensors by their offsets, with an empty one before another that begins at the same place."""
    return sorted(entries, key=lambda entry: (entry[OFFSET], entry["nbytes"]))


def ftw_tensors(index: Json, name: str) -> dict[str, TensorInfo]:
    """The tensors of a sound index, each with the shard in which it begins."""
    shards = in_stream_order(index["shards"])
    starts = [shard[OFFSET] for shard in shards]
    tensors = {}
    for entry in index["tensors"]:
        shard = shards[bisect_right(starts, entry[OFFSET]) - 1]
        offset = entry[OFFSET] - shard[OFFSET]
        tensors[entry["name"]] = TensorInfo(
            shard_path(name, shard), entry["dtype"], tuple(entry["shape"]), offset, entry["nbytes"]
        )
    return tensors


def _finite(text: str) -> float:
    number = float(text)
    if not math.isfinite(number):
        raise ValueError(f"{shortened(text)} is not a finite number")
    return number


def _is_integer(value: Any) -> bool:
    return type(value) is int and 0 <= value <= MAX_INTEGER


def _check_fields(entry: Any, fields: dict[str, type], place: str) -> None:
    if not isinstance(entry, dict):
        raise MalformedCheckpoint(f"{place} must be an object, not {shown(entry)}")
    for key, kind in fields.items():
        if key not in entry:
            raise MalformedCheckpoint(f"{place} has no {key}")
        if not (_is_integer(entry[key]) if kind is int else isinstance(entry[key], kind)):
            raise MalformedCheckpoint(f"{key} of {place} must be {_EXPECTED[kind]}, not {shown(entry[key])}")
    for key, value in entry.items():
        if key not in fields:
            _check_metadata(value, f"{shown(key)} of {place}")


def _check_metadata(value: Any, place: str) -> None:
    pending = [value]
    while pending:
        value = pending.pop()
        if isinstance(value, dict):
            pending += value.values()
        elif isinstance(value, list):
            pending += value
        elif isinstance(value, int) and not -MAX_INTEGER - 1 <= value <= MAX_INTEGER:
            raise MalformedCheckpoint(f"{place} holds the integer {shown(value)}, which does not fit in 64 bits")


def _check_aligned(entry: Json, key: str, place: str) -> None:
    if entry[key] % ALIGN:
        raise MalformedCheckpoint(f"{key} of {place} is {entry[key]}, which is not a multiple of {ALIGN}")


def _check_header(index: Json) -> None:
    for key, expected in HEADER.items():
        if key not in index:
            raise MalformedCheckpoint(f"the index has no {key}, which must be {shown(expected)}")
        if type(index[key]) is not type(expected) or index[key] != expected:
            raise MalformedCheckpoint(f"{key} must be {shown(expected)}, not {shown(index[key])}")
    _check_fields(index, TOP_FIELDS, "the index")
    _check_aligned(index, "shard_limit", "the index")
    _check_aligned(index, "total_bytes", "the index")
    if not index["shard_limit"]:
        raise MalformedCheckpoint(f"shard_limit is 0, and must be at least {ALIGN}")


def _label(entry: Any, key: str, kind: str, position: int) -> str:
    """How a message names a shard or a tensor, which may lack even its name."""
    if isinstance(entry, dict) and isinstance(entry.get(key), str):
        return f"the {kind} {shown(entry[key])}"
    return f"{kind}s[{position}]"


def _check_shard(shard: Any, position: int, index: Json) -> None:
    place = _label(shard, "file", "shard", position)
    _check_fields(shard, SHARD_FIELDS, place)
    file = shard["file"]
    if file in ("", ".", "..") or re.search(r"[/\\\0\ud800-\udfff]", file) or PureWindowsPath(file).drive:
        raise MalformedCheckpoint(f"file of {place} must be the plain name of a file beside the index")
    _check_aligned(shard, OFFSET, place)
    _check_aligned(shard, "nbytes", place)
    if shard["nbytes"] > index["shard_limit"]:
        raise MalformedCheckpoint(f"nbytes of {place} is {shard['nbytes']}, but shard_limit is {index['shard_limit']}")
    if index["total_bytes"] and not shard["nbytes"]:
        raise MalformedCheckpoint(f"nbytes of {place} is 0, but a stream with data has no empty shard")


def _check_tensor(tensor: Any, position: int) -> None:
    place = _label(tensor, "name", "tensor", position)
    _check_fields(tensor, TENSOR_FIELDS, place)
    dtype, shape = tensor["dtype"], tensor["shape"]
    if dtype not in DTYPE_SIZES:
        raise MalformedCheckpoint(f"dtype of {place} is {shown(dtype)}, which is no dtype of torch")
    extent = DTYPE_SIZES[dtype]
    for size in shape:
        if not _is_integer(size):
            raise MalformedCheckpoint(f"shape of {place} is {shown(shape)}, in which {shown(size)} is not a size")
        extent *= size or 1  # an empty tensor has no bytes, but its strides must still fit
        if extent > MAX_INTEGER:
            raise MalformedCheckpoint(f"shape of {place} is {shown(shape)}, whose size overflows 63 bits")
    needed = extent if all(shape) else 0
    if tensor["nbytes"] != needed:
        raise MalformedCheckpoint(
            f"nbytes of {place} is {tensor['nbytes']}, but {dtype} of shape {shown(shape)} takes {needed}"
        )
    _check_aligned(tensor, OFFSET, place)


def _check_tiling(index: Json, key: str, label: str) -> None:
    """The shards, or the tensors with their padding, have different names and cover the stream exactly once."""
    seen = set()
    end, previous = 0, "the stream begins"
    for entry in in_stream_order(index[key]):
        name = shown(entry[label])
        if entry[label] in seen:
            raise MalformedCheckpoint(f"the {label} {name} is in {key} twice")
        if entry[OFFSET] != end:
            problem = "they overlap" if entry[OFFSET] < end else f"the {key} leave a gap"
            raise MalformedCheckpoint(f"{OFFSET} of {name} is {entry[OFFSET]}, but {previous} at {end}, so {problem}")
        seen.add(entry[label])
        end += entry["nbytes"] + -entry["nbytes"] % ALIGN
        previous = f"{name} ends"
    if end != index["total_bytes"]:
        last = f", where {previous}" if seen else ""
        raise MalformedCheckpoint(f"total_bytes is {index['total_bytes']}, but the {key} reach {end}{last}")


def _check_shard_count(index: Json) -> None:
    """A writer opens its first shard for its first tensor, and any other only when it has bytes for it."""
    expected = 1 if index["tensors"] else 0
    if not index["total_bytes"] and len(index["shards"]) != expected:
        raise MalformedCheckpoint(
            f"shards has {len(index['shards'])} entries, but {len(index['tensors'])} tensors with no data "
            f"need {expected}"
        )


def _check_banks(index: Json) -> None:
    """An expert bank is one tensor with the rows of all layers, or one tensor for each layer."""
    flat: dict[str, list[int]] = {}
    layers_of: dict[str, set[int]] = {}
    for tensor in index["tensors"]:
        # The scale vectors have the banks' kind, and are not divided among the layers.
        if tensor["kind"] == BANK_KIND and not tensor["name"].endswith("_alpha"):
            match = _LAYER_ENTRY.fullmatch(tensor["name"])
            if match:
                layers_of.setdefault(match[1], set()).add(int(match[2]))
            else:
                flat[tensor["name"]] = tensor["shape"]
    count = index.get(BANK_LAYERS)
    if (flat or layers_of) and count is not None and not _is_integer(count):
        raise MalformedCheckpoint(f"{BANK_LAYERS} must be {_EXPECTED[int]}, not {shown(count)}")
    for bank, layers in layers_of.items():
        if bank in flat:
            raise MalformedCheckpoint(f"the expert bank {shown(bank)} is stored both flat and per layer")
        expected = count or max(layers) + 1
        if len(layers) != expected or max(layers) >= expected:
            demand = f"{BANK_LAYERS} is {count}" if count else "they must count from 0 with no gap"
            raise MalformedCheckpoint(
                f"the expert bank {shown(bank)} has the layers {shown(sorted(layers))}, but {demand}"
            )
    for bank, shape in flat.items():
        if count and (not shape or shape[0] % count):
            raise MalformedCheckpoint(
                f"the expert bank {shown(bank)} has the shape {shown(shape)}, "
                f"but {BANK_LAYERS} is {count}, which must divide its rows"
            )


def _check_shard_file(root: Path, file: str, nbytes: int, index_name: str) -> None:
    """A shard is bare data, so only its size can be checked."""
    try:
        size = file_size(root, file)
    except MalformedCheckpoint as error:
        raise MalformedCheckpoint(f"{error}, and {index_name} lists it as a shard", is_absent=error.is_absent) from None
    if size != nbytes:
        with opened(root, file):  # it names a stand-in, which says more than the size does
            cause = f"; {CUT_SHORT}" if size < nbytes else ""
            raise MalformedCheckpoint(f"{file} has {size} bytes, but its nbytes is {nbytes} in {index_name}{cause}")
