"""Start workers with what they need from this run, and see that nothing of them outlives it."""

import contextlib
import itertools
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from pytest_ckptguard.guard.project_code import project_code
from pytest_ckptguard.settings.run_config import RunConfig
from pytest_ckptguard.settings.values import Settings
from pytest_ckptguard.support import line_coverage, processes, pytest_internals
from pytest_ckptguard.support.results import OPTIMIZED
from pytest_ckptguard.support.scratch import remove_tree
from pytest_ckptguard.workers.parent.process import WorkerProcess, start_python
from pytest_ckptguard.workers.protocol import messages

if TYPE_CHECKING:
    from pytest_ckptguard.guard.boundary import Boundary

MODE_VARIABLE = "PYTEST_CKPTGUARD_WORKER"
_SECONDS_TO_EXIT = 5


class Launcher:
    """Starts and kills worker processes. It is made when collection ends, so no worker inherits from a test."""

    def __init__(self, run: RunConfig, test_files: Sequence[Path], first_path: Sequence[str]) -> None:
        self._config = run.config
        self._project = project_code(run.settings)
        self._keep_asserts = _modules_to_keep(run.settings) if run.settings.keep_asserts else None
        self._has_checks = not run.jobs
        self._test_files = test_files
        self._optimize = max(1, run.started_optimized)
        self._path = [str(entry) for entry in dict.fromkeys([*first_path, *sys.path])]
        left_out = ("PYTEST_CURRENT_TEST", "PYTHONOPTIMIZE", *line_coverage.START_VARIABLES)
        self._environment = {name: value for name, value in os.environ.items() if name not in left_out}
        # A result that depends on the order of a set must not differ between the modes.
        self._environment["PYTHONHASHSEED"] = run.hash_seed
        self._flags = [flag for flag in _interpreter_flags() if flag not in ("-O", "-OO", "-i")]
        self._measurement = line_coverage.current()
        # In the variable's name, so that the processes of a pytest run inside a test keep it.
        self._mark = f"CKPTGUARD_RUN_{os.urandom(6).hex().upper()}"
        self._numbers = itertools.count(1)
        self._alive: list[WorkerProcess] = []
        self.scratch = Path(os.path.realpath(tempfile.mkdtemp(prefix="ckptguard-")))
        self._reaper: subprocess.Popen[bytes] | None = None

    def launch(self, mode: str, files: Sequence[str]) -> WorkerProcess:
        config = self._config
        scratch = self.scratch / str(next(self._numbers))
        scratch.mkdir()
        environment = {**self._environment, self._mark: scratch.name, MODE_VARIABLE: mode}
        flags = self._flags
        if mode == OPTIMIZED:
            flags = [*flags, "-" + "O" * self._optimize]
            environment["PYTHONOPTIMIZE"] = str(self._optimize)  # for the Python processes that a test starts
        worker = WorkerProcess(scratch, flags, self._path, environment, config.invocation_params.dir)
        self._alive.append(worker)
        self._tell_reaper()
        seed = config.getoption("randomly_seed", None)
        worker.send(
            messages.Start(
                mode=mode,
                scratch=scratch,
                arguments=_arguments(config, scratch),
                plugins=[plugin for plugin in config.invocation_params.plugins or () if isinstance(plugin, str)],
                options={} if seed is None else {"randomly_seed": seed},
                files=files,
                test_files=self._test_files,
                project=self._project,
                keep_asserts=self._keep_asserts,
                has_checks=self._has_checks,
                optimize=self._optimize if mode == OPTIMIZED else 0,
                xdist_input=pytest_internals.xdist_input(config),
                coverage_options=line_coverage.options_of(self._measurement) if self._measurement else None,
            )
        )
        return worker

    def kill_and_collect(self, worker: WorkerProcess) -> None:
        """Kill a worker with all that it started, and keep its coverage."""
        processes.kill_marked(self._mark, worker.scratch.name, [worker.pid])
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
            if self._reaper and not staying and not processes.may_be_marked(self._mark):
                processes.kill_groups([worker.pid for worker in self._alive])
                self._reaper.kill()
        finally:
            if self._reaper:
                self._reaper.communicate(b"\n")
            for worker in self._alive:
                worker.close()
            remove_tree(self.scratch)

    def _tell_reaper(self) -> None:
        self._reaper = self._reaper or start_python(
            "pytest_ckptguard.workers.parent.reaper",
            [self._mark, str(self.scratch)],
            ["-S"],  # it needs only what is on the path, and starts in half the time
            [*self._path, str(Path(__file__).parents[3])],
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


def _arguments(config: pytest.Config, scratch: Path) -> list[str]:
    given = [str(argument) for argument in config.invocation_params.args]
    root = str(config.rootpath)
    added = [f"--rootdir={root}"] if os.path.expandvars(root) == root else []  # pytest would expand a "$" in it
    if config.pluginmanager.has_plugin("cacheprovider"):
        added += ["-o", f"cache_dir={scratch / 'cache'}"]
    end = given.index("--") if "--" in given else len(given)
    return [*given[:end], *added, *given[end:]]


def _modules_to_keep(settings: Settings) -> "Boundary":
    """Resolve `keep-asserts`, whose entries have the forms of those of `boundary`."""
    from pytest_ckptguard.guard.boundary import Boundary

    kept = Boundary.resolve(settings._replace(boundary=settings.keep_asserts, exclude=()))
    for entry in kept.entries:
        if not entry.matches or entry.selector is not None:
            why = "must name whole modules" if entry.matches else "matches no module or file"
            raise pytest.UsageError(f"{settings.file}: {entry.text!r} in `keep-asserts` {why}")
    return kept
