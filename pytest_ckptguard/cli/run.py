"""``ckptguard run`` tries a loader at once. It writes settings and a test to a temporary folder, and runs pytest."""

import argparse
import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import tomlkit

from pytest_ckptguard.checkpoints.faults.groups import GROUPS
from pytest_ckptguard.cli.loader_import import Loader, find_loader
from pytest_ckptguard.errors import CheckpointError, SettingsError
from pytest_ckptguard.formats.layout import Layout
from pytest_ckptguard.reports.commands import quote
from pytest_ckptguard.reports.write import SUFFIXES
from pytest_ckptguard.settings.locate import OWN_FILE
from pytest_ckptguard.settings.parse import closest
from pytest_ckptguard.settings.values import Settings
from pytest_ckptguard.support.files import display_path, installed_module
from pytest_ckptguard.support.patterns import may_match_in
from pytest_ckptguard.support.scratch import remove_tree
from pytest_ckptguard.support.text import printable_block

_PLACEHOLDER = "{checkpoint}"
_TEST_FILE = "test_ckptguard_run.py"
_SMALL_MIB = 64  # the default limits suit a checkpoint up to this size
_MEMORY_PER_MIB = 8  # a loader may widen 4-bit weights to float32
_MIB_PER_SECOND = 20
_SECONDS_TO_FINISH = 5
# pytest's exit status -> ours. Its 4 is wrong usage, and its 5 a run in which no test was left.
_STATUSES = {0: 0, 4: 2, 5: 2}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "ckptguard run CHECKPOINT [options] --loader MODULE:FUNCTION\n"
        f"       ckptguard run CHECKPOINT [options] -- PROGRAM ARG...   ({_PLACEHOLDER} in an ARG is the path)"
    )
    add = parser.add_argument
    add("checkpoint", metavar="CHECKPOINT", help="a valid checkpoint, file or folder; it is never written to")
    add("--loader", metavar="MODULE:FUNCTION", help="a function that takes a checkpoint's path and loads it")
    add("--report", action="append", default=[], metavar="FILE", help="write a .json, .md or .html report")
    add("--case", action="append", default=[], metavar="PATTERN", help="run only the cases that match")
    add("--group", action="append", default=[], metavar="NAME", help="run only this group; see `ckptguard faults`")
    add("--error", action="append", default=[], metavar="CLASS", help="counts as a refusal, beside ValueError")
    add("--timeout", type=float, metavar="SECONDS", help="for one case; default: 60, and more for a large checkpoint")
    add("--keep", metavar="DIR", help="keep each bad case's files under DIR")
    parser.epilog = "--report, --case, --group and --error may be repeated."


def run(options: argparse.Namespace) -> int:
    checkpoint = Path(os.path.abspath(os.path.expanduser(options.checkpoint)))
    _check_usage(options, checkpoint)
    groups = _chosen_groups(options.group, options.case)
    settings = _settings(options, checkpoint)
    environment = _environment(options)
    folder = Path(os.path.realpath(tempfile.mkdtemp(prefix="ckptguard-run-")))
    try:
        loader = None
        if options.loader:
            loader = find_loader(options.loader, settings.get("errors", ()), folder, environment)
        imports, body = _calling(loader) if loader else _starting(options.program)
        markers = _markers(groups, has_twin=bool(loader))
        _write_project(folder, checkpoint, settings, loader, _test_function(markers, [*imports, body]))
        status = _run_pytest(folder, options, environment)
    finally:
        remove_tree(folder)
    if status in (0, 1):
        print(_permanent_test(checkpoint, settings, loader, imports, _test_function(markers, [body])))
    return status


