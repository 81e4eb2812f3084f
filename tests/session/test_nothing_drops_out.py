"""A check that a run was meant to make is made, or fails by name."""

import json
import signal
import sys
import time

import pytest
import small_zoo

NORMAL_ONLY = "--ckptguard-mode=normal"
MARKED = "@pytest.mark.valid_variants(cases='valid/odd-path')\ndef test_{name}(checkpoint{more}): {body}\n"


def test_no_skip_or_xfail_excuses_a_test_that_checked_nothing(project):
    small_zoo.create(project)
    loads = "return zoo.load(checkpoint)"
    project.write({
        "tests/test_module.py": "import pytest\npytest.importorskip('absent')\n"
        + MARKED.format(name="a", more="", body=loads),
        "tests/test_unrelated.py": "import pytest\npytest.importorskip('absent')\n# pytest.mark.valid_variants\n",
        "tests/gpu/conftest.py": "import pytest\npytest.skip('no GPU', allow_module_level=True)",
        "tests/gpu/test_gpu.py": "import pytest\n" + MARKED.format(name="b", more="", body=loads),
        "tests/test_zoo.py": "import pytest, zoo\n"
        "@pytest.fixture\ndef library(): pytest.importorskip('absent', reason='needs a library')\n"
        "@pytest.fixture\ndef broken(): raise OSError\n"
        + MARKED.format(name="fixture", more=", library", body=loads)
        + "@pytest.mark.xfail\n" + MARKED.format(name="control", more="", body="raise RuntimeError")
        + "@pytest.mark.xfail\n" + MARKED.format(name="setup", more=", broken", body=loads)
        + "@pytest.mark.skip\n" + MARKED.format(name="marked", more="", body=loads),
    })  # fmt: skip
    result = project.run(NORMAL_ONLY)
    assert result.outcomes == {
        "checkpoint_tests": "failed",
        "test_fixture[ant-valid]": "error",
        "test_control[ant-valid]": "failed",
        "test_setup[ant-valid]": "error",
        "test_marked[ant-valid]": "skipped",
    }
    assert "test_module.py has checkpoint tests" in result.output
    assert "gpu has checkpoint tests" in result.output
    assert "test_unrelated.py has" not in result.output


def test_the_guard_runs_whenever_an_argument_is_a_folder_and_a_run_without_it_says_so(project):
    files = {f"tests/{name}/test_{name}.py": "def test(): pass" for name in "ab"}
    project.write({**files, "src/zoo.py": "assert zoo", "ckptguard.toml": "boundary = 'src'"})
    assert project.run("tests/a", "tests/b/test_b.py").named("failed") == {"source_guard"}
    result = project.run("tests/b/test_b.py")
    assert (result.code, "Not checked: the source guard" in result.output) == (0, True)


def test_a_boundary_file_that_cannot_be_read_is_never_recorded(project):
    project.write({"src/zoo.py": "assert (", "ckptguard.toml": "boundary = 'src'"})
    assert project.run("--ckptguard-update-baseline").named("failed") == {"source_guard"}
    assert "unreadable" not in project.read("ckptguard-baseline.json")


def test_the_baselines_entries_of_a_file_with_no_test_left_fail_until_an_update(project):
    small_zoo.create(project)
    small_zoo.check_shapes_with(project, "pass")
    project.run(NORMAL_ONLY, "--ckptguard-update-baseline")
    project.replace("tests/test_zoo.py", "def test_load", "def load_test")
    assert "does not test them any more" in project.run(NORMAL_ONLY).texts["settings"]
    project.run(NORMAL_ONLY, "--ckptguard-update-baseline")
    assert json.loads(project.read("ckptguard-baseline.json"))["cases"] == {}


def test_last_failed_repeats_a_failure_of_the_settings_until_it_is_mended(project):
    small_zoo.create(project, settings="ignore = {'tensor-shape/typo*' = 'padded'}")
    project.write({"tests/test_b.py": "import os\ndef test_flaky(): assert os.path.exists('mended')"})
    assert project.run(NORMAL_ONLY).named("failed") == {"settings", "test_flaky"}
    project.write({"mended": ""})
    assert project.run(NORMAL_ONLY, "--lf").named("failed") == {"settings"}
    project.replace("ckptguard.toml", "typo", "zero")
    assert project.run(NORMAL_ONLY, "--lf").code == 0
    assert json.loads(project.read(".pytest_cache/v/cache/lastfailed")) == {}


