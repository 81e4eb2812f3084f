"""Checking an ONNX model: that its protobuf is whole, and that each stored tensor has all its data."""

import math
import posixpath
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import BinaryIO, NamedTuple

from .errors import MalformedCheckpoint, shortened, shown
from .files import CUT_SHORT, is_inside_folder, opened

_VARINT, _BYTES = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}
_IR_VERSION, _GRAPH, _OPSET = 1, 7, 8
# ONNX has fewer than 30 of either; this leaves room for those to come.
_NEWEST_IR_VERSION = _NEWEST_DATA_TYPE = 99
# For each message on the way to a tensor, the fields that lead on.
_PATHS = {
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph"},
}
_DIMS, _DATA_TYPE, _NAME, _RAW_DATA, _EXTERNAL_DATA, _DATA_LOCATION = 1, 2, 8, 9, 13, 14
_LISTS = {4: "float_data", 5: "int32_data", 6: "string_data", 7: "int64_data", 10: "double_data", 11: "uint64_data"}
_FLOAT_LISTS = {1: 4, 11: 10}  # by data type, the lists whose bytes are those of the raw data
# The bits of an element, by data type. Strings and newer types have no entry.
_BITS = {
    **{1: 32, 2: 8, 3: 8, 4: 16, 5: 16, 6: 32, 7: 64, 9: 8, 10: 16, 11: 64, 12: 32, 13: 64, 14: 64, 15: 128, 16: 16},
    **{17: 8, 18: 8, 19: 8, 20: 8, 21: 4, 22: 4, 23: 4, 24: 8},
}
_TEXT_LIMIT = 4096
_RANK_LIMIT = 64


class _Field(NamedTuple):
    number: int
    value: int | None  # of a varint
    start: int  # where any other value lies
    end: int


def check_onnx(root: Path, name: str, stream: BinaryIO, size: int) -> list[str]:
    """Check the model ``name`` in ``root``, which is open as ``stream``. Returns the files of its external data."""
    model = _Model(root, name, stream)
    fields = {field.number: field for field in model.fields(0, size)}
    for number, word in {_IR_VERSION: "ir_version", _GRAPH: "graph", _OPSET: "opset_import"}.items():
        # Operator sets came with version 3.
        if number not in fields and (number != _OPSET or (fields[_IR_VERSION].value or 0) >= 3):
            raise MalformedCheckpoint(f"{name} has no {word}; it is no ONNX model, or {CUT_SHORT}")
    if (fields[_IR_VERSION].value or 0) > _NEWEST_IR_VERSION:
        raise MalformedCheckpoint(f"{name}: ir_version is {fields[_IR_VERSION].value}, which is no version of ONNX")
    pending = [("graph", fields[_GRAPH])]
    while pending:
        kind, message = pending.pop()
        names: set[str] = set()
        for field in model.fields(message.start, message.end):
            inner = _PATHS[kind].get(field.number)
            if inner == "tensor":
                tensor = model.check_tensor(field)
                if kind == "graph" and tensor in names:
                    raise MalformedCheckpoint(f"{name}: two initializers have the name {shortened(tensor)}")
                names.add(tensor)
            elif inner:
                pending.append((inner, field))
    return list(model.data_sizes)


