"""Share the prefilter out among processes. On a large, clean tree it is nearly all of the work.

This forks, since starting an interpreter would cost what it saves. That is safe in a command, which has no threads,
and is why the guard's test under pytest does not use it.
"""

import os
import sys
from collections.abc import Sequence
from contextlib import suppress

from pytest_ckptguard.guard.boundary import Region
from pytest_ckptguard.guard.prefilter import might_hold_finding
from pytest_ckptguard.guard.source import Unreadable, read_bytes

FILES_PER_PROCESS = 500
_MAX_PROCESSES = 4


def sift(regions: Sequence[Region]) -> Sequence[Region]:
    """``regions`` without those that are sure to be clean; all of them where sharing out does not pay."""
    count = min(os.cpu_count() or 1, _MAX_PROCESSES, len(regions) // FILES_PER_PROCESS)
    if sys.platform == "win32" or count < 2:
        return regions
    own, *others = (regions[first::count] for first in range(count))
    children = [_start(share) for share in others]
    suspects = [region for region in own if _is_suspect(region)]
    for share, child in zip(others, children, strict=True):
        answers = _collect(*child) if child else b""
        is_complete = len(answers) == len(share)  # a child that failed has cleared nothing
        suspects += [region for index, region in enumerate(share) if not is_complete or answers[index]]
    return suspects


def _is_suspect(region: Region) -> bool:
    try:
        return might_hold_finding(read_bytes(region.path))
    except Unreadable:
        return True


def _start(share: Sequence[Region]) -> tuple[int, int] | None:
    reader, writer = os.pipe()
    try:
        process = os.fork()
    except OSError:
        os.close(reader)
        os.close(writer)
        return None
    if process == 0:
        try:
            os.close(reader)
            with open(writer, "wb") as pipe:
                pipe.write(bytes(map(_is_suspect, share)))
        finally:
            os._exit(0)
    os.close(writer)
    return process, reader


def _collect(process: int, reader: int) -> bytes:
    with open(reader, "rb") as pipe:
        answers = pipe.read()
    with suppress(ChildProcessError):  # where SIGCHLD is ignored, there is nothing to wait for
        os.waitpid(process, 0)
    return answers
