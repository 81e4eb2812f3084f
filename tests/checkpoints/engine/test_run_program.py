import subprocess
import sys
import time
from types import SimpleNamespace

import psutil
import pytest
from engine_runs import GROW, verdicts

from pytest_ckptguard import run_program
from pytest_ckptguard.checkpoints.engine.loads import NotJudged
from pytest_ckptguard.checkpoints.engine.program import ProgramNotStarted, ProgramRefused
from pytest_ckptguard.support import processes

PYTHON = [sys.executable, "-S", "-c"]
IF_GROWN = "import os, sys\nif b'[38,16]' in open(os.path.join(sys.argv[1], 'model.safetensors'), 'rb').read(): "
RUST_PANIC = "thread 'main' (41) panicked at src/main.rs:7:5:"


@pytest.mark.parametrize(
    ("reaction", "verdict", "words"),
    [
        ("pass", "accepted", ""),
        ("print('x' * 5000); sys.exit('embed.weight has 38 rows')", "rejected", "has 38 rows"),
        ("sys.exit(101)", "vague", "exited with code 101"),
        ("sys.exit(255)", "vague", "exited with code 255"),
        (f"print({RUST_PANIC!r}, 'x' * 5000, file=sys.stderr); sys.exit(101)", "crashed", "src/main.rs:7:5"),
        ("print('panic: no\\n\\ngoroutine 1 [running]:', file=sys.stderr); sys.exit(2)", "crashed", "panic: no"),
        pytest.param(
            "os.abort()",
            "crashed",
            "the program",
            marks=pytest.mark.skipif(sys.platform == "win32", reason="an abort may be a plain exit status 3 there"),
        ),
        ('sys.exit("a.out: a.c:9: main: Assertion `n > 0\' failed.")', "crashed", "n > 0"),
        ("sys.exit(\"Command 'engine' died with <Signals.SIGSEGV: 11>.\")", "crashed", "SIGSEGV"),
        ("sys.exit('embed.weight has 38 rows. Aborted')", "rejected", "has 38 rows"),
        ("sys.exit('==1==ERROR: AddressSanitizer: heap-buffer-overflow')", "crashed", "heap-buffer-overflow"),
        ("print('a.c:3:5: runtime error: signed overflow', file=sys.stderr)", "crashed", "signed overflow"),
    ],
)
def test_each_end_of_a_program_has_its_verdict(tmp_path, reaction, verdict, words):
    def loader(folder):
        run_program([*PYTHON, IF_GROWN + reaction, folder])

    found = verdicts(tmp_path, loader, "tensor-shape", [GROW], errors=(KeyError,), strict_errors=True)[GROW]
    assert found.verdict == verdict
    assert words in (found.error.message if found.error else found.detail or "")


def check_with_run(command):
    subprocess.run(command, capture_output=True, check=True)


def check_by_hand(command):
    done = subprocess.run(command, capture_output=True)
    if done.returncode:
        raise ValueError("embed.weight is wrong")


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals and sh")
@pytest.mark.parametrize("start", [run_program, check_with_run, check_by_hand])
@pytest.mark.parametrize(
    "ending",
    [
        "sh -c 'kill -KILL $$'; exit $?",
        "sh -c 'kill -TRAP $$'; exit $?",
        "sh -c 'kill -KILL $$' || exit 1",
        "exit 245",
        f'echo "{RUST_PANIC}" >&2; exit 1',
    ],
)
def test_a_death_behind_a_wrapper_is_a_crash(tmp_path, start, ending):
    script = f'ulimit -c 0; grep -qF "[38,16]" "$0/model.safetensors" || exit 0; {ending}'
    found = verdicts(tmp_path, lambda folder: start(["sh", "-c", script, folder]), "tensor-shape", [GROW])
    assert found[GROW].verdict == "crashed"


@pytest.mark.parametrize(
    ("platform", "verdict"), [("win32", "skipped"), (sys.platform, "skipped" if sys.platform == "win32" else "vague")]
)
def test_the_status_of_an_abort_on_windows_is_no_refusal(tmp_path, monkeypatch, platform, verdict):
    monkeypatch.setattr(processes, "sys", SimpleNamespace(platform=platform))
    command = [*PYTHON, IF_GROWN + "sys.exit(3)"]
    found = verdicts(tmp_path, lambda folder: run_program([*command, folder]), "tensor-shape", [GROW])
    assert found[GROW].verdict == verdict


def test_a_program_that_fails_on_the_valid_checkpoint_fails_the_item_with_its_output(tmp_path):
    with pytest.raises(NotJudged, match="no such device"):
        verdicts(tmp_path, lambda _: run_program([*PYTHON, "import sys; sys.exit('no such device')"]), "file")


@pytest.mark.parametrize(("arguments", "words"), [(["no-such-program"], "cannot be started"), ("a b", "takes a list")])
def test_a_program_that_cannot_be_run_is_no_refusal(tmp_path, arguments, words):
    with pytest.raises(ProgramNotStarted, match=words):
        verdicts(tmp_path, lambda _: run_program(arguments), "file")


def test_it_returns_the_output_and_takes_more_variables():
    assert run_program([*PYTHON, "import os; print(os.environ['WORD'])"], env={"WORD": "hello"}) == "hello\n"


def test_nothing_is_left_running_even_in_another_session():
    code = (
        "import subprocess, sys\n"
        "child = subprocess.Popen([sys.executable, '-c', 'import time; time.sleep(60)'], start_new_session=True)\n"
        "sys.exit(str(child.pid))"
    )
    with pytest.raises(ProgramRefused) as refusal:
        run_program([*PYTHON, code])
    pid, deadline = int(str(refusal.value)), time.monotonic() + 10
    while is_running(pid) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not is_running(pid)


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
