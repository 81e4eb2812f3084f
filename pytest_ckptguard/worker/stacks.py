"""Get the Python stack of a worker that crashes or hangs."""

import contextlib
import faulthandler
import os
import signal
import sys
import threading
import time
from pathlib import Path

from pytest_ckptguard.worker.messages import STACK, STACK_REQUEST

_POLL = 0.1
_PATIENCE = 1.0


def keep_ready(scratch: Path) -> None:
    """In the worker, after pytest has set up its own faulthandler."""
    file = os.open(scratch / STACK, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    faulthandler.enable(file)
    if sys.platform == "win32":
        threading.Thread(target=_dump_on_request, args=(scratch / STACK_REQUEST, file), daemon=True).start()
    else:
        faulthandler.register(signal.SIGUSR2, file)  # works while the GIL is held, too


def request(pid: int, scratch: Path) -> None:
    """In the parent, before it kills the worker."""
    stack = scratch / STACK
    if not stack.exists():
        return
    with contextlib.suppress(OSError):
        if sys.platform == "win32":
            (scratch / STACK_REQUEST).touch()
        else:
            os.kill(pid, signal.SIGUSR2)
        size, deadline = 0, time.monotonic() + _PATIENCE
        while time.monotonic() < deadline:
            time.sleep(_POLL / 5)
            size, before = stack.stat().st_size, size
            if size and size == before:
                return


def _dump_on_request(request_file: Path, file: int) -> None:
    while not request_file.exists():
        time.sleep(_POLL)
    faulthandler.dump_traceback(file)
