"""Read and write the user's files."""

import codecs
import errno
import os
import re
import sys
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
    """Write the file whole or not at all. Its mode, owner and group stay, and so does every link to it."""
    target = Path(os.path.realpath(path))
    if not _replace(target, data):
        _write_in_place(target, data)


def _replace(target: Path, data: bytes) -> bool:
    """Put a new file in the old one's place. Return False if that would cut a hard link or change the owner."""
    old = target.stat() if target.exists() else None
    if old and old.st_nlink > 1 and target.is_file():
        return False
    temporary = target.with_name(f".{target.name}.{os.getpid()}.tmp")
    try:
        with open(temporary, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if old:
            new = temporary.stat()
            if sys.platform != "win32" and (new.st_uid, new.st_gid) != (old.st_uid, old.st_gid):
                try:
                    os.chown(temporary, old.st_uid, old.st_gid)
                except OSError:
                    return False
            temporary.chmod(old.st_mode)
        os.replace(temporary, target)
    finally:
        temporary.unlink(missing_ok=True)
    return True


def _write_in_place(target: Path, data: bytes) -> None:
    """Overwrite the file, and keep a copy of it until that is done."""
    backup = target.with_name(target.name + ".ckptguard-backup")
    if os.path.lexists(backup):
        raise OSError(errno.EEXIST, f"{backup.name} is left from an interrupted run; compare the two, then delete it")
    with open(target, "r+b") as file:  # fails before there is a copy, where the file is read-only
        before = file.read()
    try:
        _replace(backup, before)
        target.write_bytes(data)
    except BaseException:
        if backup.exists():
            target.write_bytes(before)  # if this fails too, the copy stays
            backup.unlink()
        raise
    backup.unlink()


def installed_module(path: str) -> str | None:
    """Return the dotted name of the module at ``path``, if it lies in a folder of installed packages."""
    match = re.fullmatch(r"(?:.*/)?(?:site|dist)-packages/(.+?)(?:/__init__)?\.pyw?", path.replace(os.sep, "/"))
    return match[1].replace("/", ".") if match else None


def display_path(path: str | Path, root: Path) -> str:
    """Spell the path as reports do: relative to ``root``, with forward slashes."""
    try:
        return os.path.relpath(path, root).replace(os.sep, "/")
    except ValueError:  # another drive
        return Path(path).as_posix()
