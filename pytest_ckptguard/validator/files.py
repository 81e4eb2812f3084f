"""Opening a checkpoint's files, and naming what a failed download or copy has left in place of one."""

import codecs
import errno
import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath
from typing import BinaryIO

from .errors import MalformedCheckpoint

# The most that is read of a header or a JSON file. It is the limit of the safetensors format.
HEADER_LIMIT = 100_000_000
HEAD_SIZE = 512
ZIP = b"PK\x03\x04"
LFS_SIGNATURE = b"version https://git-lfs"
CUT_SHORT = "the file was probably cut short by a download or a copy that did not finish"
_PAGE_STARTS = (b"<!doctype html", b"<html", b"<head>")
_CONTROL_BYTE = re.compile(rb"[\x00-\x08\x0e-\x1f]")
# Other formats too begin with a length and JSON, so a word of safetensors' own must follow.
_SAFETENSORS_START = re.compile(rb'\s*\{.*"(data_offsets|__metadata__)"', re.DOTALL)


class PastEnd(Exception):
    """A parser wants more bytes than its file has."""


class PastLimit(Exception):
    """A parser wants more bytes than are read of any header."""


class BoundedStream:
    """A file for the standard library's parsers, which would reserve as many bytes as a damaged length asks for."""

    def __init__(self, stream: BinaryIO, size: int, limit: int = HEADER_LIMIT, *, allow_short: bool = False) -> None:
        self._stream, self._size, self._left, self._allow_short = stream, size, limit, allow_short
        self.tell = stream.tell

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return self._stream.seek(min(offset, self._size), whence)

    def read(self, count: int = -1) -> bytes:
        rest = max(self._size - self.tell(), 0)
        if count > rest and not self._allow_short:
            raise PastEnd
        count = count if 0 <= count <= rest else rest
        self._left -= count
        if self._left < 0:
            raise PastLimit
        return self._stream.read(count)

    def readline(self) -> bytes:
        line = self._stream.readline(max(self._left, 0))
        self._left -= len(line)
        if not line.endswith(b"\n"):
            raise PastEnd if self._left > 0 else PastLimit
        return line


def is_inside_folder(name: str) -> bool:
    """Whether a path that one file gives for another stays below their folder, with either kind of slash."""
    path = PureWindowsPath(name)
    return bool(path.parts) and not path.anchor and ".." not in path.parts


def file_size(root: Path, name: str) -> int:
    """The size of the regular file ``name`` in ``root``, through any links."""
    path = root / name
    try:
        status = path.stat()
    except FileNotFoundError:
        if os.path.islink(path):
            target = os.path.realpath(path)
            raise MalformedCheckpoint(f"{name} is a link to {target}, which does not exist", is_absent=True) from None
        raise MalformedCheckpoint(f"{name} does not exist", is_absent=True) from None
    except OSError as error:
        raise unreadable(name, error) from None
    except ValueError as error:  # a NUL or a lone surrogate
        raise MalformedCheckpoint(f"{name} cannot be the name of a file: {error}") from None
    if stat.S_ISDIR(status.st_mode):
        raise MalformedCheckpoint(f"{name} is a folder, not a file")
    if not stat.S_ISREG(status.st_mode):  # to open a pipe would wait for ever
        raise MalformedCheckpoint(f"{name} is a pipe, a socket or a device, not a file")
    return status.st_size


@contextmanager
def opened(root: Path, name: str) -> Iterator[tuple[BinaryIO, int]]:
    """Give the open file and its size. Refuses a file that is absent, unreadable, empty or a stand-in."""
    size = file_size(root, name)
    try:
        with open(root / name, "rb") as stream:
            head = stream.read(HEAD_SIZE)
            refuse_stand_in(name, head)
            if name.endswith((".safetensors", ".gguf")) and is_text(head) and size > len("GGUF"):
                raise text_in_place_of(name)
            stream.seek(0)
            yield stream, size
    except OSError as error:
        raise unreadable(name, error) from None


def unreadable(name: str, error: OSError) -> MalformedCheckpoint:
    """The refusal for an error of the operating system."""
    if error.errno == errno.ELOOP:
        return MalformedCheckpoint(f"{name} is a link in a loop of links, and leads to no file")
    return MalformedCheckpoint(f"{name} cannot be read: {error.strerror or error}")


def refuse_stand_in(name: str, head: bytes) -> None:
    """Refuse a file whose first bytes show that the real one never arrived."""
    if not head:
        raise MalformedCheckpoint(f"{name} is empty; its download or copy probably failed")
    if head.startswith(LFS_SIGNATURE):
        raise MalformedCheckpoint(
            f"{name} is a Git LFS pointer, not the file itself; run `git lfs pull`", is_absent=True
        )
    if head.lstrip().lower().startswith(_PAGE_STARTS):
        raise MalformedCheckpoint(f"{name} is an HTML page; a download probably saved the server's error page")


def is_text(head: bytes) -> bool:
    """Whether the first bytes of a file are text in UTF-8. They may end inside a character."""
    try:
        codecs.utf_8_decode(head, "strict", False)
    except UnicodeDecodeError:
        return False
    return not _CONTROL_BYTE.search(head)


def text_in_place_of(name: str) -> MalformedCheckpoint:
    """The refusal of text under a name of weights. It is not quoted, since a link could lead to any private file."""
    return MalformedCheckpoint(
        f"{name} holds text and no weights; a download probably saved the server's error message, or a pointer"
    )


def refuse_zeros(name: str, head: bytes) -> None:
    """Refuse a file that should begin with a header, and begins with zeros."""
    if not any(head):
        raise MalformedCheckpoint(
            f"{name} has only zero bytes where its header should be; "
            "a download probably reserved the space and never filled it"
        )


def format_by_content(head: bytes) -> str | None:
    """The format that the first bytes of a file show: gguf, safetensors or zip."""
    if head.startswith(b"GGUF"):
        return "gguf"
    if 2 <= int.from_bytes(head[:8], "little") <= HEADER_LIMIT and _SAFETENSORS_START.match(head, 8):
        return "safetensors"
    if head.startswith(ZIP):
        return "zip"
    return None
