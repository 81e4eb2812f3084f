import pytest


@pytest.fixture
def guarded(project):
    project.write({
        "pytest.ini": "[pytest]\ntestpaths = tests",
        "pyproject.toml": "[tool.ckptguard]\nboundary = ['src/loader.py']",
        "src/loader.py": "raise SystemExit('never imported')\ndef load(x):\n    assert x\n",
        "tests/test_a.py": "def test_a(): pass",
    })  # fmt: skip
    return project


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ([], {"source_guard", "test_a"}),
        (["."], {"source_guard", "test_a"}),
        (["tests"], {"source_guard", "test_a"}),
        (["-n2"], {"source_guard", "test_a"}),
        (["tests/test_a.py"], {"test_a"}),
        (["pyproject.toml::source_guard"], {"source_guard"}),
        (["-k", "source_guard"], {"source_guard"}),
        (["-m", "not source_guard"], {"test_a"}),
        (["--ckptguard-mode=optimized"], {"source_guard"}),
        (["--ckptguard-optimize-all"], {"source_guard", "test_a", "test_a[-O]"}),
    ],
)
def test_which_runs_the_guard_joins(guarded, arguments, expected):
    result = guarded.run(*arguments, plugins=["ckptguard", "xdist"])
    assert set(result.outcomes) == expected
    assert result.named("failed") == expected & {"source_guard"}


def test_the_failure_names_the_line_and_last_failed_reruns_it(guarded):
    result = guarded.run_with_report(cwd=guarded.path)
    result.stdout.fnmatch_lines(
        ["src/loader.py:3:5: python -O removes this assert*", "FAILED pyproject.toml::source_guard*"]
    )
    finding = {"path": "src/loader.py", "line": 3, "rule": "assert", "function": "load", "known": False}
    assert result.report["guard"] == [finding]
    guarded.replace("src/loader.py", "assert x", "assert x  # ckptguard: allow only a hint")
    assert guarded.run("--lf").outcomes == {"source_guard": "passed"}


def test_a_boundary_that_matches_nothing_fails(guarded):
    guarded.replace("pyproject.toml", "loader.py", "*/loader.py")
    assert "matches no Python file" in guarded.run(cwd=guarded.path / "tests").texts["source_guard"]


def test_last_failed_finds_a_guard_whose_settings_lie_above_the_rootdir(guarded):
    guarded.write({"tests/pytest.ini": "[pytest]", "tests/test_a.py": "def test_a(): assert False"})
    guarded.run("tests")
    assert guarded.run("tests", "--lf").named("failed") == {"source_guard", "test_a"}


def test_a_long_list_of_findings_is_cut_unless_the_run_is_verbose(project):
    project.write({"src/zoo.py": "assert zoo\n" * 40, "ckptguard.toml": "boundary = 'src'"})
    short, whole = (project.run(*flags).texts["source_guard"] for flags in ([], ["-v"]))
    assert (short.count("src/zoo.py:"), whole.count("src/zoo.py:")) == (15, 40)
    assert "lists the other 25" in short
