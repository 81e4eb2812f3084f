"""The parser of safetensors: a 64-bit header length, a JSON header, then the data with no gaps."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from operator import attrgetter
from pathlib import Path
from typing import Any, BinaryIO

from .errors import MalformedCheckpoint, shortened, shown
from .files import CUT_SHORT, HEAD_SIZE, HEADER_LIMIT, format_by_content, opened, refuse_zeros
from .info import TensorInfo
from .json_text import Json, may_repeat_keys, parse_object, refuse_repeats
from .tensor_table import TensorTable

METADATA = "__metadata__"
# For each of the format's codes, the name in ``TensorInfo.dtype`` and the bits of one element.
DTYPES = {
    "BOOL": ("bool", 8),
    **{f"U{bits}": (f"uint{bits}", bits) for bits in (8, 16, 32, 64)},
    **{f"I{bits}": (f"int{bits}", bits) for bits in (8, 16, 32, 64)},
    **{f"F{bits}": (f"float{bits}", bits) for bits in (16, 32, 64)},
    "BF16": ("bfloat16", 16),
    "C64": ("complex64", 64),
    "F8_E4M3": ("float8_e4m3fn", 8),
    "F8_E4M3FNUZ": ("float8_e4m3fnuz", 8),
    "F8_E5M2": ("float8_e5m2", 8),
    "F8_E5M2FNUZ": ("float8_e5m2fnuz", 8),
    "F8_E8M0": ("float8_e8m0fnu", 8),
    "F6_E2M3": ("F6_E2M3", 6),
    "F6_E3M2": ("F6_E3M2", 6),
    "F4": ("F4", 4),
}
_MAX_COUNT = 2**64 - 1
_new_tuple = tuple.__new__  # a named tuple's own constructor takes twice as long
# An entry as the format's library writes it: the name, the text of the dtype and the shape, and the two offsets.
_USUAL_ENTRY = re.compile(r'"([^"]*)": ?\{"dtype":([^]]{0,200})\], ?"data_offsets": ?\[([0-9]+), ?([0-9]+)\]\}')
_ESCAPED = bytes(range(32)) + b"\\"  # what a JSON string cannot hold as it is


@dataclass
class Header:
    """The header of one sound safetensors file."""

    text: str
    metadata: dict[str, str] | None
    tensors: Mapping[str, TensorInfo]  # in the order of their data
    data_start: int

    @cached_property
    def document(self) -> Json:
        """The JSON as it stands, in its own order."""
        return parse_object(self.text, "the header", unique_keys=False)


def read_safetensors(root: Path, name: str) -> Header:
    """Read and check the header of the file ``name`` in ``root``."""
    with opened(root, name) as (stream, size):
        return parse_safetensors(stream, size, name)


def parse_safetensors(stream: BinaryIO, size: int, name: str) -> Header:
    """Check the header of a file of ``size`` bytes, which is open at its start."""
    data = _header_bytes(stream, size, name)
    place = f"{name}: the header"
    try:
        text = data.decode()
    except UnicodeDecodeError as error:
        raise MalformedCheckpoint(f"{place} is not UTF-8: {error.reason} at byte {error.start}") from None
    data_start = 8 + len(data)
    usual = _usual_header(text, name, data_start, size)
    if usual:
        return usual
    document = parse_object(text, place, unique_keys=False)
    metadata = _metadata(document, name)
    tensors, data_end = _tensors(document, name, data_start)
    if data_end != size:  # writers list the tensors in the order of their data
        tensors = _in_data_order(tensors, name, data_start, size)
    # A tensor has five strings: its name, three keys and its dtype.
    strings = 5 * len(tensors) + (METADATA in document) + 2 * len(metadata or ())
    if may_repeat_keys(data, strings) or ("\\" in text and "\\ud" in text.lower()):
        _check_text(text, place)
    return Header(text, metadata, tensors, data_start)


def _usual_header(text: str, file: str, data_start: int, size: int) -> Header | None:
    """Read a sound header that is written as the format's library writes it. Returns None for any other.

    Parsing the JSON makes three containers for each tensor, which the garbage collector then has to visit. This reads
    the entries as columns of strings, and checks each distinct dtype and shape once.
    """
    pieces = _USUAL_ENTRY.split(text)
    between, names, kinds, begins, ends = (pieces[column::5] for column in range(5))
    letters = "".join(names).encode()
    if not names or not {",", ", "}.issuperset(between[1:-1]) or letters.translate(None, _ESCAPED) != letters:
        return None
    rest = f'{between[0]}"":0{between[-1]}'  # the header with one placeholder for all its entries
    try:
        document = parse_object(rest, file)
        metadata = _metadata(document, file)
        described = {kind: _usual_kind(kind, file, data_start) for kind in set(kinds)}
    except (KeyError, TypeError, ValueError):
        return None
    if document.keys() - {METADATA} != {""} or document[""] != 0 or "\\ud" in rest.lower():
        return None
    alike = [*map(described.__getitem__, kinds)]
    positions = [*map(repr, accumulate(map(attrgetter("nbytes"), alike), initial=0))]
    if begins != positions[:-1] or ends != positions[1:] or data_start + int(ends[-1]) != size:
        return None
    outlines = dict(zip(names, alike, strict=True))
    if len(outlines) < len(names) or METADATA in outlines:
        return None
    return Header(text, metadata, TensorTable(outlines), data_start)


def _usual_kind(text: str, file: str, data_start: int) -> TensorInfo:
    """The outline of a tensor, from text such as ``"F32","shape":[2,3``."""
    entry = parse_object(f'{{"dtype":{text}]}}', "an entry")
    dtype, bits = DTYPES[entry["dtype"]]
    length, odd_bits = divmod(_element_count(entry["shape"]) * bits, 8)
    if odd_bits or len(entry) != 2:
        raise ValueError("the entry is not a usual one")
    return TensorInfo(file, dtype, tuple(entry["shape"]), data_start, length)


def _header_bytes(stream: BinaryIO, size: int, name: str) -> bytes:
    head = stream.read(HEAD_SIZE)
    if size < 8:
        raise MalformedCheckpoint(f"{name} has {size} bytes, and the length of a header alone takes 8; {CUT_SHORT}")
    refuse_zeros(name, head)
    length = int.from_bytes(head[:8], "little")
    if length > HEADER_LIMIT:
        other = format_by_content(head)
        cause = f"it is a {other} file under this name" if other else "it is probably not a safetensors file"
        raise MalformedCheckpoint(f"{name}: the header's length is {length}, and the limit is {HEADER_LIMIT}; {cause}")
    if 8 + length > size:
        raise MalformedCheckpoint(f"{name}: the header ends at byte {8 + length}, but the file has {size}; {CUT_SHORT}")
    if not length:
        raise MalformedCheckpoint(f"{name}: the header's length is 0, and the shortest header has 2 bytes")
    stream.seek(8)
    return stream.read(length)


def _check_text(text: str, place: str) -> None:
    """Refuse what Python's parser lets through and the format's own does not."""
    document = parse_object(text, place, object_pairs_hook=_refuse_other_repeats, parse_constant=_refuse_constant)
    try:
        json.dumps(document, ensure_ascii=False).encode()
    except UnicodeEncodeError as error:
        near = error.object[max(error.start - 40, 0) : error.end + 40]
        raise MalformedCheckpoint(f"{place} has a lone surrogate, which is not UTF-8, in {shortened(near)}") from None
    except RecursionError:
        raise MalformedCheckpoint(f"{place} is JSON that is nested too deeply to be read") from None


def _refuse_other_repeats(pairs: list[tuple[str, Any]]) -> Json:
    """The format's library takes a tensor whose very entry is there twice, and a key of the metadata that is."""
    members = dict(pairs)
    if len(members) == len(pairs) or all(isinstance(value, str) for _, value in pairs):
        return members
    entries = {(key, repr(value)): value for key, value in pairs if isinstance(value, dict) and key != METADATA}
    others = [(key, value) for key, value in pairs if not isinstance(value, dict) or key == METADATA]
    return refuse_repeats([*others, *((key, value) for (key, _), value in entries.items())])


def _refuse_constant(word: str) -> None:
    raise ValueError(f"{word} is not JSON")


def _metadata(document: Json, file: str) -> dict[str, str] | None:
    metadata = document.get(METADATA)
    if metadata is None:
        return None
    if not isinstance(metadata, dict):
        raise MalformedCheckpoint(f"{file}: {METADATA} must be an object, not {shown(metadata)}")
    for key, value in metadata.items():
        if not isinstance(value, str):
            raise MalformedCheckpoint(f"{file}: {shown(key)} in {METADATA} must be a string, not {shown(value)}")
    return metadata


def _tensors(document: Json, file: str, data_start: int) -> tuple[dict[str, TensorInfo], int | None]:
    """Return the tensors, and where their data ends if it follows their order with no gap.

    This loop must be quick. So it only finds a fault, which ``_entry_fault`` describes, and it counts
    the elements of each shape once. A shape with a float, or with a size that a boolean equals, is always counted.
    """
    tensors = {}
    shapes: dict[tuple[int, ...], tuple[tuple[int, ...], int]] = {}
    position, is_in_order = 0, True
    for name, entry in document.items():
        if name == METADATA:
            continue
        try:
            dtype, bits = DTYPES[entry["dtype"]]
            sizes = entry["shape"]
            begin, end = entry["data_offsets"]
            counted = shapes.get(tuple(sizes))
            if counted is None or type(sum(sizes)) is not int:
                counted = tuple(sizes), _element_count(sizes)
                if min(sizes, default=2) > 1:
                    shapes[counted[0]] = counted
            shape, count = counted
            is_sound = type(sizes) is list and type(begin) is int and type(end) is int and begin >= 0
            is_sound = is_sound and count * bits == (end - begin) * 8
        except (KeyError, TypeError, ValueError, OverflowError):
            is_sound = False
        if not is_sound:
            raise MalformedCheckpoint(f"{file}: {shortened(name)} {_entry_fault(entry)}")
        if begin != position:
            is_in_order = False
        position = end
        tensors[name] = _new_tuple(TensorInfo, (file, dtype, shape, data_start + begin, end - begin))
    return tensors, data_start + position if is_in_order else None


def _element_count(shape: list[Any]) -> int:
    count = 1
    for size in shape:
        if type(size) is not int or not 0 <= size <= _MAX_COUNT:
            raise ValueError(f"in which {shown(size)} is not a size")
        count *= size
        if count > _MAX_COUNT:
            raise ValueError("whose count of elements overflows 64 bits")
    return count


def _entry_fault(entry: Any) -> str:
    """What is wrong with a tensor's entry, in words that follow its name."""
    if not isinstance(entry, dict):
        return f"must be an object with a dtype, a shape and data_offsets, not {shown(entry)}"
    for field in ("dtype", "shape", "data_offsets"):
        if field not in entry:
            return f"has no {field}"
    code, shape, offsets = entry["dtype"], entry["shape"], entry["data_offsets"]
    if not isinstance(code, str) or code not in DTYPES:
        return f"has the dtype {shown(code)}, which is none of {', '.join(DTYPES)}"
    if not isinstance(shape, list):
        return f"has the shape {shown(shape)}, which is not a list of sizes"
    try:
        bits = _element_count(shape) * DTYPES[code][1]
    except ValueError as error:
        return f"has the shape {shown(shape)}, {error}"
    if not (isinstance(offsets, list) and len(offsets) == 2 and all(type(at) is int and at >= 0 for at in offsets)):
        return f"has the data_offsets {shown(offsets)}, which are not two positions in the data"
    if offsets[0] > offsets[1]:
        return f"has the data_offsets {shown(offsets)}, which end before they begin"
    if bits % 8:
        return f"is {code} of shape {shown(shape)}, whose {bits} bits are not whole bytes"
    return (
        f"is {code} of shape {shown(shape)}, which takes {bits // 8} bytes, "
        f"but its data_offsets {shown(offsets)} hold {shown(offsets[1] - offsets[0])}"
    )


def _in_data_order(tensors: dict[str, TensorInfo], file: str, data_start: int, size: int) -> dict[str, TensorInfo]:
    """The tensors in the order of their data, which must fill the rest of the file exactly."""
    tensors = dict(sorted(tensors.items(), key=lambda item: (item[1].offset, item[1].nbytes)))
    fault = _first_misplaced(tensors, data_start, size)
    if fault:
        raise MalformedCheckpoint(f"{file}: {fault}")
    return tensors


def _first_misplaced(tensors: dict[str, TensorInfo], data_start: int, size: int) -> str | None:
    position, previous = data_start, "the header"
    for name, tensor in tensors.items():
        if tensor.offset != position:
            problem = "they overlap" if tensor.offset < position else "there is a gap"
            return (
                f"the data_offsets of {shortened(name)} begin at {shown(tensor.offset - data_start)}, "
                f"but {shortened(previous)} ends at {position - data_start}, so {problem}"
            )
        position += tensor.nbytes
        previous = name
    if position > size:
        return f"the data of {shortened(previous)} ends at byte {position}, but the file has {size}; {CUT_SHORT}"
    if position < size:
        return f"the data ends at byte {position}, but the file has {size}; the format allows no trailing bytes"
    return None
