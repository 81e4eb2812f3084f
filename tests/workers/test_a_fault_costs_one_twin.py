import os
import signal
import time

import psutil
import pytest
from scratch_project import Project

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")


CAUSES = {
    "segfault": ["SIGSEGV", "last words", "line 6 in segfault"],
    "exit-0": ["exited with code 0"],
    "sys-exit": ["SystemExit"],
    "pytest-exit": ["enough"],
    "hang": ["did not finish in", "in hang_with_the_gil"],
    "flood": ["ZeroDivisionError"],
    "stdin": ["reading from stdin"],
    "close-stdout": ["closed"],
    "fork": ["exited with code 3"],
}


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    """One run in which each twin has another fault."""
    project = Project(tmp_path_factory.mktemp("faults"))
    project.write({"ckptguard.toml": "timeout = 2", "tests/test_a.py": """
        import ctypes, os, re, sys, time
        import pytest

        def segfault():
            print("last words")
            ctypes.string_at(0)

        def hang_with_the_gil():
            re.match("(a+)+b", "a" * 99)

        def fork_and_die():
            if os.fork() == 0:
                time.sleep(60)
            os._exit(3)

        FAULTS = {
            "segfault": segfault,
            "exit-0": lambda: os._exit(0),
            "sys-exit": lambda: sys.exit(0),
            "pytest-exit": lambda: pytest.exit("enough", returncode=0),
            "hang": hang_with_the_gil,
            "flood": lambda: 1 / (print("x" * 50_000_000) or 0),
            "stdin": input,
            "close-stdout": lambda: sys.stdout.close(),
            "fork": fork_and_die,
            "read-fd-0": lambda: os.read(0, 9),
            "close-fd-1": lambda: os.close(1),
            "none": lambda: None,
        }

        @pytest.mark.parametrize("fault", FAULTS)
        def test_it(optimized_mode, fault):
            if optimized_mode:
                FAULTS[fault]()
    """})  # fmt: skip
    return project.run()


@posix_only
@pytest.mark.parametrize("fault", CAUSES)
def test_a_fault_fails_its_twin_with_its_cause(faults, fault):
    name = f"test_it[{fault}][-O]"
    assert name in faults.named("failed", "error")
    assert [word for word in CAUSES[fault] if word not in faults.texts[name]] == []


@posix_only
def test_the_other_tests_run_and_the_output_stays_short(faults):
    assert len(faults.named("passed")) == 24 - len(CAUSES)
    assert len(faults.output) < 3_000_000


def test_a_module_that_cannot_be_imported_under_O_costs_only_its_own_twins(project):
    test = "\ndef test_{}(optimized_mode): pass"
    project.write({
        "tests/test_a.py": "if not __debug__: raise ImportError('needs asserts')" + test.format("raises"),
        "tests/test_b.py": "import os\nif not __debug__: os._exit(7)" + test.format("dies"),
        "tests/test_c.py": "if __debug__:\n def test_absent(optimized_mode): pass" + test.format("fine"),
        "tests/test_d.py": "if not __debug__: open('imported', 'w')\ndef test_unmarked(): pass",
    })  # fmt: skip
    result = project.run()
    assert result.named("error") == {"test_raises[-O]", "test_dies[-O]", "test_absent[-O]"}
    assert "needs asserts" in result.texts["test_raises[-O]"]
    assert "exited with code 7" in result.texts["test_dies[-O]"]
    assert result.outcomes["test_fine[-O]"] == "passed"
    assert not (project.path / "imported").exists()


def test_a_worker_that_cannot_start_is_tried_once(project):
    project.write({
        "conftest.py": "if not __debug__:\n print(file=open('starts', 'a'))\n raise ImportError('needs asserts')",
        "tests/test_a.py": "def test_a(optimized_mode): pass\ndef test_b(optimized_mode): pass",
    })  # fmt: skip
    result = project.run()
    assert result.named("error") == {"test_a[-O]", "test_b[-O]"}
    assert "needs asserts" in result.texts["test_b[-O]"]
    assert project.read("starts") == "\n"


