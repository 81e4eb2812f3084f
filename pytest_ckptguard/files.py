"""Read and write the user's files."""

import codecs
import os
from pathlib import Path


def decode_text(data: bytes) -> str:
    """Decode UTF-8, or the UTF-16 that PowerShell writes, dropping a byte order mark."""
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return data.decode("utf-16" if is_utf16 else "utf-8-sig")


def bytes_if_readable(path: str | Path) -> bytes:
    """Read a file for a search, in which one that cannot be read counts as empty."""
    try:
        return Path(path).read_bytes()
    except OSError:
        return b""


def write_atomically(path: Path, data: bytes) -> None:
    """Replace the file whole or not at all, keeping its mode and any symbolic link to it."""
    target = Path(os.path.realpath(path))
    temporary = target.with_name(f".{target.name}.{os.getpid()}.tmp")
    try:
        with open(temporary, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            temporary.chmod(target.stat().st_mode)
        os.replace(temporary, target)
    finally:
        temporary.unlink(missing_ok=True)


def display_path(path: str | Path, root: Path) -> str:
    """Spell the path as reports do: relative to ``root``, with forward slashes."""
    try:
        return os.path.relpath(path, root).replace(os.sep, "/")
    except ValueError:  # another drive
        return Path(path).as_posix()
