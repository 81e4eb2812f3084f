import json
from xml.etree import ElementTree

import pytest

MIXED = """
    import pytest

    def test_plain():
        pass

    @pytest.mark.parametrize("number", [1, pytest.param(2, marks=pytest.mark.optimized_mode)])
    def test_param(number):
        pass

    @pytest.mark.optimized_mode
    class TestClass:
        def test_fails_under_O(self):
            assert __debug__
"""
ORIGINALS = ["test_plain", "test_param[1]", "test_param[2]", "TestClass::test_fails_under_O"]
TWINS = ["test_param[2][-O]", "TestClass::test_fails_under_O[-O]"]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["-k", "[-O]"], TWINS),
        (["-m", "optimized_mode"], ORIGINALS[2:] + TWINS),
        (["tests/test_a.py::test_param[2]"], ["test_param[2]"]),
        (["tests/test_a.py::test_param[2][-O]"], ["test_param[2][-O]"]),
        (["tests/test_a.py::test_param[2]", "--ckptguard-mode=optimized"], ["test_param[2][-O]"]),
        (["tests/test_a.py::test_param[1]", "--ckptguard-optimize-all"], ["test_param[1]", "test_param[1][-O]"]),
        (["--ckptguard-mode=optimized"], TWINS),
        (["--ckptguard-optimize-all", "-k", "plain"], ["test_plain", "test_plain[-O]"]),
    ],
)
def test_selection(project, arguments, expected):
    project.write({"tests/test_a.py": MIXED})
    assert list(project.run(*arguments).outcomes) == expected


@pytest.mark.parametrize(
    ("python", "env", "flags"), [(["-O"], {}, []), ([], {"PYTHONOPTIMIZE": "1"}, ["-q"]), (["-O"], {}, ["-n1"])]
)
def test_started_under_O_marked_tests_run_once(project, python, env, flags):
    project.write({"tests/test_a.py": MIXED})
    result = project.run(*flags, python=[*python, "-m", "pytest"], env=env, plugins=["ckptguard", "xdist"])
    assert list(result.outcomes) == ORIGINALS[:2] + TWINS
    assert result.named("failed") == {TWINS[1]}
    assert result.output.count("the normal mode is untested") == 1


def test_the_normal_leg_refuses_to_run_under_O(project):
    result = project.run("--ckptguard-mode=normal", env={"PYTHONOPTIMIZE": "1"})
    assert result.code == pytest.ExitCode.USAGE_ERROR


@pytest.mark.parametrize("flag", ["--lf", "--sw"])
def test_a_failed_twin_is_where_the_next_run_begins(project, flag):
    project.write({"tests/test_a.py": MIXED})
    project.run(flag)
    assert project.run(flag).outcomes == {TWINS[1]: "failed"}


def test_with_no_twin_to_run_no_process_starts(project):
    hook = "import sys\nsys.addaudithook(lambda event, _: event == 'subprocess.Popen' and open('started', 'w'))"
    project.write({"tests/test_a.py": MIXED, "conftest.py": hook})
    for arguments in (["--collect-only"], ["-k", "plain"], ["--setup-plan"]):
        assert project.run(*arguments).code == 0
    assert list(project.run("--ckptguard-mode=normal").outcomes) == ORIGINALS
    assert not (project.path / "started").exists()
    assert list(project.run().outcomes) == ORIGINALS + TWINS
    assert (project.path / "started").exists()


