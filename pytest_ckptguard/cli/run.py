"""``ckptguard run`` tries a loader at once. It writes settings and a test to a temporary folder, and runs pytest."""

import argparse
import math
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from pytest_ckptguard.checkpoints.faults.groups import GROUPS
from pytest_ckptguard.cli.loader_import import ImportFailed, await_answer, guess_loader
from pytest_ckptguard.cli.run_project import PLACEHOLDER, RunProject
from pytest_ckptguard.errors import CheckpointError, SettingsError
from pytest_ckptguard.formats.layout import Layout
from pytest_ckptguard.reports.commands import quote
from pytest_ckptguard.settings.parse import closest
from pytest_ckptguard.settings.values import Settings
from pytest_ckptguard.support.capacity import default_jobs, usable_cores
from pytest_ckptguard.support.outputs import check_output_folder
from pytest_ckptguard.support.passwords import hide_passwords
from pytest_ckptguard.support.patterns import may_match_in
from pytest_ckptguard.support.results import MODES, OPTIMIZED
from pytest_ckptguard.support.scratch import remove_tree
from pytest_ckptguard.support.tied_pytest import tied_pytest

_MIB = 2**20
_WORKER_MIB = 1024  # with a large library imported, and before it loads anything
_SMALL_MIB = 64  # the default limits suit a checkpoint up to this size
_MEMORY_PER_MIB = 8  # a loader may widen 4-bit weights to float32
_MIB_PER_SECOND = 20
_SECONDS_TO_FINISH = 5
# pytest's exit status -> ours. Its 4 is wrong usage, and its 5 a run in which no test was left.
_STATUSES = {0: 0, 4: 2, 5: 2}
_RAN_TO_THE_END = (0, 1)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "ckptguard run CHECKPOINT [options] --loader MODULE:FUNCTION\n"
        f"       ckptguard run CHECKPOINT [options] -- PROGRAM ARG...   ({PLACEHOLDER} in an ARG is the path)"
    )
    add = parser.add_argument
    add("checkpoint", metavar="CHECKPOINT", help="a valid checkpoint, file or folder; it is never written to")
    add("--loader", metavar="MODULE:FUNCTION", help="a function that loads a checkpoint's path; it may take token_ids")
    add("--report", action="append", default=[], metavar="FILE", help="write a .json, .md or .html report")
    add("--case", action="append", default=[], metavar="PATTERN", help="run only the cases that match")
    add("--group", action="append", default=[], metavar="NAME", help="run only this group; see `ckptguard faults`")
    add("--error", action="append", default=[], metavar="CLASS", help="counts as a refusal, beside ValueError")
    add("--timeout", type=float, metavar="SECONDS", help="for one case; default: 60, and more for a large checkpoint")
    add("--keep", metavar="DIR", help="keep each bad case's files under DIR")
    add("--exhaustive", "--ckptguard-exhaustive", action="store_true", help="damage every layer and every shard")
    add("--mode", choices=("both", *MODES), help="run under python, under python -O, or both (default)")
    add("--jobs", type=int, metavar="N", help="workers; default: as many as the cores and the memory allow")
    parser.epilog = "--report, --case, --group and --error may be repeated."


def run(options: argparse.Namespace) -> int:
    checkpoint = Path(os.path.abspath(os.path.expanduser(options.checkpoint)))
    _check_usage(options, checkpoint)
    _check_outputs(options, checkpoint)
    mebibytes = _size_in_mib(checkpoint)
    project = RunProject(
        checkpoint,
        _settings(options, mebibytes),
        _chosen_groups(options.group, options.case),
        guess_loader(options.loader) if options.loader else None,
        options.program,
    )
    is_one_case = len(options.case) == 1 and "*" not in options.case[0]
    jobs = options.jobs or (1 if is_one_case else default_jobs((_WORKER_MIB + _MEMORY_PER_MIB * mebibytes) * _MIB))
    status, project = _run_project(project, options, jobs)
    if status in _RAN_TO_THE_END:
        print(project.as_permanent_test())
    return _STATUSES.get(status, 1)


