"""Share the prefilter out among processes. On a large, clean tree it is nearly all of the work.

This forks, since importing multiprocessing would cost a quarter of what it saves. That is safe in a command, which has
no threads, and is why the guard's test under pytest does not use it.
"""

import mmap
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
    """Return ``regions`` without those that are sure to be clean, or all of them where sharing out does not pay."""
    count = min(os.cpu_count() or 1, _MAX_PROCESSES, len(regions) // FILES_PER_PROCESS)
    if sys.platform == "win32" or count < 2:
        return regions
    is_clean = mmap.mmap(-1, len(regions))  # shared with the children; one that fails leaves its files in doubt

    def mark_share(first: int) -> None:
        for index in range(first, len(regions), count):
            with suppress(Unreadable):
                is_clean[index] = not might_hold_finding(read_bytes(regions[index].path))

    children = []
    for first in range(1, count):
        with suppress(OSError):
            children.append(os.fork())
            if children[-1] == 0:
                try:
                    mark_share(first)
                finally:
                    os._exit(0)
    mark_share(0)
    for child in children:
        with suppress(ChildProcessError):  # where SIGCHLD is ignored, this waits and then raises
            os.waitpid(child, 0)
    return [region for index, region in enumerate(regions) if not is_clean[index]]