def test_settings_below_the_root_are_named(project):
    project.write({
        "a/pyproject.toml": "[tool.ckptguard]\nboundary = 'loader.py'",
        "a/tests/test_a.py": "def test_a(): pass",
        "b/ckptguard.toml": "boundary = 'loader.py'",
        "c/pyproject.toml": "[tool.other]",
    })  # fmt: skip
    result = project.run()
    assert result.code == 1
    assert "a/pyproject.toml" in result.texts["settings"]
    assert ("b/ckptguard.toml" in result.output, "c/pyproject.toml" in result.output) == (True, False)


@pytest.mark.parametrize("file", ["ckptguard-baseline.json", "checkpoints/ant/config.json", "contracts/ant.json"])
def test_no_report_is_written_over_a_file_that_the_run_reads(project, file):
    small_zoo.create(project)
    config = project.read("checkpoints/ant/config.json")
    result = project.run(f"--ckptguard-report={file}")
    assert (result.code, "which the run reads" in result.output) == (4, True)
    assert project.read("checkpoints/ant/config.json") == config


def test_no_report_is_written_into_a_checkpoint_that_a_fixture_gives(project):
    small_zoo.create(project)
    fixture = "import pathlib, pytest\n@pytest.fixture\ndef valid_checkpoint(): return pathlib.Path('checkpoints/ant')"
    project.write({"ckptguard.toml": "", "tests/conftest.py": fixture})
    result = project.run(NORMAL_ONLY, "--ckptguard-report=checkpoints/ant/report.json")
    assert (result.code, "would be written into the checkpoint" in result.output) == (4, True)
    (project.path / "checkpoints/ant/config.json").unlink()  # now only the run shows that it is a checkpoint
    project.write({"tests/test_zoo.py": "import pytest\n@pytest.mark.valid_variants\ndef test_it(checkpoint): pass"})
    result = project.run(NORMAL_ONLY, "--ckptguard-report=checkpoints/ant/report.json", "-k", "valid")
    assert "which the run reads" in result.texts["settings"]
    assert not (project.path / "checkpoints/ant/report.json").exists()


def test_no_baseline_is_written_into_a_checkpoint(project):
    small_zoo.create(project, settings='baseline = "checkpoints/ant/known.json"')
    assert project.run("--ckptguard-update-baseline").code == pytest.ExitCode.USAGE_ERROR
    assert not (project.path / "checkpoints/ant/known.json").exists()


def test_a_loaders_words_reach_no_terminal_or_ci_log_as_commands(project):
    small_zoo.create(project, families=("ant", "bee"))
    project.write({"tests/test_zoo.py": """
        import os, sys, pytest

        WORDS = "x\\n:" ":error::a\\x1b[2J #" "#[error]b"

        @pytest.mark.valid_variants(groups='valid')
        def test_load(family, checkpoint):
            if family == "bee":
                print(WORDS, flush=True)
                os._exit(3)
            raise ValueError(WORDS)
    """})  # fmt: skip
    result = project.run(NORMAL_ONLY)
    assert (len(result.named("failed")), "error]b" in result.output) == (2, True)
    assert [word for word in ("::error::", "\x1b", "##[") if word in result.output] == []


@pytest.mark.skipif(sys.platform == "win32", reason="Windows ends a process without telling it")
def test_sigterm_leaves_a_summary_and_a_report_that_say_they_are_incomplete(project):
    small_zoo.create(project, families=("ant", "bee"))
    stall = "if checkpoint.name == 'bee': import time; open('begun', 'w').close(); time.sleep(60)"
    small_zoo.write_test(project, "valid_variants", f"{stall}\n    return zoo.load(checkpoint)")
    process = project.start(NORMAL_ONLY, "--ckptguard-report=report.json")
    deadline = time.monotonic() + 120
    while not (project.path / "begun").exists() and time.monotonic() < deadline:
        time.sleep(0.05)
    time.sleep(0.5)  # for the first family's reports, which the worker has run ahead of
    process.send_signal(signal.SIGTERM)
    result = project.finish(process)
    report = json.loads(project.read("report.json"))
    assert (result.code, report["complete"], "stopped early" in result.output) == (2, False, True)
    assert {case["family"] for case in report["cases"]} == {"ant"}


def test_a_clean_guard_passes_under_pytest_forked(project):
    pytest.importorskip("pytest_forked")
    small_zoo.create(project, settings="boundary = 'src/zoo.py'")
    result = project.run_with_report("--forked", NORMAL_ONLY, plugins=["ckptguard", "pytest_forked"])
    assert (result.code, result.outcomes["source_guard"]) == (0, "passed")


def test_the_guard_alone_gets_a_report_before_any_checkpoint_exists(project):
    project.write({"src/zoo.py": "", "ckptguard.toml": "boundary = 'src'\n" + small_zoo.SETTINGS})
    result = project.run_with_report()
    assert (result.code, result.report["guard"]) == (0, [])
