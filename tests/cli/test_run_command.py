import json
import os
import re
import shlex
import subprocess
import sys
import textwrap

import pytest
from guard_projects import run_command, write

from pytest_ckptguard import Checkpoint
from pytest_ckptguard.cli import run

pytest.importorskip("safetensors")

ZOO = """
    import json
    from safetensors.numpy import load_file

    def load(folder):
        config = json.loads((folder / "config.json").read_text())
        weights = load_file(folder / "model.safetensors")
        assert weights["embed.weight"].shape == (config["vocab_size"], config["hidden_size"])
        return weights

    class Model:
        @classmethod
        async def open(cls, folder: str):
            return load_file(folder + "/model.safetensors")

    def load_with(folder, device): ...
"""
PROGRAM = """
    import os, sys
    size = os.path.getsize(sys.argv[1].removeprefix("--weights="))
    if size == 0 and os.name == "nt":
        os._exit(0xC0000409 - 2**32)  # the status of an abort on Windows; under Wine an abort gives 3
    if size == 0:
        os.abort()
"""


@pytest.fixture
def root(tmp_path):
    hostile = {
        "conftest.py": "raise SystemExit('the conftest ran')",
        "pytest.ini": "[pytest]\naddopts = --no-such-flag",
        "ckptguard.toml": "no-such-key = 1",
    }
    write(tmp_path, {"src/zoo.py": ZOO, "program.py": PROGRAM, "broken.py": "raise OSError('one\\ntwo')", **hostile})
    Checkpoint.synthetic({"vocab_size": 37, "hidden_size": 16}, {"embed.weight": (37, 16)}).write(tmp_path / "my model")
    return tmp_path


def ckptguard_run(root, *arguments):
    command = [sys.executable, "-m", "pytest_ckptguard", "run", *arguments]
    environment = os.environ | {"PYTEST_ADDOPTS": "--no-such-flag", "PYTHONDONTWRITEBYTECODE": ""}
    return subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True)


def verdicts(report):
    return {(case["case"], case["mode"]): case["verdict"] for case in json.loads(report.read_bytes())["cases"]}


def test_it_lists_the_gaps_of_both_modes_and_its_hints_work(root, tmp_path_factory):
    before = sorted(root.rglob("*"))
    report = tmp_path_factory.mktemp("out") / "report.json"
    done = ckptguard_run(root, "my model", "--loader", "zoo:load", "--group", "tensor-shape", "--report", report)
    assert done.returncode == 1
    assert sorted(root.rglob("*")) == before
    assert {(mode, verdict) for (_, mode), verdict in verdicts(report).items()} == {
        ("normal", "assert"),
        ("optimized", "accepted"),
    }
    assert " src/zoo.py:7" in done.stdout
    assert "ckptguard-run-" not in done.stdout

    hint = re.search(r"ckptguard run (.*--case.*)", done.stdout)[1]
    assert ckptguard_run(root, *shlex.split(hint), "--report", report).returncode == 1
    assert len(verdicts(report)) == 2

    _, settings, test = re.split(r"(?m)^(?:To make this a permanent test|and this in).*\n", done.stdout)
    write(root, {"ckptguard.toml": settings, "test_a.py": textwrap.dedent(test), "pytest.ini": "", "conftest.py": ""})
    command = [sys.executable, "-m", "pytest", "-p", "ckptguard", "-o", "pythonpath=src", "--collect-only", "-q"]
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    collected = subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True)
    assert "test_a.py::test_loader[default-tensor-shape][-O]" in collected.stdout


def test_an_async_method_that_takes_a_string_and_has_its_own_error(root):
    arguments = ["--loader", "src/zoo.py:Model.open", "--error", "safetensors.SafetensorError", "--report", "out.json"]
    done = ckptguard_run(root, "my model", *arguments, "--case", "file/empty:model.safetensors")
    assert done.returncode == 0, done.stdout
    assert len(verdicts(root / "out.json")) == 2


def test_a_program_has_no_twin_and_its_abort_is_a_crash(root):
    program = [sys.executable, "-S", "program.py", "--weights={checkpoint}/model.safetensors"]
    options = ["--case", "file/empty:model.safetensors", "--report", "out.json", "--keep", "kept"]
    done = ckptguard_run(root, "my model", *options, "--", *program)
    assert done.returncode == 1
    assert verdicts(root / "out.json") == {("file/empty:model.safetensors", "normal"): "crashed"}
    assert [file.stat().st_size for file in (root / "kept").rglob("model.safetensors")] == [0]
    assert 'f"--weights={checkpoint}/model.safetensors"' in done.stdout


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("", "give either --loader"),
        ("--loader zoo", "must be MODULE:FUNCTION"),
        ("--loader zo:load", "No module named 'zo'"),
        ("--loader broken:load", "cannot import broken: OSError: one"),
        ("--loader zoo:lod", "did you mean 'load'?"),
        ("--loader zoo:json", "is not a function"),
        ("--loader zoo:load_with", "missing a required argument: 'device'"),
        ("--loader zoo:load --error zoo.Bad", "'zoo.Bad' is no exception class"),
        ("--loader zoo:load --group heder", "did you mean 'header'?"),
        ("--loader zoo:load --case empty", "matches no case"),
        ("--loader zoo:load --timeout 0", "above 0"),
        ("--loader zoo:load --report out.txt", "must end in"),
        ("-- no-such-program {checkpoint}", "no such program"),
        (f"-- {shlex.quote(sys.executable)} program.py", "has {checkpoint}"),
    ],
)
def test_wrong_usage_is_one_line(root, arguments, words):
    status, output, errors = run_command(root, "run", "my model", *shlex.split(arguments))
    assert (status, output, errors.count("\n")) == (2, "", 1)
    assert words in errors


@pytest.mark.parametrize(("path", "words"), [("gone", "gone: no such file"), ("empty", "holds no file of weights")])
def test_a_path_that_is_no_checkpoint(root, path, words):
    (root / "empty").mkdir()
    status, output, errors = run_command(root, "run", path, "--loader", "zoo:load")
    assert (status, output, errors.count("\n")) == (2, "", 1)
    assert words in errors


def test_the_limits_grow_with_the_checkpoint(root, monkeypatch):
    with open(root / "big.raw", "wb") as file:
        file.write(b"a format of its own")
        file.truncate(2000 << 20)
    monkeypatch.setattr(run, "_run_pytest", lambda *_: 0)
    output = run_command(root, "run", "big.raw", "--", sys.executable, "{checkpoint}").output
    assert "size-limit = 2000\n    memory-limit = 20096\n    timeout = 160\n" in output
