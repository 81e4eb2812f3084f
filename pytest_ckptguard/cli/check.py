"""``ckptguard check`` lists the findings in the boundary."""

import argparse
import gc
import os
import sys
from pathlib import Path

from pytest_ckptguard.cli.target import PATHS_HELP, Target
from pytest_ckptguard.guard.messages import describe_findings, describe_problem, next_step
from pytest_ckptguard.guard.scan import Scan
from pytest_ckptguard.support.files import display_path
from pytest_ckptguard.support.results import Run
from pytest_ckptguard.support.text import counted, printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="*", metavar="PATH", help=PATHS_HELP)
    parser.add_argument("--format", choices=("text", "json", "github"), default="text", help="default: text")


def run(options: argparse.Namespace) -> int:
    gc.disable()  # syntax trees have no cycles, and looking for some takes an eighth of the time
    try:
        target = Target(options.paths)
        scan = target.scan()
    finally:
        gc.enable()
    if options.format == "json":
        from pytest_ckptguard.reports.json_report import render_json

        sys.stdout.write(render_json(Run(guard=scan.findings, problems=scan.problems, guard_ran=True)))
    else:
        if options.format == "github":
            _annotate(scan, target)
        print(describe_scan(scan, target))  # GitHub shows only ten annotations, so the list follows there too
    return int(fails(scan))


def fails(scan: Scan) -> bool:
    return bool(scan.problems) or any(not finding.known for finding in scan.findings)


def describe_scan(scan: Scan, target: Target) -> str:
    new = target.seen_from(target.working_folder, [finding for finding in scan.findings if not finding.known])
    lines = [describe_findings(new)] if new else []
    lines += [f"error: {printable(problem)}" for problem in scan.problems]
    if not target.regions:
        why = "." if lines else ": none of the paths is in the boundary. To check one, add it to `boundary`."
        return "\n".join([*lines, f"No file was checked{why}"])
    known = len(scan.findings) - len(new)
    noun = "new finding" if known else "finding"
    tally = [counted(len(new), noun) if new else f"no {noun}s"]
    if known:
        tally.append(f"{known:,} in the baseline")
    if scan.problems:
        tally.append(counted(len(scan.problems), "error"))
    return "\n".join([*lines, f"Checked {counted(len(target.regions), 'file')}: {', '.join(tally)}."])


def _annotate(scan: Scan, target: Target) -> None:
    workspace = Path(os.environ.get("GITHUB_WORKSPACE") or target.working_folder)
    if not target.working_folder.is_relative_to(workspace):
        workspace = target.working_folder
    for finding in target.seen_from(workspace, scan.findings):
        if not finding.known:
            place = f"file={_property(finding.path)},line={finding.line},col={finding.column}"
            message = f"{describe_problem(finding)}. {next_step(finding)}"
            print(f"::error {place},title=ckptguard {finding.rule}::{_data(message)}")
    place = f"file={_property(display_path(target.settings.file, workspace))}," if target.settings.file else ""
    for problem in scan.problems:
        print(f"::error {place}title=ckptguard::{_data(problem)}")


def _data(text: str) -> str:
    return printable(text).replace("%", "%25")


def _property(text: str) -> str:
    return _data(text).replace(":", "%3A").replace(",", "%2C")
