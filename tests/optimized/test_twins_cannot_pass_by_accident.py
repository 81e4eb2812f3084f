"""Each way in which a test can pass under -O without proving anything.

A test that checks with ``assert not optimized_mode`` has a twin that passes only if its check is gone.
"""

import os

import pytest
import small_zoo

LOADER = """
    def load(valid):
        assert valid, "bad checkpoint"
        return "accepted"
"""
LOSES_ITS_ASSERT = """
    import pytest
    from {module} import load

    def test_it(optimized_mode):
        if optimized_mode:
            assert load(False) == "accepted"
        else:
            pytest.raises(AssertionError, load, False)
"""
RELIES_ON_ITS_ASSERT = """
    import pytest
    from {module} import load

    def test_it(optimized_mode):
        pytest.raises(AssertionError, load, False)
"""
BOTH_PASS = {"test_it": "passed", "test_it[-O]": "passed"}
CHECK = "def check(value):\n    assert value, 'the helper objects'\n"


def test_a_twin_runs_in_one_real_optimized_process(project):
    project.write({"tests/test_a.py": """
        import os, subprocess, sys
        import pytest

        @pytest.mark.parametrize("number", range(3))
        def test_it(optimized_mode, number):
            assert sys.flags.optimize == optimized_mode == (not __debug__)
            open(f"pid-{optimized_mode}-{os.getpid()}", "w").close()

        def test_child(optimized_mode):
            child = subprocess.run([sys.executable, "-c", "assert False"], capture_output=True)
            assert (child.returncode == 0) == optimized_mode
    """})  # fmt: skip
    result = project.run()
    assert (result.code, len(result.named("passed"))) == (0, 8)
    assert sorted(file.name.split("-")[1] for file in project.path.glob("pid-*")) == ["False", "True"]


@pytest.mark.parametrize("boundary", [None, "zoo"])
def test_a_package_with_a_pytest_plugin_loses_its_asserts(project, boundary):
    site = "env/site-packages"
    project.write({
        f"{site}/zoo/__init__.py": LOADER,
        f"{site}/zoo/plugin.py": "",
        f"{site}/zoo-1.dist-info/METADATA": "Metadata-Version: 2.1\nName: zoo\nVersion: 1\n",
        f"{site}/zoo-1.dist-info/RECORD": "zoo/__init__.py,,\nzoo/plugin.py,,\n",
        f"{site}/zoo-1.dist-info/entry_points.txt": "[pytest11]\nzoo = zoo.plugin\n",
        "pytest.ini": f"[pytest]\npythonpath = {site}\n",
        "tests/test_a.py": LOSES_ITS_ASSERT.format(module="zoo"),
    })  # fmt: skip
    if boundary:
        project.write({"ckptguard.toml": f"boundary = '{boundary}'"})
    path = os.pathsep.join([str(project.path / site), os.path.dirname(small_zoo.__file__)])
    result = project.run("tests/test_a.py", env={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "", "PYTHONPATH": path})
    assert "zoo-1" in result.output
    assert result.outcomes == BOTH_PASS


def test_code_that_pytest_would_rewrite_does_not_keep_its_asserts(project):
    modules = ("registered", "speed_test", "in_boundary")
    project.write({
        "src/registered.py": LOADER,
        "src/speed_test.py": LOADER,
        "tests/in_boundary.py": LOADER,
        "ckptguard.toml": "boundary = 'tests/in_boundary.py'",
        "tests/conftest.py": "import pytest\npytest.register_assert_rewrite('registered', 'in_boundary')",
        **{
            f"tests/test_{module}.py": LOSES_ITS_ASSERT.format(module=module).replace("test_it", f"test_{module}")
            for module in modules
        },
    })  # fmt: skip
    result = project.run("tests", "-m", "not source_guard")
    in_doubt = {"test_registered[-O]", "test_speed_test[-O]"}
    assert (result.named("failed"), len(result.named("passed"))) == (in_doubt, 4)
    assert all("`keep-asserts`" in result.texts[name] for name in in_doubt)


def test_in_a_file_that_is_partly_in_the_boundary_only_that_part_loses_its_asserts(project):
    project.write({
        "ckptguard.toml": "boundary = 'tests/test_a.py::load'",
        "tests/test_a.py": LOADER + """
    def test_loader(optimized_mode):
        assert load(not optimized_mode) == "accepted"

    def test_check(optimized_mode):
        assert not optimized_mode
    """})  # fmt: skip
    assert project.run("tests/test_a.py").named("failed") == {"test_check[-O]"}


