import json
import os
import subprocess
import sys
from importlib.metadata import version

import pytest
from guard_projects import needs_posix, run_command, scan, write

from pytest_ckptguard.settings.baseline import Baseline


@pytest.fixture
def root(tmp_path):
    write(
        tmp_path,
        {
            "ckptguard.toml": "boundary = 'zoo'",
            "zoo/a.py": "def load(x):\n    assert x, 'é'\n",
            "zoo/clean.py": "",
            "other.py": "def f(): assert 1\ndef g(): assert 2\n",
        },
    )
    return tmp_path


def test_text_names_files_from_the_working_folder(root):
    status, output, _ = run_command(root / "zoo", "check")
    assert status == 1
    assert output.startswith("a.py:2:5: python -O removes this assert")
    assert output.endswith("Checked 2 files: 1 finding.\n")


def test_json_names_files_from_the_settings(root):
    report = json.loads(run_command(root / "zoo", "check", "--format", "json").output)
    assert report["guard"] == [{"path": "zoo/a.py", "line": 2, "rule": "assert", "function": "load", "known": False}]
    assert (report["version"], report["complete"], report["cases"]) == (1, True, [])


def test_github_annotations_are_escaped_and_followed_by_the_list(root, monkeypatch):
    write(root, {"zoo/b,100%.py": "assert x", "ckptguard.toml": "boundary = ['zoo', 'gone']"})
    monkeypatch.setenv("GITHUB_WORKSPACE", str(root))
    lines = run_command(root / "zoo", "check", "--format=github").output.splitlines()
    assert lines[1].startswith("::error file=zoo/b%2C100%25.py,line=1,col=1,title=ckptguard assert::python -O removes")
    assert lines[2].startswith("::error file=ckptguard.toml,title=ckptguard::the `boundary` entry 'gone'")
    assert lines[3].startswith("a.py:2:5: ")


@pytest.mark.parametrize(
    ("path", "status", "ending"),
    [
        ("zoo/clean.py", 0, "Checked 1 file: no findings."),
        ("zoo/a*.py", 1, "Checked 1 file: 1 finding."),
        (".", 1, "Checked 2 files: 1 finding."),
        (
            "other.py",
            0,
            "No file was checked: none of the paths is in the boundary. To check one, add it to `boundary`.",
        ),
    ],
)
def test_paths_narrow_the_boundary(root, path, status, ending):
    result = run_command(root, "check", path)
    assert (result.status, result.output.splitlines()[-1]) == (status, ending)


def test_with_no_command_it_lists_the_commands(root):
    result = run_command(root)
    assert result.status == 2
    assert "turn the boundary's asserts into raises" in result.errors


def test_without_settings_paths_are_the_boundary(root):
    (root / "ckptguard.toml").unlink()
    (root / "empty").mkdir()
    assert run_command(root, "check", "other.py::g", "zoo").output.endswith("Checked 3 files: 2 findings.\n")
    assert run_command(root, "check", "empty").status == 1
    status, _, errors = run_command(root, "check")
    assert status == 2
    assert "give paths, or run `ckptguard init`" in errors


@pytest.mark.parametrize(
    ("files", "arguments", "words"),
    [
        ({}, ["gone.py"], "gone.py: no such file or folder"),
        ({}, ["zoo/a.py::load"], "select functions in the settings"),
        ({"ckptguard.toml": "boundry = 'zoo'"}, [], "did you mean 'boundary'?"),
        ({"ckptguard-baseline.json": "{"}, [], "the baseline is damaged"),
    ],
)
def test_wrong_usage(root, files, arguments, words):
    write(root, files)
    status, output, errors = run_command(root, "check", *arguments)
    assert (status, output) == (2, "")
    assert words in errors


def test_known_findings_pass_and_new_or_fixed_ones_fail(root):
    baseline = Baseline()
    baseline.replace_findings(scan(root, ["zoo"]).findings)
    baseline.write(root / "ckptguard-baseline.json")
    assert run_command(root, "check")[:2] == (0, "Checked 2 files: no new findings, 1 in the baseline.\n")
    write(root, {"zoo/clean.py": "assert y"})
    assert run_command(root, "check").status == 1
    write(root, {"zoo/clean.py": ""})
    (root / "zoo/a.py").unlink()
    for paths in ([], ["zoo"]):
        status, output, _ = run_command(root, "check", *paths)
        assert status == 1
        assert "the baseline lists `assert: x` in load" in output
    assert run_command(root, "check", "zoo/clean.py").status == 0


def test_as_a_module_on_an_ascii_console_it_imports_nothing_heavy(root):
    command = [sys.executable, "-X", "importtime", "-m", "pytest_ckptguard", "check"]
    process = subprocess.run(
        command, cwd=root, capture_output=True, text=True, env=os.environ | {"PYTHONIOENCODING": "ascii"}
    )
    assert process.returncode == 1
    assert r"assert x, '\xe9'" in process.stdout
    assert not {"libcst", "numpy", "pytest"} & set(process.stderr.split())


def test_version(root):
    assert run_command(root, "--version")[:2] == (0, f"ckptguard {version('pytest-ckptguard')}\n")


def test_faults(root):
    status, output, _ = run_command(root, "faults")
    assert status == 0
    assert "grow-first" in output


@needs_posix
@pytest.mark.parametrize("arguments", [["check"], ["check", "--format=github"], ["fix"]])
def test_text_from_source_files_stays_text(root, arguments):
    write(root, {"zoo/b\n::error::x\x1b.py": b"assert (x, '\x1b[2J ##[error]')\n", "zoo/c.py": b"assert x\n\x1b"})
    lines = run_command(root, *arguments).output.splitlines()
    assert any(r"b\n" in line for line in lines)
    assert not [line for line in lines if "\x1b" in line or "##[" in line or line.startswith("::error::")]
