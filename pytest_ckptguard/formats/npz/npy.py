"""A member of an .npz file: a magic, a version, a dict literal, then the data."""

import ast
from collections.abc import Iterator
from typing import Any

import numpy as np

from pytest_ckptguard.formats.archive import Member
from pytest_ckptguard.formats.content import CHUNK, chunks, first_bytes, read_all
from pytest_ckptguard.formats.json_text import is_count
from pytest_ckptguard.formats.tensor import Tensor

MAGIC = b"\x93NUMPY"
SUFFIX = ".npy"
_KEYS = {"descr", "fortran_order", "shape"}


def header_of(tensor: Tensor) -> dict[str, Any]:
    return {"descr": tensor.dtype.str, "fortran_order": False, "shape": tensor.shape}


def framed(header: object, version: int = 1, magic: bytes = MAGIC) -> bytes:
    width = 2 if version == 1 else 4
    text = repr(header).encode()
    text += b" " * (-(len(magic) + 2 + width + len(text) + 1) % 64) + b"\n"
    return magic + bytes([version, 0]) + len(text).to_bytes(width, "little") + text


def npy_member(name: str, tensor: Tensor, is_deflated: bool, header: bytes | None = None) -> Member:
    start = header or framed(header_of(tensor))

    def content() -> Iterator[bytes]:
        yield start
        yield from chunks(tensor.content())

    return Member(name + SUFFIX, len(start) + tensor.nbytes, content, is_deflated)


def read_npy(member: Member) -> Tensor | None:
    """None for an array of anything but numbers, which is never decoded. Raises ValueError with the cause."""
    start, header = _read_header(member)
    try:
        dtype = np.lib.format.descr_to_dtype(header["descr"])
    except TypeError:
        raise ValueError(f"its descr {header['descr']!r} is unknown") from None
    # numpy saves bfloat16 and most float8 kinds as void.
    if dtype.kind not in "biufcV" or dtype.names:
        return None
    shape, order = header["shape"], header["fortran_order"]

    def data() -> Iterator[bytes]:
        skip = start
        for chunk in chunks(member.content()):
            yield chunk[skip:]
            skip = max(skip - len(chunk), 0)

    def converted() -> bytes:
        array = np.frombuffer(read_all(data()), dtype).reshape(shape, order="F" if order else "C")
        return read_all(Tensor.of(array).content())

    is_swapped = dtype.byteorder == ">"
    tensor = Tensor(dtype.newbyteorder("=") if is_swapped else dtype, shape, converted if order or is_swapped else data)
    if tensor.nbytes != member.size - start:
        raise ValueError(f"its shape needs {tensor.nbytes} bytes, and it has {member.size - start}")
    return tensor


def is_big_endian(member: Member) -> bool:
    """Its ``Tensor`` is little-endian all the same, so an array that is written from that has another dtype."""
    return str(_read_header(member)[1]["descr"]).startswith(">")


def _read_header(member: Member) -> tuple[int, dict[str, Any]]:
    head = read_all(first_bytes(member.content(), CHUNK))
    if not head.startswith(MAGIC) or head[6:8] not in (b"\1\0", b"\2\0", b"\3\0"):
        raise ValueError(f"it begins with {head[:8]!r}, not with the magic and version of an array")
    begin = 10 if head[6] == 1 else 12
    end = begin + int.from_bytes(head[8:begin], "little")
    try:
        header = ast.literal_eval(head[begin:end].decode("utf-8" if head[6] == 3 else "latin-1"))
    except (SyntaxError, TypeError, RecursionError, MemoryError):
        header = None
    if not (isinstance(header, dict) and header.keys() == _KEYS and isinstance(header["fortran_order"], bool)):
        raise ValueError(f"its header must be a dict of {', '.join(sorted(_KEYS))}")
    if not (isinstance(header["shape"], tuple) and all(map(is_count, header["shape"]))):
        raise ValueError(f"its shape must be a tuple of sizes, not {header['shape']!r}")
    return end, header