def _check_usage(options: argparse.Namespace, checkpoint: Path) -> None:
    if not checkpoint.exists():
        raise SettingsError(f"{options.checkpoint}: no such file or folder")
    if bool(options.loader) == bool(options.program):
        raise SettingsError("give either --loader MODULE:FUNCTION, or a program and its arguments after --")
    if options.program:
        program = options.program[0]
        if not shutil.which(program):
            raise SettingsError(f"{program}: {'is not executable' if os.path.exists(program) else 'no such program'}")
        if not any(_PLACEHOLDER in argument for argument in options.program):
            raise SettingsError(f"no argument of {program} has {_PLACEHOLDER}, so it would never see a damaged file")
        if options.error:
            raise SettingsError("--error is for a Python loader; a program refuses by its exit status")
    if options.timeout is not None and not 0 < options.timeout < math.inf:
        raise SettingsError(f"--timeout must be a number of seconds above 0, not {options.timeout:g}")
    for report in options.report:
        if Path(report).suffix.lower() not in SUFFIXES:
            raise SettingsError(f"--report: {report} must end in one of {', '.join(SUFFIXES)}")
    if options.keep and os.path.isfile(options.keep):
        raise SettingsError(f"--keep: {options.keep} is not a folder")
    try:
        Layout.read(checkpoint)
    except (CheckpointError, OSError) as error:
        raise SettingsError(f"{options.checkpoint} cannot serve as the valid checkpoint: {error}") from None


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


def _settings(options: argparse.Namespace, checkpoint: Path) -> dict[str, Any]:
    """Return the settings that differ from the defaults. The limits grow with the checkpoint."""
    defaults = Settings(root=checkpoint)
    settings: dict[str, Any] = {}
    if options.error:
        settings["errors"] = list(
            dict.fromkeys([*defaults.errors, *(name.replace(":", ".") for name in options.error)])
        )
    files = [Path(folder, name) for folder, _, names in os.walk(checkpoint) for name in names] or [checkpoint]
    mebibytes = math.ceil(sum(file.stat().st_size for file in files if os.path.isfile(file)) / 2**20)
    if mebibytes > defaults.size_limit:
        settings["size-limit"] = mebibytes
    if mebibytes > _SMALL_MIB:
        settings["memory-limit"] = defaults.memory_limit + mebibytes * _MEMORY_PER_MIB
        settings["timeout"] = defaults.timeout + mebibytes // _MIB_PER_SECOND
    if options.timeout:
        settings["timeout"] = int(options.timeout) if options.timeout.is_integer() else options.timeout
    return settings


