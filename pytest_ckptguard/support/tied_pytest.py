"""Run pytest as the child of a command, so that it ends with the command, even if that gets SIGKILL."""

import os
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pytest_ckptguard.support.scratch import remove_tree


@contextmanager
def tied_pytest(
    arguments: Sequence[str], scratch: Path | None = None, **options: Any
) -> "Iterator[subprocess.Popen[Any]]":
    """Start ``python -m pytest`` with ``Popen``'s options, and kill it if it is still there when the block ends.

    pytest watches a pipe that only this process holds open. If this process dies, pytest removes ``scratch`` and exits.
    """
    reading, writing = os.pipe()
    command = [sys.executable, "-m", __name__, str(scratch or ""), *arguments]
    with open(reading, "rb") as tie, open(writing, "wb"), subprocess.Popen(command, stdin=tie, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def _end_with_command(tie: int, scratch: str) -> None:
    os.read(tie, 1)
    if scratch:
        remove_tree(scratch)
    os._exit(1)


def _main(scratch: str, *arguments: str) -> int:
    threading.Thread(target=_end_with_command, args=(os.dup(0), scratch), daemon=True).start()
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    import pytest

    from pytest_ckptguard.support import pytest_internals

    pytest_internals.take_files_literally()
    return pytest.main(list(arguments))


if __name__ == "__main__":
    sys.exit(_main(*sys.argv[1:]))
