"""How much memory a worker holds, in bytes."""

import contextlib
import sys

import psutil


def in_use(pid: int, with_children: bool) -> int:
    total = 0
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(pid)
        total = process.memory_info().rss
        for child in process.children(recursive=True) if with_children else ():
            details = child.memory_info()
            # A forked child shows its parent's pages as its own; only what it has beyond them is counted.
            total += max(0, details.rss - total) if child.cmdline() == process.cmdline() else details.rss
    return total


def own_peak() -> int:
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
