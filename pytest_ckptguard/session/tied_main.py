"""The pytest process that ``support.tied_pytest`` starts. It ends when its standard input closes."""

import os
import sys
import threading

import pytest

from pytest_ckptguard.support import pytest_internals
from pytest_ckptguard.support.scratch import remove_tree


def _end_with_command(tie: int, scratch: str) -> None:
    os.read(tie, 1)
    if scratch:
        remove_tree(scratch)
    os._exit(1)


def _main(scratch: str, *arguments: str) -> int:
    tie = os.dup(0)
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    threading.Thread(target=_end_with_command, args=(tie, scratch), daemon=True).start()
    pytest_internals.take_files_literally()
    try:
        return pytest.main(list(arguments))
    except BrokenPipeError:  # as under `| head`
        os._exit(1)


if __name__ == "__main__":
    sys.exit(_main(*sys.argv[1:]))
