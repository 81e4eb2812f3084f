"""Run the examples as a user would, each in a pytest process of its own."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"


class ExampleRun(NamedTuple):
    code: int
    output: str
    report: dict

    def verdicts(self, **wanted):
        return {case["verdict"] for case in self.report["cases"] if wanted.items() <= case.items()}

    def every(self, key):
        return {case[key] for case in self.report["cases"]}


def copy_of(example, folder):
    return shutil.copytree(EXAMPLES / example, folder / example, ignore=shutil.ignore_patterns("__pycache__", ".*"))


def run_python(folder, *arguments, autoload=False):
    # The outer run's flags are not the example's, and without bytecode each -O worker compiles numpy again.
    dropped = ("PYTEST_", "PYTHONDONTWRITEBYTECODE")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(dropped)}
    flags = "-p no:cacheprovider"
    if not autoload:  # the other plugins of the test extra take longer to import than an example takes to run
        environment["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
        flags += " -p ckptguard" + (" -p subtests" if pytest.version_tuple < (9,) else "")
    return subprocess.run(
        [sys.executable, *arguments],
        cwd=folder,
        env=environment | {"PYTEST_ADDOPTS": flags, "COLUMNS": "80", "PYTHONUTF8": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        timeout=300,
    )


def run_pytest(folder, scratch, *arguments, autoload=False):
    report = scratch / "report.json"
    report.unlink(missing_ok=True)
    done = run_python(folder, "-m", "pytest", f"--ckptguard-report={report}", *arguments, autoload=autoload)
    assert report.exists(), done.stdout
    return ExampleRun(done.returncode, done.stdout, json.loads(report.read_bytes()))
