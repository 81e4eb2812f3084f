"""Fix one file on disk."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from pytest_ckptguard.files import write_atomically
from pytest_ckptguard.guard.boundary import Region
from pytest_ckptguard.guard.fix.error_class import ErrorClass
from pytest_ckptguard.guard.fix.rewrite import Rewrite, rewrite
from pytest_ckptguard.guard.fix.verify import CannotFix
from pytest_ckptguard.guard.source import TOO_DEEP, Source, Unreadable, decode, encoding_of, read_bytes

DEFAULT_WIDTH = 88


class FileChange(NamedTuple):
    """The bytes of a file before and after its fix."""

    path: str
    before: bytes
    after: bytes
    result: Rewrite


def line_width(root: Path) -> int:
    """The line length that the project gives ruff, black or flake8."""
    for name in (".ruff.toml", "ruff.toml", "pyproject.toml", ".flake8", "setup.cfg", "tox.ini"):
        try:
            match = re.search(rb"(?m)^(?:max-)?line[-_]length\s*=\s*(\d{2,3})\b", read_bytes(str(root / name)))
        except Unreadable:
            continue
        if match:
            return int(match[1])
    return DEFAULT_WIDTH


def plan_change(region: Region, error: ErrorClass, width: int) -> FileChange:
    try:
        before = read_bytes(region.path)
        source, encoding = Source(decode(before)), encoding_of(before)
        if source.text.encode(encoding) != before:
            raise CannotFix(f"writing it as {encoding} would change other bytes")
        result = rewrite(source, region, error, width)
        after = result.text.encode(encoding)
    except (Unreadable, UnicodeError) as failure:
        raise CannotFix(str(failure)) from None
    except RecursionError:
        raise CannotFix(TOO_DEEP) from None
    return FileChange(region.path, before, after, result)


def write_change(change: FileChange) -> None:
    path = Path(os.path.realpath(change.path))
    try:
        if not os.access(path, os.W_OK):
            raise CannotFix("it is read-only")
        if path.read_bytes() != change.before:
            raise CannotFix("something else changed it meanwhile")
        write_atomically(path, change.after)
    except OSError as failure:
        raise CannotFix(f"writing failed: {failure.strerror}") from None
