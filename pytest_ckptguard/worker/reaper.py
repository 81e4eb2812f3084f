"""Kill what workers leave behind.

In a process of its own, ``main`` waits for pytest to end in any way, SIGKILL included, and then clears up.
A worker cannot do that itself: one that hangs while it holds the GIL notices nothing.
"""

import contextlib
import os
import signal
import sys
from collections.abc import Collection

import psutil

from pytest_ckptguard.scratch import remove_tree


def kill_marked(variable: str, value: str | None, workers: Collection[int]) -> None:
    """Kill the workers, their descendants, and the orphans that inherited this environment variable."""
    doomed: list[psutil.Process] = []
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            if pid in workers or ((mark := process.environ().get(variable)) and value in (None, mark)):
                doomed += [process, *process.children(recursive=True)]
    for process in doomed:
        with contextlib.suppress(psutil.Error):
            process.kill()
    if sys.platform != "win32":
        for pid in workers:
            with contextlib.suppress(OSError):
                os.killpg(pid, signal.SIGKILL)


def main(variable: str, scratch: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    workers: list[int] = []
    for line in sys.stdin:  # each lists the workers that are alive
        if not line.strip():  # pytest's farewell: a process that it forked may keep the pipe open
            break
        workers = [int(pid) for pid in line.split()[1:]]
    kill_marked(variable, None, workers)
    remove_tree(scratch)
    os._exit(0)  # pytest is waiting
