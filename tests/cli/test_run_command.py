import json
import os
import re
import shlex
import subprocess
import sys
import textwrap
import time
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from types import SimpleNamespace

import psutil
import pytest
from guard_projects import run_command, write
from option_runs import needs_transformers
from small_decoder import valid_checkpoint

from pytest_ckptguard import Checkpoint
from pytest_ckptguard.cli import loader_import, run
from pytest_ckptguard.errors import SettingsError

pytest.importorskip("safetensors")

ONE_CASE = ("--case=file/empty:model.safetensors", "--mode=normal", "--jobs=1")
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
        "notes.md": "## ckptguard\n\nMine.",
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
    done = ckptguard_run(root, "my model", *arguments, *ONE_CASE, "--mode=optimized")
    assert done.returncode == 0, done.stdout
    assert list(verdicts(root / "out.json")) == [("file/empty:model.safetensors", "optimized")]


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
        ("--loader zoo:load --group heder", "did you mean 'header'?"),
        ("--loader zoo:load --case empty", "matches no case"),
        ("--loader zoo:load --timeout 0", "above 0"),
        ("--loader zoo:load --jobs 0", "at least 1"),
        ("--loader zoo:load --report out.txt", "must end in"),
        ("--loader zoo:load --report notes.md", "notes.md exists and is not a report"),
        ("--loader zoo:load --report 'my model/new.json'", "over or into"),
        ("--loader zoo:load --keep 'my model/sub'", "over or into"),
        ("--loader zoo:load --keep notes.md", "is not a folder"),
        (f"--mode optimized -- {shlex.quote(sys.executable)} {{checkpoint}}", "a program has no -O mode"),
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
    monkeypatch.setattr(run, "_size_in_mib", lambda _: 2000)
    monkeypatch.setattr(run, "_run_project", lambda project, *_: (0, project))
    output = run_command(root, "run", "my model", "--", sys.executable, "{checkpoint}").output
    assert "size-limit = 2000\n    memory-limit = 20096\n    timeout = 160\n" in output


@pytest.mark.parametrize(
    ("loader", "errors", "words"),
    [
        ("zo:load", [], "No module named 'zo'"),
        ("zoo:lod", [], "did you mean 'load'?"),
        ("zoo:json", [], "is not a function"),
        ("zoo:load_with", [], "missing a required argument: 'device'"),
        ("zoo:load", ["zoo.Bad"], "'zoo.Bad' is no exception class"),
    ],
)
def test_a_worker_tells_why_a_loader_cannot_be_used(root, monkeypatch, loader, errors, words):
    monkeypatch.chdir(root)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(SourceFileLoader, "set_data", SourceFileLoader.set_data)
    monkeypatch.setitem(sys.modules, "zoo", None)  # so that the import is undone
    monkeypatch.delitem(sys.modules, "zoo")
    monkeypatch.setattr(loader_import, "time", SimpleNamespace(sleep=sys.exit))  # where it waits to be killed
    guess = loader_import.guess_loader(loader)
    with pytest.raises(SystemExit):
        loader_import.ImportedLoader(guess, errors, root).answer()
    with pytest.raises(SettingsError, match=re.escape(words)):
        loader_import.await_answer(guess, root, SimpleNamespace(poll=lambda: None))


@pytest.mark.parametrize(("module", "words"), [("broken", "cannot import broken: OSError: one"), ("fatal", "crashed")])
def test_a_loader_that_cannot_be_imported_is_wrong_usage(root, module, words):
    write(root, {"fatal.py": "import os; os._exit(9)"})
    done = ckptguard_run(root, "my model", "--loader", f"{module}:load", "--jobs=1", "--group=file")
    assert (done.returncode, done.stderr.count("\n"), words in done.stderr) == (2, 1, True)
    assert "first harmful gap" not in done.stdout


def test_token_ids_are_passed_also_where_the_source_does_not_show_the_parameter(root):
    write(root, {"facade.py": "from zoo import logits", "zoo.py": """
        def logits(path, *, token_ids):
            open("ids.json", "w").write(str(token_ids))
            return [[float(each)] for each in token_ids]
    """})  # fmt: skip
    done = ckptguard_run(root, "my model", "--loader", "facade:logits", *ONE_CASE)
    assert "def test_loader(checkpoint, token_ids):" in done.stdout
    assert "return logits(checkpoint, token_ids=token_ids)" in done.stdout
    assert {type(each) for each in json.loads((root / "ids.json").read_text())} == {int}


@needs_transformers
def test_an_output_of_the_wrong_shape_is_wrong_usage(root):
    valid_checkpoint("llama").write(root / "llama")
    write(root, {"odd.py": "def logits(path, token_ids): return [[0.5, 1.5]] * len(token_ids)"})
    done = ckptguard_run(root, "llama", "--loader=odd:logits", "--group=options", "--jobs=1")
    assert done.returncode == 2
    assert re.search(r"\(24, 2\).*\(24, 41\)", done.stdout)
    assert "permanent test" not in done.stdout


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL, and a colon in a folder's name")
def test_a_killed_command_leaves_nothing_behind_in_any_temporary_folder(root):
    write(root, {"slow.py": "import os, time\ndef load(path):\n    open('asleep', 'w').close()\n    time.sleep(50)"})
    temporary = root / "tmp[1] a::b $HOME"
    temporary.mkdir()
    command = [sys.executable, "-m", "pytest_ckptguard", "run", "my model", "--loader", "slow:load", *ONE_CASE]
    with psutil.Popen(command, cwd=root, env=os.environ | {"TMPDIR": str(temporary)}) as process:
        wait_for(lambda: (root / "asleep").exists() or process.poll() is not None)
        started = process.children(recursive=True)
        process.kill()
    assert len(started) >= 2
    wait_for(lambda: not any(map(is_running, started)) and not any(temporary.iterdir()))


def wait_for(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False
