"""Describes files without holding their bytes, so that a case never has a whole model in memory."""

import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from pytest_ckptguard.errors import CannotBuild

__all__ = ["Changes", "Content", "Entry", "Folder", "Link", "Piece", "Span", "chunks", "patched", "pieces", "read_all"]

CHUNK = 1 << 20


@dataclass(frozen=True)
class Span:
    """Bytes of a file, read only when they are needed."""

    path: Path
    start: int
    length: int

    @classmethod
    def of(cls, path: Path, start: int = 0, end: int | None = None) -> "Span":
        return cls(path, start, (path.stat().st_size if end is None else end) - start)

    def __len__(self) -> int:
        return self.length


@dataclass(frozen=True)
class Link:
    """A symbolic link. The target is relative to the link's folder and need not exist."""

    target: str


DANGLING_LINK = Link("ckptguard-gone")


class Folder:
    """An empty folder."""


Piece = bytes | Span
Content = bytes | Span | Iterable[Piece]  # an iterator is read once, as the file is written
Entry = Content | Link | Folder | None  # None: the file is absent
# What differs from the valid checkpoint, by name relative to its folder, with forward slashes.
# A name may begin with one "../": the folder above belongs to the case too.
Changes = Mapping[str, Entry]


def pieces(content: Content) -> Iterable[Piece]:
    """The content as a series of bytes and spans."""
    return (content,) if isinstance(content, Piece) else content


def chunks(content: Content) -> Iterator[bytes]:
    """The bytes, a little at a time."""
    for piece in joined(content):
        if isinstance(piece, bytes):
            yield piece
            continue
        with open(piece.path, "rb", buffering=0) as file:
            file.seek(piece.start)
            left = piece.length
            while left:
                chunk = file.read(min(left, CHUNK))
                if not chunk:
                    raise OSError(f"{piece.path} has become shorter since it was read")
                left -= len(chunk)
                yield chunk


def read_all(content: Content) -> bytes:
    """The whole content, in memory."""
    return b"".join(chunks(content))


def first_bytes(content: Content, count: int) -> Iterator[Piece]:
    """The start of ``content``; all of it where it is shorter than ``count``."""
    for piece in joined(content):
        if len(piece) >= count:
            yield piece[:count] if isinstance(piece, bytes) else Span(piece.path, piece.start, count)
            return
        count -= len(piece)
        yield piece


def sliced(content: Iterable[Piece], start: int, end: int) -> list[Piece]:
    """The bytes from ``start`` to ``end``, in as few pieces as they can be."""
    taken: list[Piece] = []
    position = 0
    for piece in content:
        low, high = max(start - position, 0), min(end - position, len(piece))
        if low < high:
            taken.append(
                piece[low:high] if isinstance(piece, bytes) else Span(piece.path, piece.start + low, high - low)
            )
        position += len(piece)
        if position >= end:
            break
    return list(joined(taken))


def spooled(write: Callable[[IO[bytes]], None]) -> Iterator[bytes]:
    """What a library writes to a file, held on disk when it is large."""
    with tempfile.SpooledTemporaryFile(32 * CHUNK) as file:
        write(file)
        file.seek(0)
        yield from iter(lambda: file.read(CHUNK), b"")


def zeros(count: int) -> Iterator[bytes]:
    for start in range(0, count, CHUNK):
        yield bytes(min(CHUNK, count - start))


def patched(path: Path, offset: int, data: bytes) -> list[Piece]:
    """The file with ``data`` written over it at ``offset``."""
    return [Span(path, 0, offset), data, Span.of(path, offset + len(data))]


def write_entry(path: str | Path, entry: Entry) -> None:
    """Create ``path``. It must not exist: it could be a link to a file that is not ours."""
    if isinstance(entry, Link):
        try:
            os.symlink(entry.target.replace("/", os.sep), path)
        except (OSError, NotImplementedError) as error:
            raise CannotBuild(f"symbolic links cannot be made here: {error}") from None
    elif isinstance(entry, Folder):
        os.mkdir(path)
    elif entry is not None:
        with open(path, "xb") as file:
            file.writelines(chunks(entry))


def joined(content: Content) -> Iterator[Piece]:
    """The pieces, with neighbouring spans as one: most of a rewritten file is then a single read."""
    held: Span | None = None
    for piece in filter(len, pieces(content)):
        if held is not None:
            if isinstance(piece, Span) and piece.start == held.start + held.length and piece.path == held.path:
                held = Span(held.path, held.start, held.length + piece.length)
                continue
            yield held
            held = None
        if isinstance(piece, Span):
            held = piece
        else:
            yield piece
    if held is not None:
        yield held
