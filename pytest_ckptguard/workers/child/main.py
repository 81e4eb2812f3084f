"""The worker's process: it takes its pipes, prepares the interpreter, and starts a pytest session."""

import gc
import sys

import pytest

from pytest_ckptguard.optimized import asserts
from pytest_ckptguard.optimized.doubts import DoubtfulAsserts
from pytest_ckptguard.support import line_coverage, pytest_internals
from pytest_ckptguard.support.results import OPTIMIZED
from pytest_ckptguard.workers.child.channel import Channel
from pytest_ckptguard.workers.child.session import WorkerSession
from pytest_ckptguard.workers.protocol import messages


def main() -> None:
    channel = Channel()
    start = channel.receive()
    if not isinstance(start, messages.Start):
        return
    # ckptguard: allow this is what makes sure of the mode
    if sys.flags.optimize != start.optimize:
        sys.exit(f"{sys.executable} started with optimization level {sys.flags.optimize} in the {start.mode} mode")
    pytest_internals.ignore_early_imports()
    pytest_internals.take_files_literally()
    measurement = None
    if start.coverage_options:
        measurement = line_coverage.WorkerMeasurement(start.coverage_options, start.scratch / messages.COVERAGE)
    doubts = DoubtfulAsserts(start.project.root)
    plugins: list[object] = [WorkerSession(start, channel, measurement, doubts)]
    if start.mode == OPTIMIZED:
        policy = asserts.AssertPolicy(start.test_files, start.project, start.keep_asserts, start.has_checks)
        asserts.install(policy, start.optimize)
        plugins.append(doubts)
    gc.freeze()  # pytest's own modules: nothing of the project is loaded yet, so its garbage is collected as ever
    status = pytest.main(list(start.arguments), plugins=[*start.plugins, *plugins])
    if measurement:
        measurement.stop()
    # Failed tests do not count here, so any other status means that the session itself went wrong.
    if status not in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED):
        sys.exit(status)
    channel.send(messages.Stopped())
    gc.freeze()  # the parent waits for the exit, most of which would be collecting garbage