def _environment(options: argparse.Namespace) -> dict[str, str]:
    """Leave out all that would give pytest the project's options, or only one of the two modes."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    environment.pop("PYTHONOPTIMIZE", None)
    environment["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    environment["CKPTGUARD_PROJECT_ROOT"] = os.getcwd()
    environment["CKPTGUARD_RUN_COMMAND"] = _rerun_command(options)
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
    ):
        for value in values:
            words += [f"--{flag}", value]
    program = ["--", *options.program] if options.program else []
    return " ".join([*map(quote, words), "{options}", *map(quote, program)])


def _calling(loader: Loader) -> tuple[list[str], str]:
    """Return the imports and the body of a test that calls the loader."""
    imports = [f"from {loader.module} import {loader.function.partition('.')[0]}"]
    call = f"{loader.function}({'str(checkpoint)' if loader.takes_str else 'checkpoint'})"
    if loader.is_async:
        return ["import asyncio", *imports], f"return asyncio.run({call})"
    return imports, f"return {call}"


def _starting(program: Sequence[str]) -> tuple[list[str], str]:
    """Return the imports and the body of a test that starts the program."""
    arguments = []
    for argument in program:
        if argument == _PLACEHOLDER:
            arguments.append("checkpoint")
        elif _PLACEHOLDER in argument:
            escaped = [text.replace("{", "{{").replace("}", "}}") for text in argument.split(_PLACEHOLDER)]
            arguments.append("f" + _literal(_PLACEHOLDER.join(escaped)))
        else:
            arguments.append(_literal(argument))
    return ["from pytest_ckptguard import run_program"], f"run_program([{', '.join(arguments)}])"


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text.isprintable() else ascii(text)


def _markers(groups: Sequence[str] | None, has_twin: bool) -> list[str]:
    markers = []
    for marker, is_valid in (("malformed_checkpoints", False), ("valid_variants", True)):
        own = [name for name in groups or () if GROUPS[name].is_valid == is_valid]
        keywords = ([f"groups={json.dumps(own)}"] if own else []) + ([] if has_twin else ["optimized=False"])
        if own or groups is None:
            markers.append(f"@pytest.mark.{marker}" + (f"({', '.join(keywords)})" if keywords else ""))
    return markers


def _test_function(markers: Sequence[str], body: Sequence[str]) -> str:
    return "\n".join([*markers, "def test_loader(checkpoint):", *(f"    {line}" for line in body)])


def _write_project(
    folder: Path, checkpoint: Path, settings: Mapping[str, Any], loader: Loader | None, test: str
) -> None:
    """The test imports the loader in its body, which spares pytest's own process that import."""
    lines = ["import pathlib", "import pytest"]
    if loader:
        lines += [f"from {Loader.__module__} import prepare_imports", f"prepare_imports({loader.folders!a})"]
        if loader.file and installed_module(loader.file):  # so that the package counts as the project's own code
            settings = {**settings, "boundary": [Path(loader.file).as_posix()]}
    lines += ["@pytest.fixture", f"def valid_checkpoint(): return pathlib.Path({str(checkpoint)!a})", test]
    (folder / _TEST_FILE).write_text("\n".join(lines) + "\n", encoding="utf-8")
    (folder / OWN_FILE).write_text(tomlkit.dumps(settings), encoding="utf-8")
    (folder / "pytest.ini").write_text("[pytest]\n", encoding="utf-8")


def _run_pytest(folder: Path, options: argparse.Namespace, environment: Mapping[str, str]) -> int:
    command = [sys.executable, "-m", "pytest", str(folder / _TEST_FILE), "-c", str(folder / "pytest.ini")]
    command += [f"--rootdir={folder}", "--noconftest", "--import-mode=importlib", "-p", "ckptguard"]
    command += ["-qq", "--tb=no", "-rN", "--disable-warnings"]  # the plugin's summary says all that these would
    command += [f"--ckptguard-case={pattern}" for pattern in options.case]
    command += [f"--ckptguard-report={file}" for file in options.report]
    command += [f"--ckptguard-keep={options.keep}"] if options.keep else []
    if sys.platform != "win32":
        import resource

        # A loader that crashes would leave a core dump in the working folder.
        resource.setrlimit(resource.RLIMIT_CORE, (0, resource.getrlimit(resource.RLIMIT_CORE)[1]))
    with subprocess.Popen(command, env=environment) as process:
        try:
            return _STATUSES.get(process.wait(), 1)
        except KeyboardInterrupt:  # a terminal has sent it to pytest too, which prints what it has
            with suppress(subprocess.TimeoutExpired):
                process.wait(timeout=_SECONDS_TO_FINISH)
            raise
        finally:
            process.terminate()
            process.wait()


def _permanent_test(
    checkpoint: Path, settings: Mapping[str, Any], loader: Loader | None, imports: Sequence[str], test: str
) -> str:
    here = Path.cwd()
    shown = {**settings, "checkpoints": display_path(checkpoint, here)}
    if loader and loader.file and loader.file.endswith(".py") and not installed_module(loader.file):
        shown["boundary"] = [display_path(loader.file, here)]
    blocks = [
        f"\nTo make this a permanent test, put this in {OWN_FILE}, best with a tiny checkpoint:\n",
        printable_block(tomlkit.dumps(shown)),
        "\nand this in tests/test_loader.py. Then run `python -m pytest -p ckptguard`.\n",
        printable_block("\n".join(["import pytest", *imports, "", "", test])),
    ]
    return "\n".join(blocks)