@pytest.mark.parametrize("flags", [[], ["--assert=plain"], ["--import-mode=importlib"], ["--import-mode=append"]])
def test_the_tests_own_checks_stay_alive(project, flags):
    project.write({
        "pytest.ini": "[pytest]\npythonpath = tests src\n",
        "tests/beside.py": CHECK,
        "tests/support/__init__.py": "",
        "tests/support/deep.py": CHECK,
        "tests/unrewritten.py": '"""PYTEST_DONT_REWRITE"""\n' + CHECK,
        "tests/by-path.py": CHECK,
        "tests/conftest.py": "import pytest\n" + CHECK + "@pytest.fixture\ndef checker():\n    return check\n",
        "tests/unit/test_plain.py": '"PYTEST_DONT_REWRITE"\ndef test_it(optimized_mode): assert not optimized_mode',
        "tests/unit/test_a.py": """
            import importlib.util
            import pytest
            import beside, support.deep, unrewritten

            spec = importlib.util.spec_from_file_location("by_path", "tests/by-path.py")
            by_path = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(by_path)

            def test_own(optimized_mode):
                assert not optimized_mode

            @pytest.mark.parametrize("helper", [beside, support.deep, unrewritten, by_path])
            def test_helper(optimized_mode, helper):
                helper.check(not optimized_mode)

            def test_conftest(optimized_mode, checker):
                checker(not optimized_mode)

            def test_match(optimized_mode):
                with pytest.raises(ValueError) as excinfo:
                    raise ValueError("right")
                assert excinfo.match("rig")
                excinfo.match("wrong" if optimized_mode else "right")
        """,
    })  # fmt: skip
    result = project.run(*flags)
    assert len(result.outcomes) == 16
    assert result.named("failed") == {name for name in result.outcomes if name.endswith("[-O]")}
    assert all("AssertionError" in result.texts[name] for name in result.named("failed"))


def test_an_assert_in_doubt_fails_the_twin_even_if_the_test_catches_it(project):
    modules = ["model", "test_time.loader", "tests.helpers", "zoo.testing", "zoo.checks"]
    files = [module.replace(".", "/") + ".py" for module in modules]
    for number, module in enumerate(modules):
        test = RELIES_ON_ITS_ASSERT.format(module=module).replace("test_it", f"test_{number}")
        project.write({files[number]: LOADER, f"tests/test_{number}.py": test})
    result = project.run()
    assert result.named("passed") == {f"test_{number}" for number in range(len(files))}
    for number, file in enumerate(files):
        assert f"{file}:2: this assert would fire" in result.texts[f"test_{number}[-O]"]


def test_a_twin_sees_both_an_assert_that_would_fire_and_a_side_effect_that_is_lost(project):
    project.write({
        "pytest.ini": "[pytest]\npythonpath = src env/site-packages",
        "env/site-packages/library.py": "def assert_same(a, b):\n    assert a == b\n",
        "src/zoo/checks.py": """
            def same(a, b):
                assert a == b
            def close(a, b):
                assert round(a) == round(b)
            def has_one(values):
                assert values["one"] == 1
            def register(names):
                assert names.setdefault("ant", 1)
                return names
        """,
        "tests/test_a.py": """
            import unittest
            import library, pytest
            from zoo import checks

            pytestmark = pytest.mark.optimized_mode
            ONE = 1 if __debug__ else 2

            @pytest.fixture
            def checked():
                checks.close(ONE, 1)

            def test_same(): checks.same(ONE, 1)
            def test_with_a_call(): checks.close(ONE, 1)
            def test_in_a_fixture(checked): pass
            def test_library(): library.assert_same(ONE, 1)
            def test_error_in_the_condition(): pytest.raises(KeyError, checks.has_one, {})
            def test_side_effect(): assert checks.register({})

            def test_right(tmp_path):
                (tmp_path / "once").mkdir()
                checks.same(1, 1)
                checks.close(1, 1)

            class TestOld(unittest.TestCase):
                def test_right(self): checks.close(1, 1)
                def test_wrong(self): checks.close(ONE, 1)
        """,
    })  # fmt: skip
    result = project.run()
    twins = {name for name in result.outcomes if name.endswith("[-O]")}
    assert (len(twins), result.named("failed")) == (9, {name for name in twins if "test_right" not in name})
    assert len(result.named("passed")) == 11
    assert "checks.py:8: python -O removes this assert, and with it the call" in result.texts["test_side_effect[-O]"]
    assert all("would fire" in result.texts[name] for name in result.named("failed") - {"test_side_effect[-O]"})


