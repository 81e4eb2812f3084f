import os
import shutil
import signal
import subprocess
import sys

import pytest
from guard_projects import needs_posix, run_command, write

BEFORE = "def load(x):\n    assert x, 'é'\n"
AFTER = "def load(x):\n    if not x:\n        raise ValueError('é')\n"


@pytest.fixture
def root(tmp_path):
    write(tmp_path, {"ckptguard.toml": "boundary = 'zoo'", "zoo/a.py": BEFORE})
    return tmp_path


def text_of(path):
    return path.read_bytes().decode()


@pytest.mark.parametrize(
    ("head", "encoding", "line_end"),
    [("", "utf-8-sig", "\r\n"), ("# coding: latin-1\n", "latin-1", "\n"), ("\f", "utf-8", "\r")],
)
def test_a_file_keeps_its_form_and_a_second_run_changes_nothing(root, head, encoding, line_end):
    before, after = ((head + text).replace("\n", line_end).encode(encoding) for text in (BEFORE, AFTER))
    write(root, {"zoo/a.py": before})
    for status in (1, 0):
        assert run_command(root, "fix").status == status
        assert (root / "zoo/a.py").read_bytes() == after


@needs_posix
def test_modes_and_links_stay(root):
    write(root, {"real.py": BEFORE})
    (root / "real.py").chmod(0o751)
    (root / "zoo/link.py").symlink_to("../real.py")
    os.link(root / "zoo/a.py", root / "hard.py")
    run_command(root, "fix")
    assert text_of(root / "real.py") == text_of(root / "hard.py") == AFTER
    assert (root / "real.py").stat().st_mode & 0o777 == 0o751
    assert (root / "zoo/link.py").is_symlink()
    assert (root / "zoo/a.py").samefile(root / "hard.py")
    assert sorted(os.listdir(root / "zoo")) == ["a.py", "link.py"]


def test_excluded_code_stays(root):
    other = "def build(x):\n    assert x\n"
    write(root, {"ckptguard.toml": "boundary = 'zoo'\nexclude = 'zoo/a.py::build'", "zoo/a.py": BEFORE + other})
    run_command(root, "fix")
    assert text_of(root / "zoo/a.py") == AFTER + other


def test_a_misspelled_exclude_stops_the_fix(root):
    write(root, {"ckptguard.toml": "boundary = 'zoo'\nexclude = 'zoo/a.py::lod'"})
    assert run_command(root, "fix").status == 2
    assert text_of(root / "zoo/a.py") == BEFORE


def test_it_names_what_it_leaves_and_goes_on(root):
    write(root, {"zoo/0.py": b"assert '\xe9'", "zoo/1.py": "assert (x, 'why')"})
    output = run_command(root, "fix").output
    assert "zoo/0.py: left alone, because it is not utf-8 text" in output
    assert "zoo/1.py:1: assert left alone, because its condition is a tuple" in output
    assert text_of(root / "zoo/a.py") == AFTER
    assert run_command(root, "fix").status == 1