def _run_project(project: RunProject, options: argparse.Namespace, jobs: int) -> tuple[int, RunProject]:
    """Return pytest's exit status, and the project with the loader as the workers have found it."""
    note = ""
    while True:
        with _pytest(project, options, jobs) as (process, folder):
            guess = project.loader
            if guess:
                try:
                    loader = await_answer(guess, folder, process)
                except ImportFailed:
                    if jobs == 1:
                        raise
                    note = f"{jobs} workers cannot import {guess.module} side by side, so the run goes on with one job"
                    jobs = 1
                    continue
                project = project._replace(loader=loader)
                if not loader.has_same_test(guess):
                    continue
            if note:
                print(f"ckptguard: {note}", flush=True)
            return process.wait(), project


def _check_usage(options: argparse.Namespace, checkpoint: Path) -> None:
    if not checkpoint.exists():
        raise SettingsError(f"{options.checkpoint}: no such file or folder")
    if bool(options.loader) == bool(options.program):
        raise SettingsError("give either --loader MODULE:FUNCTION, or a program and its arguments after --")
    if options.program:
        program = options.program[0]
        if not shutil.which(program):
            raise SettingsError(f"{program}: {'is not executable' if os.path.exists(program) else 'no such program'}")
        if not any(PLACEHOLDER in argument for argument in options.program):
            raise SettingsError(f"no argument of {program} has {PLACEHOLDER}, so it would never see a damaged file")
        if options.error:
            raise SettingsError("--error is for a Python loader; a program refuses by its exit status")
        if options.mode == OPTIMIZED:
            raise SettingsError("--mode optimized is for a Python loader; a program has no -O mode")
    if options.timeout is not None and not 0 < options.timeout < math.inf:
        raise SettingsError(f"--timeout must be a number of seconds above 0, not {options.timeout:g}")
    if options.jobs is not None and options.jobs < 1:
        raise SettingsError(f"--jobs must be at least 1, not {options.jobs}")
    try:
        Layout.read(checkpoint)
    except (CheckpointError, OSError) as error:
        raise SettingsError(f"{options.checkpoint} cannot serve as the valid checkpoint: {error}") from None


def _check_outputs(options: argparse.Namespace, checkpoint: Path) -> None:
    for report in options.report:
        from pytest_ckptguard.reports.destination import check_report_file

        check_report_file(Path(report).expanduser(), [checkpoint], "--report")
    if options.keep:
        check_output_folder(Path(options.keep).expanduser(), [checkpoint], "--keep")


def _chosen_groups(names: Sequence[str], patterns: Sequence[str]) -> list[str] | None:
    """Return the groups to name in the markers, or None for the default ones. A case may name a group that is off."""
    for name in names:
        if name not in GROUPS:
            raise SettingsError(f"--group: unknown group {name!r}{closest(name, GROUPS)}")
    defaults = [name for name, group in GROUPS.items() if group.is_default]
    named_by_cases = [name for name in GROUPS if any(pattern.startswith(f"{name}/") for pattern in patterns)]
    groups = list(dict.fromkeys(names or [*defaults, *named_by_cases]))
    for pattern in patterns:
        if not any(may_match_in(pattern, group) for group in groups):
            raise SettingsError(f"--case: {pattern!r} matches no case; an id begins with its group, as in file/empty")
    return None if groups == defaults else groups


def _size_in_mib(checkpoint: Path) -> int:
    files = [Path(folder, name) for folder, _, names in os.walk(checkpoint) for name in names] or [checkpoint]
    return math.ceil(sum(file.stat().st_size for file in files if os.path.isfile(file)) / _MIB)