@pytest.mark.parametrize("flags", [[], ["-n2"], ["-p", "randomly"]])
def test_every_kind_of_test_has_the_outcome_of_its_original(project, flags):
    project.write({
        "conftest.py": """
            import pytest

            def pytest_addoption(parser):
                parser.addoption("--flavour")

            def pytest_collection_modifyitems(items):
                for item in items:
                    if "marked_late" in item.name:
                        item.add_marker(pytest.mark.xfail)
        """,
        "tests/test_late.py": "def test_marked_late(): assert False",
        "tests/conftest.py": """
            def pytest_collection_modifyitems(items):
                for item in items:
                    item.add_marker("optimized_mode")
        """,
        "tests/test_a.py": """
            import asyncio, unittest
            import pytest

            pytestmark = pytest.mark.optimized_mode

            @pytest.fixture(scope="module", params=["x", "y"])
            def wide(request):
                return request.param

            @pytest.fixture
            def broken():
                raise OSError

            def test_fixtures(wide, tmp_path, request, pytestconfig):
                assert wide in request.node.name and not list(tmp_path.iterdir())
                assert pytestconfig.getoption("flavour") == "salt"

            def test_error(broken): pass
            def test_skip(): pytest.skip("not today")

            @pytest.mark.xfail(strict=True)
            def test_xfail(): assert False

            @pytest.mark.xfail(strict=True)
            def test_xpass(): pass

            @pytest.mark.asyncio
            async def test_async():
                assert await asyncio.sleep(0, False)

            def test_subtests(subtests):
                for number in range(2):
                    with subtests.test(number=number):
                        assert number

            class TestUnit(unittest.TestCase):
                @classmethod
                def setUpClass(cls):
                    cls.value = 1

                def test_passes(self): self.assertEqual(self.value, 1)
                def test_fails(self): assert self.value == 2
        """,
    })  # fmt: skip
    result = project.run("--flavour=salt", *flags, plugins=["ckptguard", "asyncio", "xdist"])
    originals = {name: outcome for name, outcome in result.outcomes.items() if not name.endswith("[-O]")}
    assert len(originals) == 11
    assert set(originals.values()) == {"passed", "failed", "error", "skipped", "xfailed"}
    assert {name: result.outcomes[f"{name}[-O]"] for name in originals} == originals
    assert [outcome for outcome, _ in result.subtests["test_subtests[-O]"]] == ["failed", "passed"]


def test_output_logs_warnings_and_reports(project):
    project.write({
        "conftest.py": """
            def pytest_runtest_logreport(report):
                print(report.nodeid, report.when, file=open("hooks", "a"))
        """,
        "tests/test_a.py": """
            import logging, pathlib, sys, time, warnings

            class Odd(UserWarning): pass

            def test_it(optimized_mode, record_property, tmp_path, cache):
                word = "twin" if optimized_mode else "original"
                print(f"{word} says")
                print(f"{word} complains", file=sys.stderr)
                logging.warning(f"{word} logs")
                warnings.warn(Odd(f"{word} warns"))
                record_property("who", word)
                (tmp_path / "file").write_text(word)
                cache.set("who", word)
                time.sleep(0.1 * optimized_mode)
                assert not optimized_mode
        """,
    })  # fmt: skip
    result = project.run("--junitxml=out.xml", "--log-file=out.log", "--durations=1", "--basetemp=base")
    result.stdout.fnmatch_lines([
        "*Captured stdout call*", "twin says", "*Captured stderr call*", "twin complains", "WARNING*twin logs",
        "tests/test_a.py::test_it[[]-O]", "*Odd: twin warns", "*s call*test_it[[]-O]",
    ])  # fmt: skip
    cases = ElementTree.parse(project.path / "out.xml").findall(".//testcase")
    assert [(case.get("name"), case.find(".//property").get("value")) for case in cases] == [
        ("test_it", "original"),
        ("test_it[-O]", "twin"),
    ]
    assert project.read("base/test_it0/file") == "original"
    assert json.loads(project.read(".pytest_cache/v/who")) == "original"
    assert "original logs" in project.read("out.log")
    assert len(project.read("hooks").splitlines()) == 6
    assert "twin says" in project.run("-s", "--tb=no").output


def test_warnings_as_errors_fail_a_twin_and_not_the_worker(project):
    project.write({"tests/test_a.py": """
        import warnings

        def test_quiet(optimized_mode): pass

        def test_warns(optimized_mode):
            if optimized_mode:
                warnings.warn("careful")
    """})  # fmt: skip
    result = project.run("-W", "error", python=["-X", "dev", "-W", "error", "-m", "pytest"])
    assert result.named("failed", "error") == {"test_warns[-O]"}
    assert "ResourceWarning" not in result.output