class _Model:
    """An open model, whose messages are read where they lie."""

    def __init__(self, root: Path, name: str, stream: BinaryIO) -> None:
        self._root, self._name, self._stream = root, name, stream
        self.data_sizes: dict[str, int] = {}

    def fields(self, position: int, end: int) -> Iterator[_Field]:
        """The fields of the message that lies between the two positions."""
        while position < end:
            tag, start = self._varint(position)
            kind, value = tag & 7, None
            if kind == _VARINT:
                value, start = self._varint(start)
                position = start
            elif kind == _BYTES:
                length, start = self._varint(start)
                position = start + length
            elif kind in _FIXED_SIZES:
                position = start + _FIXED_SIZES[kind]
            if not tag >> 3 or kind not in (_VARINT, _BYTES, *_FIXED_SIZES):
                raise MalformedCheckpoint(f"{self._name} is no ONNX model: there is no field before byte {start}")
            if position > end:
                raise MalformedCheckpoint(f"{self._name}: a field reaches byte {position} of {end}; {CUT_SHORT}")
            yield _Field(tag >> 3, value, start, position)

    def _varint(self, position: int) -> tuple[int, int]:
        """A number, and the position after it."""
        self._stream.seek(position)
        value = 0
        for count, byte in enumerate(self._stream.read(10)):
            value |= (byte & 0x7F) << 7 * count
            if byte < 0x80:
                return value, position + count + 1
        raise MalformedCheckpoint(f"{self._name}: the number at byte {position} has no end; {CUT_SHORT}")

    def _text(self, field: _Field | None) -> str:
        if field is None:
            return ""
        self._stream.seek(field.start)
        return self._stream.read(min(field.end - field.start, _TEXT_LIMIT)).decode(errors="surrogateescape")

    def _numbers(self, field: _Field) -> Iterator[int]:
        """One number, or those of a packed list."""
        if field.value is not None:
            yield field.value
        position = field.start
        while position < min(field.end, field.start + _TEXT_LIMIT):
            number, position = self._varint(position)
            yield number

    def check_tensor(self, message: _Field) -> str:
        """Check a TensorProto, and return its name."""
        last: dict[int, _Field] = {}
        stored: dict[int, int] = {}  # the bytes that each field has in all
        dims: list[int] = []
        keys: dict[str, str] = {}
        for field in self.fields(message.start, message.end):
            last[field.number] = field
            stored[field.number] = stored.get(field.number, 0) + field.end - field.start
            if field.number == _DIMS and len(dims) <= _RANK_LIMIT:
                dims += self._numbers(field)
            elif field.number == _EXTERNAL_DATA:
                pair = {each.number: each for each in self.fields(field.start, field.end)}
                keys[self._text(pair.get(1))] = self._text(pair.get(2))
        name = self._text(last.get(_NAME))
        place = f"{self._name}: {shortened(name) or 'a constant'}"
        data_type = (last[_DATA_TYPE].value or 0) if _DATA_TYPE in last else 0
        if not 0 < data_type <= _NEWEST_DATA_TYPE:
            raise MalformedCheckpoint(f"{place} has the data_type {data_type}, which is no type")
        count = math.prod(dims)
        if max(count, *dims, 0) >= 2**63:
            raise MalformedCheckpoint(f"{place} has dims that are negative, or whose product overflows 64 bits")
        nbytes = -(-count * _BITS[data_type] // 8) if data_type in _BITS else None
        if _DATA_LOCATION in last and last[_DATA_LOCATION].value == 1:
            self._check_external(keys, nbytes, place)
        else:
            _check_own_data(stored, data_type, nbytes, place)
        return name

    def _check_external(self, keys: dict[str, str], nbytes: int | None, place: str) -> None:
        location = keys.get("location", "")
        if not is_inside_folder(location):
            raise MalformedCheckpoint(f"{place} has the location {shown(location)}, which is no file inside its folder")
        for key in ("offset", "length"):
            if key in keys and not (keys[key].isdecimal() and len(keys[key]) < 20):
                raise MalformedCheckpoint(f"{place} has the {key} {shown(keys[key])}, which is no count of bytes")
        length = int(keys.get("length", 0)) or nbytes or 0
        if nbytes not in (None, length):
            raise MalformedCheckpoint(f"{place} has the length {length}, but its type and dims take {nbytes} bytes")
        file = posixpath.normpath(posixpath.join(posixpath.dirname(self._name), *PureWindowsPath(location).parts))
        if not length:
            return
        if file not in self.data_sizes:
            try:
                with opened(self._root, file) as (_, size):
                    self.data_sizes[file] = size
            except MalformedCheckpoint as error:
                message = f"{place} has its data at the location {shown(location)}, but {shortened(str(error))}"
                raise MalformedCheckpoint(message, is_absent=error.is_absent) from None
        end = int(keys.get("offset", 0)) + length
        if end > self.data_sizes[file]:
            raise MalformedCheckpoint(
                f"{place} ends at byte {end} of {file} by its offset and length, "
                f"but that file has {self.data_sizes[file]}; {CUT_SHORT}"
            )


def _check_own_data(stored: dict[int, int], data_type: int, nbytes: int | None, place: str) -> None:
    """Check a tensor whose values are in the model's file. A list of integers cannot be counted without reading it."""
    lists = [number for number in _LISTS if number in stored]
    if lists and stored.get(_RAW_DATA):
        raise MalformedCheckpoint(f"{place} has values both in raw_data and in {_LISTS[lists[0]]}")
    number = lists[0] if lists else _RAW_DATA
    found = stored.get(number, 0)
    if number in (_RAW_DATA, _FLOAT_LISTS.get(data_type)) and nbytes not in (None, found):
        field = _LISTS.get(number, "raw_data")
        raise MalformedCheckpoint(f"{place} has {found} bytes in {field}, but its type and dims take {nbytes}")