def _settings(options: argparse.Namespace, mebibytes: int) -> dict[str, Any]:
    """Return the settings that differ from the defaults. The limits grow with the checkpoint."""
    defaults = Settings(root=Path())
    settings: dict[str, Any] = {}
    if options.error:
        settings["errors"] = list(
            dict.fromkeys([*defaults.errors, *(name.replace(":", ".") for name in options.error)])
        )
    if mebibytes > defaults.size_limit:
        settings["size-limit"] = mebibytes
    if mebibytes > _SMALL_MIB:
        settings["memory-limit"] = defaults.memory_limit + mebibytes * _MEMORY_PER_MIB
        settings["timeout"] = defaults.timeout + mebibytes // _MIB_PER_SECOND
    if options.timeout:
        settings["timeout"] = int(options.timeout) if options.timeout.is_integer() else options.timeout
    return settings


def _environment(options: argparse.Namespace, jobs: int) -> dict[str, str]:
    """Leave out all that would give pytest the project's options, or only one of the two modes."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    environment.pop("PYTHONOPTIMIZE", None)
    environment["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    environment["CKPTGUARD_PROJECT_ROOT"] = os.getcwd()
    environment["CKPTGUARD_RUN_COMMAND"] = _rerun_command(options)
    environment["CKPTGUARD_RUN_JOBS"] = str(jobs)
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    environment.setdefault("CKPTGUARD_CACHE_DIR", os.path.join(cache, "ckptguard"))
    if jobs > 1:  # else torch and BLAS would start a thread for each core in every worker
        environment.setdefault("OMP_NUM_THREADS", str(max(1, usable_cores() // jobs)))
    if options.program:
        environment["PYTHONDONTWRITEBYTECODE"] = "1"  # it may be a Python script in the working folder
    return environment


def _rerun_command(options: argparse.Namespace) -> str:
    """Return this command for the summary, which puts flags such as --case in the place of {options}."""
    words = ["ckptguard", "run", options.checkpoint]
    timeouts = [f"{options.timeout:g}"] if options.timeout else []
    loaders = [options.loader] if options.loader else []
    for flag, values in (
        ("loader", loaders),
        ("group", options.group),
        ("error", options.error),
        ("timeout", timeouts),
        ("mode", [options.mode] if options.mode else []),
    ):
        for value in values:
            words += [f"--{flag}", value]
    words += ["--exhaustive"] if options.exhaustive else []
    program = ["--", *map(hide_passwords, options.program)] if options.program else []
    return " ".join([*map(quote, words), "{options}", *map(quote, program)])


@contextmanager
def _pytest(
    project: RunProject, options: argparse.Namespace, jobs: int
) -> "Iterator[tuple[subprocess.Popen[bytes], Path]]":
    """Start pytest on the project in a temporary folder, and give the process and the folder."""
    flags = ["-qq", "--tb=no", "-rN", "--disable-warnings"]  # the plugin's summary says all that these would
    # Nothing reads what these gather, and the last would collect the garbage of a large library twice.
    flags += ["-p", "no:cacheprovider", "-p", "no:logging", "-p", "no:unraisableexception"]
    flags += [f"--ckptguard-case={pattern}" for pattern in options.case]
    flags += [f"--ckptguard-report={file}" for file in options.report]
    flags += [f"--ckptguard-keep={options.keep}"] if options.keep else []
    flags += ["--ckptguard-exhaustive"] if options.exhaustive else []
    flags += [f"--ckptguard-mode={options.mode}"] if options.mode and project.loader else []
    if sys.platform != "win32":
        import resource

        # A loader that crashes would leave a core dump in the working folder.
        resource.setrlimit(resource.RLIMIT_CORE, (0, resource.getrlimit(resource.RLIMIT_CORE)[1]))
    folder = Path(os.path.realpath(tempfile.mkdtemp(prefix="ckptguard-run-")))
    try:
        with tied_pytest([*project.write(folder), *flags], folder, env=_environment(options, jobs)) as process:
            try:
                yield process, folder
            except (KeyboardInterrupt, SystemExit) as stop:  # pytest then prints what it has, and writes its reports
                if isinstance(stop, KeyboardInterrupt):  # a terminal has sent that to pytest too
                    with suppress(subprocess.TimeoutExpired):
                        process.wait(timeout=_SECONDS_TO_FINISH)
                process.terminate()
                process.wait()
                raise
    finally:
        remove_tree(folder)