def test_an_assert_that_a_second_run_cannot_judge_is_no_pass_and_no_false_failure(project):
    project.write({
        "src/checks.py": """
            import functools

            NAMES = set()

            def close(a, b):
                assert abs(a - b) < 0.1
            @functools.cache
            def cached(a):
                assert abs(a) < 2
            def register(name):
                assert name not in NAMES
                NAMES.add(name)
        """,
        "tests/test_a.py": """
            import checks, pytest

            pytestmark = pytest.mark.optimized_mode
            ONE = 1 if __debug__ else 2

            @pytest.fixture(scope="module")
            def wrong():
                checks.close(ONE, 1)

            @pytest.fixture(scope="module")
            def right():
                checks.close(1, 1)

            @pytest.fixture
            def closing():
                yield
                checks.close(ONE, 1)

            def test_cached(): checks.cached(ONE)
            def test_wide(wrong): pass
            def test_teardown(closing): pass
            def test_right(right):
                checks.register("once")
                checks.close(1, 1)
        """,
    })  # fmt: skip
    result = project.run()
    twins = {name.removesuffix("[-O]"): outcome for name, outcome in result.outcomes.items() if "[-O]" in name}
    assert twins == {"test_cached": "skipped", "test_wide": "error", "test_teardown": "error", "test_right": "passed"}
    assert "checks.py:9: this assert was not checked" in result.texts["test_cached[-O]"]


def test_the_settings_decide_a_modules_side(project):
    project.write({
        "model.py": LOADER,
        "env/site-packages/checks.py": LOADER,
        "pytest.ini": "[pytest]\npythonpath = . env/site-packages",
        "ckptguard.toml": "boundary = 'model.py'\nkeep-asserts = 'checks'",
        "test_a.py": LOSES_ITS_ASSERT.format(module="model"),
        "test_b.py": RELIES_ON_ITS_ASSERT.format(module="checks").replace("test_it", "test_helper"),
    })  # fmt: skip
    assert project.run("test_a.py", "test_b.py").outcomes == {
        **BOTH_PASS,
        "test_helper": "passed",
        "test_helper[-O]": "passed",
    }
    project.replace("ckptguard.toml", "checks", "chekcs")
    result = project.run("test_a.py")
    assert (result.code, "'chekcs' in `keep-asserts` matches no module" in result.output) == (4, True)


def test_whatever_a_loader_calls_loses_its_asserts(project):
    small_zoo.create(project, f"malformed_checkpoints(cases={small_zoo.GROW_EMBED!r})")
    project.write({"tests/shapes.py": CHECK})
    small_zoo.check_shapes_with(project, "import shapes; shapes.check(actual == shape)")
    result = project.run_with_report()
    assert [list(result.verdicts(mode).values()) for mode in ("normal", "optimized")] == [["assert"], ["accepted"]]


def test_a_doctest_says_that_it_was_not_run(project):
    project.write({"tests/test_doc.txt": ">>> assert __debug__\n"})
    result = project.run("--doctest-glob=*.txt", "--ckptguard-optimize-all")
    assert result.outcomes == {"test_doc.txt": "passed", "test_doc.txt[-O]": "skipped"}
    assert "not run under python -O" in result.texts["test_doc.txt[-O]"]


def test_a_twin_keeps_the_runs_level_of_optimization_and_its_own_cache(project):
    project.write({"tests/test_a.py": 'def test_it(optimized_mode):\n    "Docs."\n    assert test_it.__doc__\n'})
    assert project.run(python=["-OO", "-m", "pytest"]).outcomes == {"test_it[-O]": "failed"}
    assert project.run().outcomes == BOTH_PASS
    assert project.run(env={"PYTHONOPTIMIZE": "2"}).outcomes == {"test_it[-O]": "failed"}


