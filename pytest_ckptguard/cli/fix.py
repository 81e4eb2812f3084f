"""``ckptguard fix`` turns the asserts in the boundary into raises."""

import argparse
import difflib
import io
import os
import sys
from collections.abc import Iterator, Sequence

from pytest_ckptguard.cli.check import describe_scan, fails
from pytest_ckptguard.cli.target import PATHS_HELP, Target
from pytest_ckptguard.errors import SettingsError
from pytest_ckptguard.guard.fix.affected import AffectedLine, find_uses_of_assertion_error
from pytest_ckptguard.guard.fix.error_class import ErrorClass
from pytest_ckptguard.guard.fix.files import FileChange, plan_change, write_change
from pytest_ckptguard.guard.fix.style import ProjectStyle
from pytest_ckptguard.guard.fix.verify import CannotFix
from pytest_ckptguard.guard.rules import ASSERT, UNREADABLE
from pytest_ckptguard.guard.scan import problem_with
from pytest_ckptguard.support.files import display_path, installed_module
from pytest_ckptguard.support.text import counted, printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="*", metavar="PATH", help=PATHS_HELP)
    parser.add_argument("--diff", action="store_true", help="print the changes and write nothing")
    parser.add_argument(
        "--error", default="ValueError", metavar="CLASS", help="the class to raise; default: ValueError"
    )


def run(options: argparse.Namespace) -> int:
    error, only_diff = ErrorClass.parse(options.error), options.diff
    target = Target(options.paths)
    root = target.settings.root
    for entry in target.boundary.entries:
        if entry.setting == "exclude" and (problem := problem_with(entry, target.boundary)):
            raise SettingsError(f"{problem}\nNothing was changed, since that entry may be meant to protect some code.")
    notes = []
    if not error.is_found(root):
        notes.append(f"warning: the source of {error.module} was not found; make sure that it has {error.name}")
    scan = target.scan()
    wanted = {finding.path for finding in scan.findings if finding.rule in (ASSERT, UNREADABLE)}
    changes = []
    missing_tools: set[str] = set()
    for region in target.regions:
        if display_path(region.path, root) not in wanted:
            continue
        name = display_path(region.path, target.working_folder)
        if installed_module(display_path(region.path, root)):
            notes.append(f"{name}: left alone, because it belongs to an installed package")
            continue
        style = ProjectStyle(region.path)
        try:
            change = plan_change(region, error, style)
            if change.result.fixed and only_diff:
                sys.stdout.buffer.writelines(_diff(name, change))
            elif change.result.fixed:
                write_change(change)
        except CannotFix as failure:
            notes.append(f"{name}: left alone, because {failure}")
            continue
        if change.result.fixed:
            changes.append(change)
            missing_tools.update(style.missing_tools)
        notes += [f"{name}:{line}: assert left alone, because {reason}" for line, reason in change.result.left]
    if changes and not only_diff:
        scan = target.scan()
    notes += _describe_changes(changes, target, error, only_diff)
    notes += [
        f"warning: {tool} is not installed here, so run it on the changed files" for tool in sorted(missing_tools)
    ]
    notes = [printable(note) for note in notes]
    if not (changes and only_diff):
        notes.append(describe_scan(scan, target))
    sys.stdout.flush()
    print("\n".join(notes), file=sys.stderr if only_diff else sys.stdout)
    return int(bool(changes) or fails(scan))


def _describe_changes(
    changes: Sequence[FileChange], target: Target, error: ErrorClass, only_diff: bool
) -> Iterator[str]:
    if not changes:
        yield "Nothing was changed."
        return
    verb = "Would fix" if only_diff else "Fixed"
    for change in changes:
        name = display_path(change.path, target.working_folder)
        yield f"{name}: {verb.lower()} {counted(len(change.result.fixed), 'assert')}"
    catches = f"catches {error.name}, which a check in its `try` now raises"
    affected = [AffectedLine(change.path, line, catches) for change in changes for line in change.new_catchers]
    if error.name != "AssertionError":
        affected += find_uses_of_assertion_error(_project_folders(target))
    if affected:
        yield f"These checks raise {error.name} in place of AssertionError. Review the code that may depend on that:"
    for path, line, effect in sorted(affected):
        yield f"  {display_path(path, target.working_folder)}:{line}: {effect}"
    total = sum(len(change.result.fixed) for change in changes)
    yield f"{verb} {counted(total, 'assert')} in {counted(len(changes), 'file')}."


def _project_folders(target: Target) -> set[str]:
    root = target.settings.root
    if target.settings.file:
        return {str(root)}
    return {str(root if path.is_relative_to(root) else path if path.is_dir() else path.parent) for path in target.paths}


def _diff(name: str, change: FileChange) -> Iterator[bytes]:
    """In the file's own bytes, so that ``git apply`` takes it."""
    before, after = (io.BytesIO(data).readlines() for data in (change.before, change.after))
    for line in difflib.diff_bytes(
        difflib.unified_diff, before, after, os.fsencode(f"a/{name}"), os.fsencode(f"b/{name}")
    ):
        yield line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n"
