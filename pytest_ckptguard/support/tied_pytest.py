"""Run pytest as the child of a command, so that it ends with the command, even if that gets SIGKILL."""

import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any


@contextmanager
def tied_pytest(
    arguments: Sequence[str], scratch: Path | None = None, **options: Any
) -> "Iterator[subprocess.Popen[Any]]":
    """Start ``python -m pytest`` with ``Popen``'s options, and kill it if it is still there when the block ends.

    pytest watches a pipe that only this process holds open. If this process dies, pytest removes ``scratch`` and exits.
    """
    reading, writing = os.pipe()
    command = [sys.executable, "-m", "pytest_ckptguard.session.tied_main", str(scratch or ""), *arguments]
    with open(reading, "rb") as tie, open(writing, "wb"), subprocess.Popen(command, stdin=tie, **options) as process:
        try:
            yield process
        finally:
            process.kill()