@pytest.mark.parametrize("flags", [[], ["-n1"], ["-x"]])
def test_an_error_in_the_last_teardown_is_reported(project, flags):
    project.write({"tests/test_a.py": f"""
        import pytest

        @pytest.fixture(scope="session")
        def resource():
            yield
            if not __debug__:
                raise OSError("cannot release")

        def test_first(resource, optimized_mode):
            assert not ({"-x" in flags} and optimized_mode)

        def test_last(resource, optimized_mode):
            pass
    """})  # fmt: skip
    result = project.run(*flags, plugins=["ckptguard", "xdist"])
    assert result.code == 1
    assert "cannot release" in result.texts["test_first[-O]" if "-x" in flags else "test_last[-O]"]


@posix_only
def test_the_time_limit_is_pytest_timeouts(project):
    project.write({"ckptguard.toml": "timeout = 0.2", "tests/test_a.py": """
        import signal, time
        import pytest

        @pytest.mark.timeout(30)
        def test_slow(optimized_mode):
            time.sleep(0.8 * optimized_mode)

        @pytest.mark.parametrize("deaf", [False, True])
        def test_hangs(optimized_mode, deaf):
            if optimized_mode and deaf:
                signal.signal(signal.SIGALRM, signal.SIG_IGN)
            time.sleep(99 * optimized_mode)

        @pytest.mark.timeout(method="thread")
        def test_hangs_by_thread(optimized_mode):
            time.sleep(99 * optimized_mode)
    """})  # fmt: skip
    result = project.run("--timeout=0.5", plugins=["ckptguard", "timeout"])
    hung = {"test_hangs[False][-O]", "test_hangs[True][-O]", "test_hangs_by_thread[-O]"}
    assert (result.code, result.named("failed", "error")) == (1, hung)
    assert all("Timeout" in result.texts[name] for name in hung)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@posix_only
@pytest.mark.parametrize("ending", ["SIGINT", "SIGTERM", "SIGKILL", "-x"])
def test_no_process_and_no_scratch_is_left(project, ending):
    project.write({"tests/test_a.py": f"""
        import os, re, subprocess, sys

        def test_it(optimized_mode):
            if optimized_mode:
                child = subprocess.Popen(["sleep", "300"], env={{}})
                sleeper = "Popen(['sleep', '300'], start_new_session=True, stdout=DEVNULL)"
                orphan = "from subprocess import *; print(" + sleeper + ".pid)"
                pids = [os.getpid(), child.pid, int(subprocess.check_output([sys.executable, "-c", orphan]))]
                with open("pids.tmp", "w") as file:
                    print(*pids, file=file)
                os.rename("pids.tmp", "pids")
                assert {ending != "-x"}
                re.match("(a+)+b", "a" * 99)

        def test_later(optimized_mode):
            pass
    """})  # fmt: skip
    process = project.start("-x", preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    wait_until((project.path / "pids").exists)
    if ending != "-x":
        process.send_signal(getattr(signal, ending))
    result = project.finish(process)
    assert "test_later[-O]" not in result.outcomes
    wait_until(lambda: all(is_gone(int(pid)) for pid in project.read("pids").split()))
    wait_until(lambda: not list(project.temporary.glob("ckptguard-*")))


@posix_only
@pytest.mark.parametrize("options", ["env={}", "start_new_session=True"])
def test_a_green_run_leaves_no_child_of_a_worker(project, options):
    project.write({"tests/test_a.py": f"""
        import pathlib, subprocess

        def test_it(optimized_mode):
            if optimized_mode:
                pathlib.Path("pid").write_text(str(subprocess.Popen(["sleep", "300"], {options}).pid))
    """})  # fmt: skip
    assert project.run().code == 0
    wait_until(lambda: is_gone(int(project.read("pid"))))
    assert not list(project.temporary.glob("ckptguard-*"))


def test_a_workers_session_that_ends_badly_fails_the_run(project):
    project.write({
        "conftest.py": "def pytest_sessionfinish(session):\n    if not __debug__: session.exitstatus = 1",
        "tests/test_a.py": "def test_it(optimized_mode): pass",
    })  # fmt: skip
    result = project.run()
    assert result.code == 1
    assert "exited with code 1 as its session ended" in result.texts["test_it[-O]"]
