"""The parser of numpy's .npy file, and of the .npz archive of such files."""

import ast
import math
import re
from collections.abc import Callable
from functools import partial

from .archives import Zip
from .errors import MalformedCheckpoint, shortened, shown
from .files import CUT_SHORT
from .info import TensorInfo

MAGIC = b"\x93NUMPY"
_SUFFIX = ".npy"
HEADER_LIMIT = 10_000  # numpy's own
_KEYS = {"descr": str | list, "fortran_order": bool, "shape": tuple}
_NUMBER = re.compile(r"[<>|=]?([biufc])([0-9]{1,9})")
_KINDS = {"b": "bool", "i": "int", "u": "uint", "f": "float", "c": "complex"}
# Python 2 wrote an L after a size. Any other letter there would draw a warning from Python's parser.
_LETTERED_SIZE = re.compile(r"(?<![\w<>|='\"])([0-9]+)[a-zA-Z]\w*")
_PLAIN_TEXT = re.compile(r"[\w\s<>|=,:'\"(){}\[\]-]*")  # with no escape, about which Python's parser would warn


def parse_npz(archive: Zip, name: str) -> dict[str, TensorInfo] | None:
    """Check every array. Returns them, or None if there is one that holds no plain numbers."""
    tensors = {}
    for member, entry in archive.members.items():
        if member.endswith(_SUFFIX):
            place = f"{name}: {shortened(member)}"
            array = parse_npy(partial(archive.read, member), entry.file_size, place)
            tensors[member.removesuffix(_SUFFIX)] = array and array._replace(
                file=name, offset=archive.offset(member) + array.offset
            )
    listed = {key: tensor for key, tensor in tensors.items() if tensor}
    return listed if len(listed) == len(archive.members) else None


def parse_npy(read_start: Callable[[int], bytes], size: int, place: str) -> TensorInfo | None:
    """Check an array of ``size`` bytes. ``read_start`` gives as many of its first bytes as it is asked for."""
    head = read_start(12)
    if not head.startswith(MAGIC):
        raise MalformedCheckpoint(f"{place} has the magic {head[:6]!r}, not {MAGIC!r}")
    if head[6:7] not in (b"", b"\1", b"\2", b"\3"):
        raise MalformedCheckpoint(f"{place} has the version {head[6]}, not 1, 2 or 3")
    text_start = 10 if head[6:7] == b"\1" else 12
    data_start = text_start + int.from_bytes(head[8:text_start], "little")
    if data_start > size:
        raise MalformedCheckpoint(f"{place}: the header ends at byte {data_start}, but there are {size}; {CUT_SHORT}")
    text = read_start(data_start)[text_start:].decode("latin-1") if data_start <= HEADER_LIMIT else "\\"
    if not _PLAIN_TEXT.fullmatch(text):
        return None
    descr, shape = _fields(text, place)
    number = _NUMBER.fullmatch(descr) if isinstance(descr, str) else None
    if not number:
        return None
    kind, width = _KINDS[number[1]], int(number[2])
    if width not in (1, 2, 4, 8, 12, 16, 24, 32):
        raise MalformedCheckpoint(f"{place} has the descr {shown(descr)}, which is no type")
    nbytes = width * math.prod(shape)
    if data_start + nbytes > size:
        raise MalformedCheckpoint(
            f"{place} has the shape {shown(shape)}, which takes {shown(nbytes)} bytes, "
            f"but {size - data_start} follow its header; {CUT_SHORT}"
        )
    return TensorInfo(place, kind if kind == "bool" else f"{kind}{8 * width}", shape, data_start, nbytes)


def _fields(text: str, place: str) -> tuple[object, tuple[int, ...]]:
    try:
        header = ast.literal_eval(_LETTERED_SIZE.sub(r"\1", text).strip())
    except (SyntaxError, ValueError, TypeError, MemoryError, RecursionError, Warning):
        header = None
    if not isinstance(header, dict):
        raise MalformedCheckpoint(f"{place}: the header is not a dict, but {shown(text.strip())}")
    for key in (*_KEYS, *header):
        if key not in _KEYS or key not in header or not isinstance(header[key], _KEYS[key]):
            raise MalformedCheckpoint(
                f"{place}: {shortened(str(key))} is absent, unknown or of a wrong type in the header"
            )
    if not all(type(size) is int and size >= 0 for size in header["shape"]):
        raise MalformedCheckpoint(f"{place} has the shape {shortened(str(header['shape']))}, which is no list of sizes")
    return header["descr"], header["shape"]