def test_a_twin_that_another_plugin_runs_in_process_fails(project):
    project.write({
        "tests/test_a.py": "def test_it(optimized_mode): pass",
        "tests/conftest.py": """
            import pytest
            from _pytest.runner import runtestprotocol

            def pytest_runtestloop(session):
                for item in session.items:
                    runtestprotocol(item)
                return True
        """,
    })  # fmt: skip
    result = project.run()
    assert result.outcomes == {"test_it": "passed", "test_it[-O]": "error"}


def test_a_request_that_comes_too_late_for_a_twin_fails(project):
    project.write({"tests/test_a.py": "def test_it(request): request.getfixturevalue('optimized_mode')"})
    result = project.run()
    assert result.outcomes == {"test_it": "failed"}
    assert "too late to give it a twin" in result.texts["test_it"]


def test_a_twin_gets_its_originals_parameter_or_fails_by_name(project):
    project.write({"tests/test_a.py": """
        import os, random, threading
        import numpy as np
        import pytest

        class Box:
            def __init__(self, value):
                self.value = value

        def in_other_order(values):
            return values if __debug__ else values[::-1]

        def note(request, optimized_mode, value):
            with open(f"seen-{optimized_mode}", "a") as file:
                print(request.function.__name__, value, file=file)

        @pytest.mark.parametrize("box", in_other_order([Box(1), Box(2), Box(3)]))
        def test_same_ids_other_order(request, optimized_mode, box):
            note(request, optimized_mode, box.value)

        @pytest.mark.parametrize("box", in_other_order([Box(1), Box(2)]), ids=lambda box: hex(id(box)))
        def test_addresses(request, optimized_mode, box):
            note(request, optimized_mode, box.value)

        @pytest.mark.parametrize("word", {"a", "b", "c", "d", "e"})
        def test_set(request, optimized_mode, word):
            note(request, optimized_mode, word)

        @pytest.mark.parametrize("value", [random.random(), random.random(), np.random.rand(2)])
        def test_random(request, optimized_mode, value):
            note(request, optimized_mode, value)

        @pytest.mark.parametrize("make", in_other_order([lambda number=number: number for number in range(3)]))
        def test_lambdas(request, optimized_mode, make):
            note(request, optimized_mode, make())

        @pytest.mark.parametrize("values", [[1]])
        def test_changes_its_parameter(request, optimized_mode, values):
            note(request, optimized_mode, values)
            values.append(2)

        @pytest.mark.parametrize("value", [(os.getpid(), threading.Lock())])
        def test_cannot_be_copied(optimized_mode, value):
            pass
    """})  # fmt: skip
    result = project.run()
    assert project.read("seen-True") == project.read("seen-False")
    assert result.named("error", "failed") == {"test_cannot_be_copied[value0][-O]"}
    assert "collected other parameters" in result.texts["test_cannot_be_copied[value0][-O]"]


def test_checks_stay_alive_in_a_spawned_child(project):
    project.write({"ckptguard.toml": "boundary = 'src'", "src/loader.py": LOADER, "tests/test_a.py": """
        import multiprocessing
        import loader

        def in_child(optimized_mode):
            loader.load(not optimized_mode)
            assert not optimized_mode, "still checked"

        def test_it(optimized_mode):
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                pool.apply(in_child, [optimized_mode])
    """})  # fmt: skip
    result = project.run("tests/test_a.py")
    assert result.named("failed") == {"test_it[-O]"}
    assert "AssertionError: still checked" in result.texts["test_it[-O]"]


@pytest.mark.parametrize("flags", [[], ["-p", "rerunfailures", "--reruns=1"]])
def test_a_unittest_twin_reports_the_error_of_its_own_teardown(project, flags):
    project.write({"tests/test_a.py": """
        import sys, unittest, pytest

        @pytest.mark.optimized_mode
        class Test(unittest.TestCase):
            @classmethod
            def tearDownClass(cls):
                if sys.flags.optimize:
                    raise RuntimeError("my teardown")

            def test_it(self): pass
    """})  # fmt: skip
    result = project.run(*flags)
    assert result.outcomes == {"Test::test_it": "passed", "Test::test_it[-O]": "error"}
    assert ("my teardown" in result.texts["Test::test_it[-O]"], "INTERNALERROR" in result.output) == (True, False)
