"""A user's project in a temporary folder, and real pytest processes that run in it."""

import json
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from coverage import CoverageData

SUBTESTS = ["-p", "subtests"] if pytest.version_tuple < (9,) else []
_INHERITED = ("PYTEST_", "PYTHONOPTIMIZE", "COV_CORE", "COVERAGE_", "PYTHONDONTWRITEBYTECODE", "PYTHONHASHSEED")


class Project:
    def __init__(self, folder):
        self.path, self.temporary, self._log = folder / "project", folder / "temporary", folder / "outcomes"
        self.path.mkdir()
        self.temporary.mkdir()
        self.write({"pytest.ini": "[pytest]\npythonpath = . src\n"})

    def write(self, files):
        for name, text in files.items():
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            self._save(self.path / name, textwrap.dedent(text).lstrip("\n"))

    def read(self, name):
        return (self.path / name).read_text(encoding="utf-8")

    def replace(self, name, old, new):
        text = self.read(name)
        assert old in text
        self._save(self.path / name, text.replace(old, new))

    @staticmethod
    def _save(file, text):
        """Python takes its cached bytecode for an edit that keeps the size and falls in the same second."""
        earliest = file.stat().st_mtime + 1 if file.exists() else 0
        file.write_text(text, encoding="utf-8")
        if file.stat().st_mtime < earliest:
            os.utime(file, (earliest, earliest))

    def covered_lines(self, name):
        data = CoverageData(str(self.path / ".coverage"))
        data.read()
        return sorted(data.lines(os.path.realpath(self.path / name)))

    def start(self, *arguments, python=("-m", "pytest"), plugins=("ckptguard",), env=None, **options):
        self._log.unlink(missing_ok=True)
        environment = {name: value for name, value in os.environ.items() if not name.startswith(_INHERITED)}
        environment |= {
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",  # for speed; each test names the plugins that it is about
            "PYTHONPATH": str(Path(__file__).parent),
            "OUTCOME_LOG": str(self._log),
            "COLUMNS": "120",
            "OPENBLAS_NUM_THREADS": "1",  # numpy would start a thread for each core in every process
            **dict.fromkeys(("TMPDIR", "TEMP"), str(self.temporary)),
            **(env or {}),
        }
        named = [word for plugin in ("outcome_log", *plugins) for word in ("-p", plugin)]
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "cwd": self.path, **options}
        command = [sys.executable, *python, *SUBTESTS, *named, *arguments]
        return subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, **options)

    def finish(self, process):
        try:
            output = process.communicate(timeout=240)[0].decode(errors="replace")
        finally:
            process.kill()
        print(output)
        rows = [json.loads(line) for line in self._log.read_text().splitlines()] if self._log.exists() else []
        return Result(process.returncode, output, rows)

    def run(self, *arguments, **options):
        return self.finish(self.start(*arguments, **options))

    def run_with_report(self, *arguments, **options):
        result = self.run(*arguments, "--ckptguard-report=report.json", **options)
        result.report = json.loads(self.read("report.json"))
        # These two cannot be built as root, or where links are refused. The catalogue's own tests cover them.
        result.report["cases"] = [
            case
            for case in result.report["cases"]
            if not (case["verdict"] == "skipped" and re.search("read-only|link", case["case"]))
        ]
        (self.path / "report.json").unlink()
        return result


class Result:
    def __init__(self, code, output, rows):
        self.code = code
        self.output = output
        self.stdout = pytest.LineMatcher(output.splitlines())
        self.report = None
        self.outcomes, self.texts, self.subtests = {}, {}, {}
        self.errors = {}  # of collection and setup, by file
        for nodeid, when, outcome, text, is_subtest in rows:
            if outcome == "failed" and when in ("collect", "setup"):
                self.errors[nodeid.partition("::")[0]] = text
            if when == "collect":
                continue
            name = nodeid.partition("::")[2]
            if is_subtest:
                self.subtests.setdefault(name, []).append((outcome, text))
            elif when == "call" or outcome != "passed":
                self.outcomes[name] = "error" if outcome == "failed" and when != "call" else outcome
                self.texts[name] = self.texts.get(name, "") + text

    def named(self, *outcomes):
        return {name for name, outcome in self.outcomes.items() if outcome in outcomes}

    def verdicts(self, mode="normal", family=None):
        cases = (case for case in self.report["cases"] if case["mode"] == mode and family in (None, case["family"]))
        return {case["case"]: case["verdict"] for case in cases}

    def case(self, case_id, mode="normal", family=None):
        [case] = [
            case
            for case in self.report["cases"]
            if (case["case"], case["mode"]) == (case_id, mode) and family in (None, case["family"])
        ]
        return case
