import sys
import time

import psutil
import pytest
from engine_runs import GROW, verdicts

from pytest_ckptguard import run_program
from pytest_ckptguard.checkpoints.engine.loads import NotJudged
from pytest_ckptguard.checkpoints.engine.program import ProgramNotStarted, ProgramRefused

PYTHON = [sys.executable, "-S", "-c"]
IF_GROWN = "import os, sys\nif b'[38,16]' in open(os.path.join(sys.argv[1], 'model.safetensors'), 'rb').read(): "


@pytest.mark.parametrize(
    ("reaction", "verdict", "words"),
    [
        ("pass", "accepted", ""),
        ("print('x' * 5000); sys.exit('embed.weight has 38 rows')", "rejected", "has 38 rows"),
        ("sys.exit(3)", "vague", "exited with code 3"),
        pytest.param(
            "os.abort()",
            "crashed",
            "the program",
            marks=pytest.mark.skipif(sys.platform == "win32", reason="an abort may be a plain exit status 3 there"),
        ),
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