def test_a_failed_write_loses_nothing(root, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    write(root, {"zoo/b.py": BEFORE})
    os.link(root / "zoo/b.py", root / "hard.py")
    status, output, _ = run_command(root, "fix")
    assert status == 1
    assert output.count("left alone, because writing failed: No space left on device") == 2
    assert {path.name: text_of(path) for path in (root / "zoo").iterdir()} == {"a.py": BEFORE, "b.py": BEFORE}


def test_it_lists_what_the_change_affects(root):
    tests = """
        with pytest.raises(AssertionError): load()
        self.assertRaises(AssertionError, load)
        try: load()
        except (KeyError, AssertionError): pass
        raise AssertionError("not affected")
    """
    write(root, {"tests/test_a.py": tests, "zoo/b.py": "try: assert x\nexcept ValueError: pass"})
    assert [line.strip() for line in run_command(root, "fix").output.splitlines() if line.startswith("  ")] == [
        "tests/test_a.py:1: expects AssertionError",
        "tests/test_a.py:2: expects AssertionError",
        "tests/test_a.py:4: catches AssertionError",
        "zoo/b.py:4: catches ValueError, which a check in its `try` now raises",
    ]


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_a_diff_writes_nothing_and_can_be_applied(root):
    write(root, {"zoo/a.py": BEFORE.rstrip()})
    status, output, errors = run_command(root, "fix", "--diff")
    assert (status, text_of(root / "zoo/a.py")) == (1, BEFORE.rstrip())
    assert "Would fix 1 assert in 1 file." in errors
    subprocess.run(["git", "init", "-q"], cwd=root, check=True)
    subprocess.run(["git", "-c", "core.autocrlf=false", "apply"], cwd=root, input=output.encode(), check=True)
    assert text_of(root / "zoo/a.py") == AFTER.rstrip()


def test_another_error_class(root):
    write(root, {"zoo/errors.py": "class BadCheckpoint(ValueError): pass"})
    for wrong, words in [("zoo.errors.BadCheckpont", "did you mean 'BadCheckpoint'"), ("Bad", "a dotted name")]:
        status, _, errors = run_command(root, "fix", "--error", wrong)
        assert status == 2
        assert words in errors
    run_command(root, "fix", "--error", "zoo.errors.BadCheckpoint")
    expected = "from zoo.errors import BadCheckpoint\n\n\n" + AFTER.replace("ValueError", "BadCheckpoint")
    assert text_of(root / "zoo/a.py") == expected


UNFORMATTED_FIX = """
    def load(w, cfg, fill):
        assert w["a"].ndim == 3  # (width, height, depth) as the exporter writes it
        assert cfg.sliding_window_size is None or cfg.another_sliding_window_size is None
        assert cfg.bias != None  # noqa: E711
        assert fill(w["the name of a tensor"], cfg.hidden_size, cfg.intermediate_size, 1234)
        if cfg.tied:
            assert w["b"] is w["a"], "b is not a"
"""


@pytest.mark.parametrize(
    ("tool", "settings", "commands"),
    [
        ("ruff", "", ["format --check"]),
        ("ruff", "[tool.ruff.lint]\nselect = ['E', 'F', 'I', 'SIM', 'EM', 'RUF']", ["format --check", "check"]),
        ("black", "[tool.black]", ["--check"]),
    ],
)
def test_fixed_code_passes_the_project_s_formatter_and_linter(root, tool, settings, commands):
    pytest.importorskip(tool)
    write(root, {"pyproject.toml": settings, "zoo/a.py": UNFORMATTED_FIX, "zoo/errors.py": "Bad = ValueError\n"})
    assert "Fixed 5 asserts" in run_command(root, "fix", "--error", "zoo.errors.Bad").output
    assert "if cfg.bias == None:  # noqa: E711" in text_of(root / "zoo/a.py")
    for command in commands:
        done = subprocess.run([sys.executable, "-m", tool, *command.split(), "zoo"], cwd=root, capture_output=True)
        assert done.returncode == 0, done.stdout


def test_a_file_that_was_not_formatted_keeps_its_other_lines(root):
    write(root, {"ruff.toml": "line-length = 100", "zoo/a.py": BEFORE + "x=( 1 )\n"})
    run_command(root, "fix")
    assert text_of(root / "zoo/a.py") == AFTER + "x=( 1 )\n"


def test_an_installed_package_is_neither_fixed_nor_said_to_be_fixable(root, monkeypatch):
    write(root, {"ckptguard.toml": "boundary = 'their_loader'", "env/site-packages/their_loader.py": BEFORE})
    monkeypatch.syspath_prepend(root / "env/site-packages")
    status, output, _ = run_command(root, "fix")
    assert (status, text_of(root / "env/site-packages/their_loader.py")) == (1, BEFORE)
    assert "belongs to an installed package" in output
    assert "ckptguard fix" not in output


@needs_posix
@pytest.mark.parametrize("may_give_away", [True, False])
def test_the_owner_and_the_group_stay(root, monkeypatch, may_give_away):
    if os.geteuid() != 0:
        pytest.skip("only root can make a file of another owner")
    os.chown(root / "zoo/a.py", 1234, 5678)

    def refuse(*_):
        raise PermissionError

    if not may_give_away:
        monkeypatch.setattr(os, "chown", refuse)
    run_command(root, "fix")
    [(path, status)] = [(path, path.stat()) for path in (root / "zoo").iterdir()]
    assert (text_of(path), status.st_uid, status.st_gid) == (AFTER, 1234, 5678)


@needs_posix
def test_sigterm_during_a_write_leaves_nothing_behind(root, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: signal.raise_signal(signal.SIGTERM))
    assert run_command(root, "fix").status == 143
    assert {path.name: text_of(path) for path in (root / "zoo").iterdir()} == {"a.py": BEFORE}
