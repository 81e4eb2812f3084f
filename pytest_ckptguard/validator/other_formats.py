"""Finding the cut in formats whose tensors are not listed: HDF5, MessagePack, TFLite, pickles and DCP."""

import posixpath
import struct
from pathlib import Path
from typing import BinaryIO

from .errors import MalformedCheckpoint, shown
from .files import CUT_SHORT, HEAD_SIZE, BoundedStream, PastEnd, PastLimit, is_inside_folder, opened, refuse_zeros
from .pickles import BadPickle, Built, read_pickle

HDF5 = b"\x89HDF\r\n\x1a\n"
_STEP_LIMIT = 1_000_000  # of the values of one file that are looked at
# For each MessagePack code from 0xC4 to 0xDF: the bytes of its count, what one counts for in bytes and in values, and
# the bytes that follow in any case.
_MSGPACK = (
    *((width, 1, 0, extra) for extra in (0, 1) for width in (1, 2, 4)),  # bytes and extensions
    *((0, 0, 0, size) for size in (4, 8, 1, 2, 4, 8, 1, 2, 4, 8, 2, 3, 5, 9, 17)),  # numbers and short extensions
    *((width, 1, 0, 0) for width in (1, 2, 4)),  # text
    *((width, 0, values, 0) for values in (1, 2) for width in (2, 4)),  # arrays and maps
)
_TFLITE_OPERATORS, _TFLITE_GRAPHS, _TFLITE_BUFFERS = 1, 2, 4


def require_size(name: str, size: int, needed: int) -> None:
    """Refuse a file that is shorter than its own header says."""
    if needed > size:
        raise MalformedCheckpoint(f"{name} reaches byte {needed} by its own header, but it has {size}; {CUT_SHORT}")


def hdf5_size(stream: BinaryIO, size: int) -> int | None:
    """The size that the superblock states, which may follow a user block. None if there is no superblock."""
    start = 0
    while start < size:
        stream.seek(start)
        block = stream.read(64)
        if block.startswith(HDF5):
            if len(block) < 64:
                return start + 64
            version = block[8]
            width, first = (block[13], 24 + 4 * version) if version < 2 else (block[9], 12)
            end = block[first + 2 * width : first + 3 * width]  # the third address
            return int.from_bytes(end, "little") if version <= 3 and width <= 8 else 0
        start = 2 * start or 512
    return None


def msgpack_size(stream: BinaryIO, size: int) -> int:
    """The least size that the first value needs."""
    position, pending = 0, 1
    for _ in range(_STEP_LIMIT):
        if not pending or position >= size:
            break
        stream.seek(position)
        code, *following = stream.read(5)
        position, pending = position + 1, pending - 1
        if 0x80 <= code < 0xA0:  # a short map or array
            pending += (code & 15) * (2 if code < 0x90 else 1)
        elif 0xA0 <= code < 0xC0:  # short text
            position += code & 31
        elif 0xC4 <= code < 0xE0:
            width, in_bytes, in_values, extra = _MSGPACK[code - 0xC4]
            count = int.from_bytes(following[:width], "big")
            position += width + count * in_bytes + extra
            pending += count * in_values
    return position + pending


def tflite_size(stream: BinaryIO, size: int) -> int:
    """The least size that the flatbuffer's operators, graphs and buffers need."""
    reached = 0

    def number(position: int, code: str = "I") -> int:
        nonlocal reached
        reached = max(reached, position + struct.calcsize(code))
        if position < 0 or reached > size:
            raise PastEnd
        stream.seek(position)
        return int(struct.unpack(f"<{code}", stream.read(struct.calcsize(code)))[0])

    def field(table: int, index: int) -> int:
        """Where a table's field lies; 0 if it is absent."""
        layout = table - number(table, "i")
        offset = number(layout + 4 + 2 * index, "H") if 4 + 2 * index < number(layout, "H") else 0
        return offset and table + offset

    def vector(table: int, index: int) -> tuple[int, int]:
        """Where the items begin, and their count."""
        position = field(table, index)
        start = position + number(position)
        return (start + 4, number(start)) if position else (0, 0)

    try:
        for index in (_TFLITE_OPERATORS, _TFLITE_GRAPHS, _TFLITE_BUFFERS):
            start, count = vector(number(0), index)
            for item in range(start, start + 4 * min(count, _STEP_LIMIT // 100), 4):
                table = item + number(item)
                number(table)
                if index == _TFLITE_BUFFERS:  # its data is a vector, or in a large model an offset and a size
                    outside = [number(at, "Q") for at in (field(table, 1), field(table, 2)) if at]
                    reached = max(sum(vector(table, 0)), sum(outside), reached)
    except PastEnd:
        pass
    return reached


def is_whole_pickle(stream: BinaryIO, size: int) -> bool:
    """Whether the file begins with a pickle that can be read to its end."""
    stream.seek(0)
    try:
        read_pickle(BoundedStream(stream, size))
    except (BadPickle, PastEnd, PastLimit):
        return False
    return True


def check_pickle(stream: BinaryIO, size: int, name: str) -> None:
    """Refuse a pickle that lacks its end. Other data may follow one, or lie inside it, as joblib's arrays do."""
    stream.seek(size - 1)
    if stream.read(1) == b".":
        return
    stream.seek(0)
    try:
        read_pickle(BoundedStream(stream, size))
    except PastEnd:
        raise MalformedCheckpoint(f"{name} is a pickle that lacks its end; {CUT_SHORT}") from None
    except (BadPickle, PastLimit):
        return


def check_dcp(root: Path, name: str, stream: BinaryIO, size: int) -> list[str]:
    """Check the sizes of the files that the metadata of torch.distributed.checkpoint lists, and return them."""
    try:
        metadata = read_pickle(BoundedStream(stream, size)).root
    except (BadPickle, PastEnd):
        raise MalformedCheckpoint(f"{name} is no whole pickle, as DCP's metadata is; {CUT_SHORT}") from None
    except PastLimit:
        return []
    places = _attributes(metadata).get("storage_data")
    if not _attributes(metadata):
        raise MalformedCheckpoint(f"{name} is a pickle, but not of the metadata of torch.distributed.checkpoint")
    ends: dict[str, int] = {}
    for place in places.items.values() if isinstance(places, Built) else ():
        match _attributes(place):
            case {"relative_path": str(path), "offset": int(offset), "length": int(length)} if offset + length < 2**63:
                ends[path] = max(ends.get(path, 0), offset + length)
    files = []
    for path, end in ends.items():
        if len(path) > 255 or not is_inside_folder(path):
            raise MalformedCheckpoint(f"{name} lists {shown(path)}, which is no file inside its folder")
        files.append(posixpath.join(posixpath.dirname(name), path))
        with opened(root, files[-1]) as (data, found):
            refuse_zeros(files[-1], data.read(HEAD_SIZE))
            if end > found:
                raise MalformedCheckpoint(
                    f"{files[-1]} has {found} bytes, but an offset and a length in {name} reach {end}; {CUT_SHORT}"
                )
    return files


def _attributes(value: object) -> dict[str, object]:
    return value.state.items if isinstance(value, Built) and isinstance(value.state, Built) else {}
