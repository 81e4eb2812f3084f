"""Reads and writes zip archives, which hold both .npz files and PyTorch checkpoints."""

import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, ClassVar, NamedTuple

from pytest_ckptguard.errors import CheckpointError
from pytest_ckptguard.formats.base import Edit, Extent, Format, Rule
from pytest_ckptguard.formats.content import CHUNK, Content, Span, chunks, first_bytes, spooled

SIGNATURE = b"PK\x03\x04"
_READ_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError, UnicodeError)
_LOCAL_HEADER_SIZE = 30


class Member(NamedTuple):
    """A file inside a zip archive. Its bytes are read only when ``content`` is called."""

    name: str
    size: int
    content: Callable[[], Content]
    is_deflated: bool = False
    has_bad_crc: bool = False  # its last byte is changed after the checksum is taken; it must not be deflated

    def holding(self, data: bytes) -> "Member":
        return self._replace(size=len(data), content=lambda: data)

    def cut_to(self, size: int) -> "Member":
        return self._replace(size=size, content=lambda: first_bytes(self.content(), size))

    def followed_by(self, data: bytes) -> "Member":
        def content() -> Iterator[bytes]:
            yield from chunks(self.content())
            yield data

        return self._replace(size=self.size + len(data), content=content)


class Archive(Format):
    """A format that is one zip file."""

    has_checksums: ClassVar[bool]

    def __init__(self, file: Path) -> None:
        super().__init__(file)
        try:
            with zipfile.ZipFile(file) as archive:
                listed, self.directory_start = archive.infolist(), archive.start_dir
                damaged = archive.testzip() if self.has_checksums else None
                if damaged:
                    raise CheckpointError(f"{file.name}: {damaged} does not match its checksum")
                end = file.stat().st_size - len(archive.comment)
        except _READ_ERRORS as error:
            raise CheckpointError(f"{file.name} is a cut or damaged zip archive ({error})") from None
        self.files = {file.name: Extent(_LOCAL_HEADER_SIZE, end)}
        self.members: dict[str, Member] = {}
        for info in listed:
            if info.filename in self.members:
                raise CheckpointError(f"{file.name} holds {info.filename} twice")
            if not info.is_dir():
                self.members[info.filename] = _member(file, info)


def member_names(file: Path, head: bytes) -> list[str]:
    """The names in a zip archive: only the first if it is cut, and none if the file is no archive."""
    if not head.startswith(SIGNATURE):
        return []
    try:
        with zipfile.ZipFile(file) as archive:
            return archive.namelist()
    except _READ_ERRORS:
        length = int.from_bytes(head[26:28], "little")
        return [head[_LOCAL_HEADER_SIZE : _LOCAL_HEADER_SIZE + length].decode(errors="replace")]


def zipped(members: Iterable[Member]) -> Iterator[bytes]:
    """The bytes of an archive with these members."""

    def write(file: IO[bytes]) -> None:
        with zipfile.ZipFile(file, "w") as archive, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Duplicate name")  # one of the faults
            for member in members:
                info = zipfile.ZipInfo(member.name)  # with a fixed date, so that a case is the same on every run
                info.file_size = member.size
                info.compress_type = zipfile.ZIP_DEFLATED if member.is_deflated else zipfile.ZIP_STORED
                with archive.open(info, "w") as stream:
                    stream.writelines(chunks(member.content()))
                if member.has_bad_crc:
                    file.seek(-1, 1)
                    flipped = file.read(1)[0] ^ 1
                    file.seek(-1, 1)
                    file.write(bytes([flipped]))

    return spooled(write)


def members_edit(stored: Archive, members: Sequence[Member], target: str = "", *names: str) -> Edit:
    """The edit that writes the archive again with these members."""
    return Edit(lambda _: {stored.file.name: zipped(members)}, target or stored.file.name, names=names)


def replaced(stored: Archive, name: str, *new: Member) -> list[Member]:
    """The members, with any number in the place of one."""
    return [each for member in stored.members.values() for each in (new if member.name == name else [member])]


def _no_directory(stored: Archive) -> Iterator[Edit]:
    content = Span(stored.file, 0, stored.directory_start)
    yield Edit(lambda _: {stored.file.name: content}, stored.file.name, names=("zip", "archive"))


NO_DIRECTORY = Rule("no-directory", "the archive is cut before its directory", _no_directory)


def _member(file: Path, info: zipfile.ZipInfo) -> Member:
    info.CRC = None  # type: ignore[assignment]  # checked at open, where the format has checksums

    def content() -> Iterator[bytes]:
        # Not through ZipFile, which would read the whole directory again for each member.
        with open(file, "rb") as stream:
            stream.seek(info.header_offset + 26)
            stream.seek(int.from_bytes(stream.read(2), "little") + int.from_bytes(stream.read(2), "little"), 1)
            with zipfile.ZipExtFile(stream, "r", info) as member:
                yield from iter(lambda: member.read(CHUNK), b"")

    return Member(info.filename, info.file_size, content, info.compress_type != zipfile.ZIP_STORED)
