"""Kill workers and what they leave behind. As a process, it clears up after a pytest that got SIGKILL.

A worker cannot do that itself: one that hangs while it holds the GIL notices nothing. Most runs end in order and
never need the reaper, so it imports little until then.
"""

import os
import sys


def main(variable: str, scratch: str) -> None:
    """Wait until pytest's pipe closes, then kill its workers and remove their scratch folder."""
    workers: list[int] = []
    for line in sys.stdin:  # each lists the workers that are alive
        if not line.strip():  # pytest gives up: a process that it forked may keep the pipe open
            break
        workers = [int(pid) for pid in line.split()[1:]]

    from pytest_ckptguard.scratch import remove_tree

    kill_marked(variable, None, workers)
    remove_tree(scratch)


def kill_marked(variable: str, value: str | None, workers: list[int]) -> None:
    """Kill the workers, their descendants, and the orphans that inherited this environment variable."""
    import contextlib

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


def kill_groups(workers: list[int]) -> None:
    """Kill the process group of each worker."""
    import contextlib
    import signal

    if sys.platform != "win32":
        for pid in workers:
            with contextlib.suppress(OSError):
                os.killpg(pid, signal.SIGKILL)
