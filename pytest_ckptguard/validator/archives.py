"""Finding the members of a zip or tar archive, without unpacking it."""

import gzip
import struct
import tarfile
import zipfile
import zlib
from typing import BinaryIO

from .errors import MalformedCheckpoint, shortened, shown
from .files import CUT_SHORT, HEAD_SIZE, HEADER_LIMIT, ZIP, BoundedStream, PastLimit, refuse_stand_in

GZIP = b"\x1f\x8b\x08"
ZIP_END = b"PK\x05\x06"
_ZIP_END_SIZE = 22
_ZIP_TAIL = _ZIP_END_SIZE + 2**16  # a comment of up to 64 KiB may follow the last record
_LOCAL_HEADER = struct.Struct("<4s22xHH")
_MEMBER_LIMIT = 10_000  # of the members of a tar that are looked at
_UNPACK_LIMIT = 64 << 20  # a larger gzip file is unpacked only if its end looks wrong
_NEMO_WEIGHTS = "model_weights"


class Zip:
    """A zip archive whose directory is sound."""

    def __init__(self, stream: BinaryIO, size: int, name: str) -> None:
        self._stream, self._size, self._name = stream, size, name
        _require_zip_end(stream, size, name)
        try:
            with zipfile.ZipFile(BoundedStream(stream, size, allow_short=True)) as archive:
                self.members: dict[str, zipfile.ZipInfo] = {member.filename: member for member in archive.infolist()}
        except PastLimit:
            raise MalformedCheckpoint(f"{name}: its directory is past the limit, {HEADER_LIMIT}") from None
        except (zipfile.BadZipFile, ValueError, NotImplementedError, OverflowError, struct.error, Warning) as error:
            raise MalformedCheckpoint(f"{name}: the zip directory is damaged: {shortened(str(error))}") from None

    def offset(self, member: str) -> int:
        """Where the member's bytes begin in the file. Refuses one that is not where the directory says."""
        entry = self.members[member]
        if 0 <= entry.header_offset <= self._size - _LOCAL_HEADER.size:
            self._stream.seek(entry.header_offset)
            magic, name_size, extra_size = _LOCAL_HEADER.unpack(self._stream.read(_LOCAL_HEADER.size))
            start: int = entry.header_offset + _LOCAL_HEADER.size + name_size + extra_size
            if magic == ZIP and start + entry.compress_size <= self._size:
                return start
        raise MalformedCheckpoint(
            f"{self._name}: {shortened(member)} is not at byte {entry.header_offset}, where the zip directory "
            "puts it; a part of the file is probably missing, or was never filled"
        )

    def read(self, member: str, most: int) -> bytes:
        """The start of a member. Its checksum is not compared, since PyTorch can be told to write none."""
        entry = self.members[member]
        self._stream.seek(self.offset(member))
        if entry.compress_type == zipfile.ZIP_STORED:
            return self._stream.read(min(most, entry.compress_size))
        try:
            packed = self._stream.read(min(most + HEAD_SIZE, entry.compress_size))
            return zlib.decompressobj(-zlib.MAX_WBITS).decompress(packed, most)
        except zlib.error as error:
            raise MalformedCheckpoint(f"{self._name}: {shortened(member)} cannot be unpacked: {error}") from None

    @property
    def is_readable(self) -> bool:
        """Whether every member is stored or deflated, as PyTorch and numpy write them."""
        methods = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
        return all(member.compress_type in methods for member in self.members.values())


def _require_zip_end(stream: BinaryIO, size: int, name: str) -> None:
    stream.seek(max(size - _ZIP_TAIL, 0))
    tail = stream.read(_ZIP_TAIL)
    if not 0 <= tail.find(ZIP_END) <= len(tail) - _ZIP_END_SIZE:
        raise MalformedCheckpoint(f"{name} is a zip archive that lacks the directory at its end; {CUT_SHORT}")


def is_tar(head: bytes) -> bool:
    """Whether a file that begins with ``head`` is a tar archive."""
    return head[257:262] == b"ustar"


def check_gzip(stream: BinaryIO, size: int, name: str) -> None:
    """Refuse a gzip file that is cut, which only unpacking all of it can prove."""
    stream.seek(max(size - 4, 0))
    unpacked_size = int.from_bytes(stream.read(4), "little")
    if size > _UNPACK_LIMIT and unpacked_size and not unpacked_size % tarfile.BLOCKSIZE:
        return  # it ends as a packed tar does, which one cut in 512 does by chance
    stream.seek(0)
    try:
        with gzip.GzipFile(fileobj=stream, mode="rb") as unpacked:
            head = unpacked.read(HEAD_SIZE)
            total = len(head)
            while chunk := unpacked.read(1 << 18):
                total += len(chunk)
            if is_tar(head) and size <= _UNPACK_LIMIT:
                check_tar(unpacked, total, name)  # type: ignore[arg-type]
    except EOFError:
        raise MalformedCheckpoint(f"{name} is a gzip file that lacks its end; {CUT_SHORT}") from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise MalformedCheckpoint(
            f"{name} is a gzip file that is damaged, by its checksum or its data: {error}"
        ) from None


def check_tar(stream: BinaryIO, size: int, name: str) -> None:
    """Refuse a tar archive that is cut or damaged, and a .nemo file whose weights are."""
    members = _tar_members(stream, size, name)
    if members is None or not name.endswith(".nemo"):
        return
    weights = [member for member in members if _NEMO_WEIGHTS in member.name and not member.isdir()]
    if not weights and any(member.name.endswith("model_config.yaml") for member in members):
        raise MalformedCheckpoint(f"{name} holds no file of weights, such as {_NEMO_WEIGHTS}.ckpt", is_absent=True)
    file = next(
        (each for each in weights if each.isfile() and f"/{each.name}".endswith(f"/{_NEMO_WEIGHTS}.ckpt")), None
    )
    if file:
        stream.seek(file.offset_data)
        head = stream.read(min(HEAD_SIZE, file.size))
        place = f"{name}: {shortened(file.name)}"
        refuse_stand_in(place, head)
        if head.startswith(ZIP):
            _require_zip_end(stream, file.offset_data + file.size, place)


def _tar_members(stream: BinaryIO, size: int, name: str) -> list[tarfile.TarInfo] | None:
    """None for an archive with too many members, or too long names, to look at."""
    members: list[tarfile.TarInfo] = []
    stream.seek(0)
    try:
        with tarfile.TarFile(fileobj=BoundedStream(stream, size, HEADER_LIMIT // 10, allow_short=True)) as archive:  # type: ignore[arg-type]
            for member in archive:
                members.append(member)
                if member.isfile() and not member.issparse() and not 0 <= member.size <= size - member.offset_data:
                    raise MalformedCheckpoint(
                        f"{name}: {shortened(member.name)} ends at byte {shown(member.offset_data + member.size)}, "
                        f"but the archive has {size}; {CUT_SHORT}"
                    )
                if len(members) > _MEMBER_LIMIT:
                    return None
            end = archive.offset
    except PastLimit:
        return None
    except MalformedCheckpoint:
        raise
    except (tarfile.TarError, ValueError, OverflowError, IndexError, RecursionError) as error:
        raise MalformedCheckpoint(f"{name} is a tar archive that is damaged or cut: {shortened(str(error))}") from None
    # tarfile takes a header that is cut or has a wrong checksum for the end, which a block of zeros marks.
    stream.seek(min(max(end, 0), size))
    if any(stream.read(tarfile.BLOCKSIZE)):
        raise MalformedCheckpoint(f"{name}: the tar header at byte {end} is cut, or does not match its checksum")
    return members
