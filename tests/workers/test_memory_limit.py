"""The memory limit counts from what the control needs, and covers what a loader keeps or starts."""

import psutil
import small_zoo
from small_zoo import EMBED, GROW_EMBED

NORMAL_ONLY = "--ckptguard-mode=normal"


def test_a_case_that_needs_no_more_than_the_control_is_no_gap(project):
    small_zoo.create(project, settings="memory-limit = 20")
    # On Linux, getrusage gives a new process the peak of its parent, which would hide that of the control.
    project.write({"conftest.py": "import sys\nif 'pytest' in sys.orig_argv:\n    bytearray(b'x') * (300 * 2**20)"})
    body = "import time; held = bytearray(b'x') * (100 * 2**20); time.sleep(0.2); return zoo.load(checkpoint)"
    small_zoo.write_test(project, f"malformed_checkpoints(cases='*/grow-*:{EMBED}', groups='tensor-shape')", body)
    assert set(project.run_with_report(NORMAL_ONLY).verdicts().values()) == {"rejected"}


def test_a_worker_that_keeps_what_it_loads_is_replaced(project):
    small_zoo.create(project, settings="memory-limit = 60")
    project.write({"tests/test_zoo.py": """
        import os, pytest, zoo

        CACHE = {}

        @pytest.mark.malformed_checkpoints(groups="tensor-shape")
        def test_load(checkpoint):
            CACHE[checkpoint] = bytearray(b"x") * (20 * 2**20)
            with open("sizes", "a") as file:
                print(len(CACHE), file=file)
            return zoo.load(checkpoint)
    """})  # fmt: skip
    result = project.run_with_report(NORMAL_ONLY)
    sizes = [int(size) for size in project.read("sizes").split()]
    assert (result.code, set(result.verdicts().values())) == (0, {"rejected"})
    assert max(sizes) <= 9 < len(result.verdicts())


def test_the_limits_cover_a_program_and_leave_none_running(project):
    small_zoo.create(project, settings="memory-limit = 60\ntimeout = 3")
    project.write({"program.py": """
        import os, sys, time

        header = open(os.path.join(sys.argv[1], "model.safetensors"), "rb").read()
        if b"[38,16]" in header:
            held = bytearray(b"x") * (300 * 2**20)
        if b"[38,16]" in header or b"[36,16]" in header:
            open(f"pid-{os.getpid()}", "w").close()
            time.sleep(60)
    """})  # fmt: skip
    body = "import sys, pytest_ckptguard; pytest_ckptguard.run_program([sys.executable, 'program.py', checkpoint])"
    shrink = f"tensor-shape/shrink-first:{EMBED}"
    small_zoo.write_test(project, f"malformed_checkpoints(cases={[GROW_EMBED, shrink]}, optimized=False)", body)
    result = project.run_with_report()
    assert result.verdicts() == {GROW_EMBED: "crashed", shrink: "hung"}
    pids = [int(file.name.removeprefix("pid-")) for file in project.path.glob("pid-*")]
    assert pids
    assert [pid for pid in pids if psutil.pid_exists(pid) and psutil.Process(pid).status() != "zombie"] == []
