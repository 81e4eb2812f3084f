"""Fix one file on disk."""

import os
from pathlib import Path
from typing import NamedTuple

from pytest_ckptguard.guard.boundary import Region
from pytest_ckptguard.guard.fix.affected import find_new_catchers
from pytest_ckptguard.guard.fix.error_class import ErrorClass
from pytest_ckptguard.guard.fix.rewrite import Rewrite, rewrite
from pytest_ckptguard.guard.fix.style import ProjectStyle
from pytest_ckptguard.guard.fix.verify import CannotFix
from pytest_ckptguard.guard.source import TOO_DEEP, Source, Unreadable, decode, encoding_of, read_bytes
from pytest_ckptguard.support.files import write_atomically


class FileChange(NamedTuple):
    """The bytes of a file before and after its fix."""

    path: str
    before: bytes
    after: bytes
    result: Rewrite
    new_catchers: list[int]  # the lines of the handlers that will now catch a fixed check


def plan_change(region: Region, error: ErrorClass, style: ProjectStyle) -> FileChange:
    """Work out the file's new bytes, and write nothing."""
    try:
        before = read_bytes(region.path)
        source, encoding = Source(decode(before)), encoding_of(before)
        if source.text.encode(encoding) != before:
            raise CannotFix(f"writing it as {encoding} would change other bytes")
        result = rewrite(source, region, error, style.width)
        after = style.applied(before, result.text.encode(encoding)) if result.fixed else before
        catchers = find_new_catchers(source.tree, Source(decode(after)).tree, result.fixed, error.name)
    except (Unreadable, UnicodeError) as failure:
        raise CannotFix(str(failure)) from None
    except RecursionError:
        raise CannotFix(TOO_DEEP) from None
    return FileChange(region.path, before, after, result, catchers)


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
