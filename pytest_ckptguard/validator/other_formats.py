"""Files whose tensors the validator cannot list: it finds only what a failed download or copy has done to them."""

import math
import re
from pathlib import Path
from typing import BinaryIO

from .errors import MalformedCheckpoint
from .files import CUT_SHORT, HEAD_SIZE, format_by_content, opened, refuse_zeros

_ZIP = b"PK\x03\x04"
_ZIP_END = b"PK\x05\x06"
_ZIP_END_SIZE = 22
_HDF5 = b"\x89HDF\r\n\x1a\n"
_NPY = b"\x93NUMPY"
_NPY_HEADER = re.compile(rb"\{'descr': '[<>|][biufc](\d\d?)', 'fortran_order': \w+, 'shape': \(([\d, ]*)\)")
_TAR_BLOCK = 512
_STEP_LIMIT = 10_000  # of the members of a tar, or the fields of an ONNX model, that are looked at
# Names that promise a header. Any other file, such as weights.bin, may be bare data.
_HAS_HEADER = re.compile(r"(\.(pth?|ckpt|np[yz]|h5|hdf5|keras|onnx|nemo|msgpack|tflite)|pytorch_model[^/]*\.bin)$")
# Names whose loaders take one format only.
_ONE_FORMAT = re.compile(r"(\.(np[yz]|h5|hdf5|keras|onnx|nemo)|pytorch_model[^/]*\.bin)$")


def check_other_file(root: Path, name: str, strict: bool = False) -> str | None:
    """Refuse an accident. Returns "safetensors" or "gguf" for such a file under another name, to be parsed."""
    with opened(root, name) as (stream, size):
        return check_other_stream(stream, size, name, strict)


def check_other_stream(stream: BinaryIO, size: int, name: str, strict: bool = False) -> str | None:
    """As ``check_other_file``, for a file of ``size`` bytes that is open at its start."""
    head = stream.read(HEAD_SIZE)
    found = format_by_content(head)
    has_header = bool(_HAS_HEADER.search(name))
    if found in ("safetensors", "gguf"):
        if _ONE_FORMAT.search(name) or (strict and has_header):
            raise MalformedCheckpoint(f"{name} is a {found} file, which is not the format that its name stands for")
        return found
    if has_header:
        refuse_zeros(name, head)
        if any(magic.startswith(head) for magic in (_ZIP, _HDF5, _NPY)):
            raise MalformedCheckpoint(f"{name} has only {size} bytes; {CUT_SHORT}")
    if found == "zip":
        _check_zip(stream, size, name)
        return None
    needed = _stated_size(stream, size, name, head)
    if needed > size:
        raise MalformedCheckpoint(f"{name} reaches byte {needed} by its own header, but it has {size}; {CUT_SHORT}")
    return None


def _check_zip(stream: BinaryIO, size: int, name: str) -> None:
    stream.seek(max(size - _ZIP_END_SIZE - 2**16, 0))  # a comment of up to 64 KiB may follow the last record
    tail = stream.read(_ZIP_END_SIZE + 2**16)
    if not 0 <= tail.find(_ZIP_END) <= len(tail) - _ZIP_END_SIZE:
        raise MalformedCheckpoint(f"{name} is a zip archive that lacks the directory at its end; {CUT_SHORT}")


def _stated_size(stream: BinaryIO, size: int, name: str, head: bytes) -> int:
    """The least size that the file's own structure demands; 0 where that is not known."""
    if head.startswith(_HDF5):
        return _hdf5_size(head)
    if head.startswith(_NPY):
        return _npy_size(head)
    if head[257:262] == b"ustar":
        return _tar_size(stream, size)
    if name.endswith(".onnx") and head.startswith(b"\x08"):  # the first field, ir_version
        return _protobuf_size(stream, size)
    return 0


def _hdf5_size(head: bytes) -> int:
    """The superblock's third address is the end of the file."""
    if len(head) < 64:
        return 64
    version = head[8]
    if version > 3:
        return 0
    width, first = (head[13], 24 + 4 * version) if version < 2 else (head[9], 12)
    return int.from_bytes(head[first + 2 * width : first + 3 * width], "little") if width <= 8 else 0


def _npy_size(head: bytes) -> int:
    start = 10 if head[6:7] == b"\x01" else 12
    header_end = start + int.from_bytes(head[8:start], "little")
    match = _NPY_HEADER.match(head, start)
    if not match:
        return header_end
    return header_end + int(match[1]) * math.prod(int(size) for size in re.findall(rb"\d+", match[2]))


def _tar_size(stream: BinaryIO, size: int) -> int:
    end = 0
    for _ in range(_STEP_LIMIT):
        start = end + -end % _TAR_BLOCK
        if start >= size:
            break
        stream.seek(start)
        block = stream.read(_TAR_BLOCK)
        if any(block) and len(block) < _TAR_BLOCK:
            return start + _TAR_BLOCK
        digits = re.fullmatch(rb" *([0-7]+)[ \0]*", block[124:136])
        if block[257:262] != b"ustar" or not digits:  # the end, or a member of over 8 GiB
            break
        is_link_or_folder = block[156:157] in b"123456"
        end = start + _TAR_BLOCK + (0 if is_link_or_folder else int(digits[1], 8))
    return end


def _protobuf_size(stream: BinaryIO, size: int) -> int:
    """Steps over the top fields, each of which is a number, or a length and as many bytes."""
    end = 0
    for _ in range(_STEP_LIMIT):
        if end >= size:
            break
        stream.seek(end)
        tag, tag_size = _varint(stream)
        if tag & 7 not in (0, 2):
            return 0
        value, value_size = _varint(stream)
        end += tag_size + value_size + (value if tag & 7 == 2 else 0)
    return end


def _varint(stream: BinaryIO) -> tuple[int, int]:
    """A number and its count of bytes. Past the end of the file, a zero byte stands in."""
    value = 0
    for count in range(10):
        byte = int.from_bytes(stream.read(1), "little")
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            break
    return value, count + 1
