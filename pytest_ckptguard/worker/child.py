"""The worker process: it takes its pipes, prepares the interpreter, and starts a pytest session."""

import gc
import sys

import pytest

from pytest_ckptguard import pytest_internals
from pytest_ckptguard.results import OPTIMIZED
from pytest_ckptguard.worker import line_coverage, live_asserts, messages
from pytest_ckptguard.worker.channel import Channel
from pytest_ckptguard.worker.child_session import ChildSession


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
    session = ChildSession(start, channel, measurement)
    gc.freeze()  # pytest's own modules: nothing of the project is loaded yet, so its garbage is collected as ever
    status = pytest.main(list(start.arguments), plugins=[*start.plugins, session])
    if measurement:
        measurement.stop()
        line_coverage.flush(measurement)
    # Failed tests do not count here, so any other status means that the session itself went wrong.
    if status not in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED):
        sys.exit(status)
    channel.send(messages.Stopped())
    gc.freeze()  # the parent waits for the exit, most of which would be collecting garbage
