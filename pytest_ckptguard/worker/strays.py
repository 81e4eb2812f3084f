"""Kill workers and what they leave behind."""

import contextlib
import os
import signal
import sys
from collections.abc import Collection

from pytest_ckptguard.files import bytes_if_readable


def kill_marked(variable: str, value: str | None, workers: Collection[int]) -> None:
    """Kill the workers, their descendants, and the orphans that inherited this environment variable."""
    import psutil

    doomed: list[psutil.Process] = []
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            if pid in workers or ((mark := process.environ().get(variable)) and value in (None, mark)):
                doomed += [process, *process.children(recursive=True)]
    for process in doomed:
        with contextlib.suppress(psutil.Error):
            process.kill()
    kill_groups(workers)


def kill_groups(workers: Collection[int]) -> None:
    if sys.platform != "win32":
        for pid in workers:
            with contextlib.suppress(OSError):
                os.killpg(pid, signal.SIGKILL)


def may_be_marked(variable: str) -> bool:
    """False if no process has the variable. Linux can tell in a tenth of the time that psutil takes to import."""
    if sys.platform != "linux" or not os.path.exists("/proc/self/environ"):
        return True
    pids = filter(str.isdigit, os.listdir("/proc"))
    return any(variable.encode() in bytes_if_readable(f"/proc/{pid}/environ") for pid in pids)
