"""Build commands that repeat a part of a run. Each can be pasted into the shell where the run was started."""

import os
import posixpath
import shlex

from pytest_ckptguard.checkpoints.faults.groups import BOTH_MODES
from pytest_ckptguard.support.results import DEFAULT_FAMILY, CaseResult, Run


def rerun(case: CaseResult, run: Run) -> str:
    """Return the command that runs this case alone."""
    if case.group == BOTH_MODES:  # it has no item of its own
        function = quote(run.test_prefix + case.test.partition("[")[0])
        if run.run_command:
            return with_options(run, "--group=valid")
        return f"{run.command} {function}" + ("" if case.family == DEFAULT_FAMILY else f" -k {quote(case.family)}")
    # What a report has to escape cannot be pasted, but the pattern's "?" matches it.
    pattern = "".join(character if character.isprintable() else "?" for character in case.case)
    pattern = pattern.replace("##", "?#").replace(" ::", " ?:")
    if run.run_command:
        return with_options(run, f"--case={quote(pattern)}")
    return f"{run.command} {quote(run.test_prefix + case.test)} --ckptguard-case={quote(pattern)}"


def with_options(run: Run, options: str) -> str:
    """Return the command that runs all checkpoint tests once more."""
    if run.run_command:
        return run.run_command.replace("{options}", options)
    # The tests are named by folder, since the guard stays out of a run of one file.
    folders = {posixpath.dirname(item.test.partition("::")[0]) for item in run.items}
    common = posixpath.commonpath(list(folders)) if folders else ""
    return f"{on_folder(run.command, run.test_prefix + common)} {options}"


def on_folder(command: str, folder: str) -> str:
    folder = posixpath.normpath(folder)
    return command if folder == "." else f"{command} {quote(folder)}"


def quote(argument: str) -> str:
    """Quote an argument for this system's shell, if it needs that."""
    quoted = shlex.quote(argument)
    return f'"{argument}"' if os.name == "nt" and quoted != argument else quoted
