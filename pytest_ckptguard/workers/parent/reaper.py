"""A process that clears up after a pytest that could not, even one that got SIGKILL.

A worker cannot do that itself: one that hangs while it holds the GIL notices nothing. Most runs end in order and
never need the reaper, so it imports nothing until then.
"""

import sys


def main(variable: str, scratch: str) -> None:
    """Wait until pytest's pipe closes, then kill its workers and remove their scratch folder."""
    workers: list[int] = []
    for line in sys.stdin:  # each lists the workers that are alive
        if not line.strip():  # pytest gives up: a process that it forked may keep the pipe open
            break
        workers = [int(pid) for pid in line.split()[1:]]

    from pytest_ckptguard.support.processes import kill_marked
    from pytest_ckptguard.support.scratch import remove_tree

    kill_marked(variable, None, workers)
    remove_tree(scratch)