def test_a_session_fixture_exists_in_one_process_at_a_time(project):
    project.write({"tests/test_a.py": """
        import os
        import pytest

        @pytest.fixture(scope="session", autouse=True)
        def lock():
            os.mkdir("lock")
            print(file=open("set-up", "a"))
            yield
            os.rmdir("lock")

        def test_a(optimized_mode): pass
        def test_b(): pass
        def test_c(optimized_mode): pass
    """})  # fmt: skip
    assert project.run().code == 0
    assert project.read("set-up") == "\n\n"


def test_a_projects_own_fixtures_of_the_same_names_are_left_alone(project):
    project.write({"tests/test_a.py": """
        import pytest

        @pytest.fixture
        def optimized_mode(): return "own"

        @pytest.fixture
        def checkpoint(): return "own"

        def test_it(optimized_mode, checkpoint):
            assert optimized_mode == checkpoint == "own"
    """})  # fmt: skip
    assert project.run().outcomes == {"test_it": "passed"}


@pytest.mark.parametrize(
    ("python", "flags"),
    [
        (["-m", "pytest"], ["--cov=src"]),
        (["-m", "pytest"], ["--cov=src", "--cov-branch", "-n2"]),
        (["-m", "coverage", "run", "--source=src", "-m", "pytest"], []),
    ],
)
def test_lines_that_run_only_in_a_worker_are_covered_even_if_it_crashes(project, python, flags):
    project.write({
        "src/code_.py": "def early():\n    return 1\ndef late():\n    return 2\ndef never():\n    return 3\n",
        "tests/test_a.py": """
            import os, code_

            def test_early(optimized_mode): optimized_mode and code_.early()
            def test_crash(optimized_mode): optimized_mode and os._exit(1)
            def test_late(optimized_mode): optimized_mode and code_.late()
        """,
    })  # fmt: skip
    result = project.run(*flags, python=python, plugins=["ckptguard", "pytest_cov", "xdist"])
    assert result.named("failed") == {"test_crash[-O]"}
    assert project.covered_lines("src/code_.py") == [1, 2, 3, 4, 5]
    assert [file.name for file in project.path.glob(".coverage*")] == [".coverage"]


def test_under_xdist_no_worker_starts_while_a_fixture_forbids_processes(project):
    project.write({"tests/test_a.py": """
        from unittest import mock
        import pytest

        @pytest.fixture(scope="session", autouse=True)
        def no_processes():
            with mock.patch("subprocess.Popen", None):
                yield

        def test_it(optimized_mode): pass
    """})  # fmt: skip
    assert project.run("-n1", plugins=["ckptguard", "xdist"]).named("passed") == {"test_it", "test_it[-O]"}


def test_a_conftest_sees_the_same_selection_and_a_test_may_patch_what_the_worker_uses(project):
    project.write({
        "conftest.py": """
            import pytest

            def pytest_runtest_setup(item):
                if not item.config.option.markexpr:
                    pytest.skip("only on request")
        """,
        "tests/test_a.py": """
            from unittest import mock
            import pytest

            @pytest.fixture(scope="module", autouse=True)
            def patched():
                with mock.patch("os.getpid", lambda: 1), mock.patch.multiple("pickle", dumps=None, loads=None):
                    yield

            @pytest.mark.optimized_mode
            @pytest.mark.parametrize("number", [1, 2])
            def test_it(number): pass
        """,
    })  # fmt: skip
    assert list(project.run("-m", "optimized_mode", "-x").outcomes.values()) == ["passed"] * 4


def test_a_twin_can_collect_what_its_module_made_on_import(project):
    project.write({"tests/test_a.py": """
        import gc, weakref

        class Model: pass
        models = [Model()]
        models[0].itself = models[0]

        def test_it(optimized_mode):
            reference = weakref.ref(models.pop())
            gc.collect()
            assert gc.isenabled() and reference() is None
    """})  # fmt: skip
    assert project.run().outcomes == {"test_it": "passed", "test_it[-O]": "passed"}
