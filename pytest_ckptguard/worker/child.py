"""The worker process: it takes its pipes, prepares the interpreter, and starts a pytest session."""

import gc
import os
import sys
from os import getpid  # by name, since a test may patch the module
from typing import Any

import pytest

from pytest_ckptguard import pytest_internals
from pytest_ckptguard.results import OPTIMIZED
from pytest_ckptguard.worker import line_coverage, live_asserts, messages
from pytest_ckptguard.worker.child_session import ChildSession


class Channel:
    """The pipes, moved off the standard streams so that no test can read, write or close them."""

    def __init__(self) -> None:
        self._pid = getpid()
        self._incoming = os.fdopen(os.dup(0), "rb")
        self._outgoing = os.fdopen(os.dup(1), "wb")
        with open(os.devnull, "rb") as nothing:
            os.dup2(nothing.fileno(), 0)
        os.dup2(2, 1)

    def send(self, message: object) -> None:
        if getpid() != self._pid:  # a test forked, and its child ran on into pytest
            os._exit(0)
        self._outgoing.write(messages.encode(message))
        self._outgoing.flush()

    def receive(self) -> Any:
        data = self._incoming.read(int.from_bytes(self._incoming.read(8), "little"))
        return messages.decode(data) if data else messages.Stop()


def main() -> None:
    channel = Channel()
    start = channel.receive()
    if not isinstance(start, messages.Start):
        return
    # ckptguard: allow this is what makes sure of the mode
    if sys.flags.optimize != (start.mode == OPTIMIZED):
        sys.exit(f"{sys.executable} started with optimization level {sys.flags.optimize} in the {start.mode} mode")
    pytest_internals.ignore_early_imports()
    measurement = None
    if start.coverage_settings:
        measurement = line_coverage.start(start.coverage_settings, start.scratch / messages.COVERAGE)
    if start.own_checks:
        live_asserts.install(start.own_checks)
    session = ChildSession(start, channel.send, channel.receive, measurement)
    status = pytest.main(list(start.arguments), plugins=[*start.plugins, session])
    if measurement:
        measurement.stop()
        line_coverage.flush(measurement)
    # Failed tests do not count here, so any other status means that the session itself went wrong.
    if status not in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED):
        sys.exit(status)
    channel.send(messages.Stopped())
    gc.freeze()  # the parent waits for the exit, most of which would be collecting garbage
