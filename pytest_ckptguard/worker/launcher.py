"""Start workers with what they need from this run, and see that nothing of them outlives it."""

import contextlib
import itertools
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import pytest

from pytest_ckptguard.results import OPTIMIZED
from pytest_ckptguard.scratch import remove_tree
from pytest_ckptguard.worker import child_options, line_coverage, messages, strays
from pytest_ckptguard.worker.own_checks import OwnChecks
from pytest_ckptguard.worker.process import WorkerProcess, start_python

MODE_VARIABLE = "PYTEST_CKPTGUARD_WORKER"
_SECONDS_TO_EXIT = 5


class Launcher:
    def __init__(self, config: pytest.Config, own_checks: OwnChecks, first_path: Sequence[str]) -> None:
        """Made when collection ends, so that a worker started later inherits nothing from a test."""
        self._config = config
        self._own_checks = own_checks
        self._path = [str(entry) for entry in dict.fromkeys([*first_path, *sys.path])]
        left_out = ("PYTEST_CURRENT_TEST", "PYTHONOPTIMIZE", *line_coverage.START_VARIABLES)
        self._environment = {name: value for name, value in os.environ.items() if name not in left_out}
        self._flags = [flag for flag in _interpreter_flags() if flag not in ("-O", "-OO", "-i")]
        self._measurement = line_coverage.current()
        # In the variable's name, so that the processes of a pytest run inside a test keep it.
        self._mark = f"CKPTGUARD_RUN_{os.urandom(6).hex().upper()}"
        self._numbers = itertools.count(1)
        self._alive: list[WorkerProcess] = []
        self._scratch: Path | None = None
        self._reaper: subprocess.Popen[bytes] | None = None

    def launch(self, mode: str, files: Sequence[str]) -> WorkerProcess:
        config = self._config
        self._scratch = self._scratch or Path(os.path.realpath(tempfile.mkdtemp(prefix="ckptguard-")))
        scratch = self._scratch / str(next(self._numbers))
        scratch.mkdir()
        environment = {**self._environment, self._mark: scratch.name, MODE_VARIABLE: mode}
        flags = self._flags
        if mode == OPTIMIZED:
            flags = [*flags, "-O"]
            environment["PYTHONOPTIMIZE"] = "1"  # for the Python processes that a test starts
        worker = WorkerProcess(scratch, flags, self._path, environment, config.invocation_params.dir)
        self._alive.append(worker)
        self._tell_reaper()
        seed = config.getoption("randomly_seed", None)
        worker.send(
            messages.Start(
                mode=mode,
                scratch=scratch,
                arguments=child_options.arguments_for(config, scratch),
                plugins=[plugin for plugin in config.invocation_params.plugins or () if isinstance(plugin, str)],
                options={} if seed is None else {"randomly_seed": seed},
                files=files,
                own_checks=self._own_checks if mode == OPTIMIZED else None,
                xdist_input=getattr(config, "workerinput", None),
                coverage_settings=self._measurement.config.serialize() if self._measurement else None,
            )
        )
        return worker

    def bury(self, worker: WorkerProcess) -> None:
        """Kill a worker with all that it started, and keep its coverage."""
        strays.kill_marked(self._mark, worker.scratch.name, [worker.pid])
        worker.close()
        self._alive.remove(worker)
        self._tell_reaper()
        self.collect_coverage(worker)
        remove_tree(worker.scratch)

    def collect_coverage(self, worker: WorkerProcess) -> None:
        if self._measurement:
            line_coverage.merge(self._measurement, worker.scratch / messages.COVERAGE)

    def close(self) -> None:
        try:
            staying = [worker for worker in self._alive if not worker.has_exited(within=_SECONDS_TO_EXIT)]
            if self._reaper and not staying and not strays.may_be_marked(self._mark):
                strays.kill_groups([worker.pid for worker in self._alive])
                self._reaper.kill()
        finally:
            if self._reaper:
                self._reaper.communicate(b"\n")
            for worker in self._alive:
                worker.close()
            if self._scratch:
                remove_tree(self._scratch)

    def _tell_reaper(self) -> None:
        self._reaper = self._reaper or start_python(
            "pytest_ckptguard.worker.reaper",
            [self._mark, str(self._scratch)],
            ["-S"],  # it needs only what is on the path, and starts in half the time
            [*self._path, str(Path(__file__).parents[2])],
            env=self._environment,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
        )
        if self._reaper.stdin:
            with contextlib.suppress(OSError):
                self._reaper.stdin.write(" ".join(["alive", *(str(each.pid) for each in self._alive)]).encode() + b"\n")


def _interpreter_flags() -> list[str]:
    flags: list[str] = getattr(subprocess, "_args_from_interpreter_flags", list)()  # what multiprocessing uses
    return flags
