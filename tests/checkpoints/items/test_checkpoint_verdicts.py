import contextlib
import os
import re
import shlex

import pytest
import small_zoo
from small_zoo import EMBED, GROW_EMBED, NORM, SHAPE_SITE

NORMAL_ONLY = "--ckptguard-mode=normal"


def test_a_strict_loader_passes_for_every_family_and_group_in_both_modes(project):
    marker = "malformed_checkpoints(groups=['tensor-shape', 'tensor-missing', 'index'])"
    marker += "\n@pytest.mark.valid_variants(groups='valid')"
    small_zoo.create(project, marker, families=("ant", "bee"))
    result = project.run_with_report()
    groups = ("tensor-shape", "tensor-missing", "index", "valid")
    names = [f"test_load[{family}-{group}]" for family in ("ant", "bee") for group in groups]
    assert list(result.outcomes) == names + [f"{name}[-O]" for name in names]
    assert result.named("skipped") == {name for name in result.outcomes if "index" in name}
    assert "does not take model.safetensors resharded" in result.texts["test_load[ant-index]"]
    assert (result.code, result.report["complete"], len(result.report["items"])) == (0, True, 16)
    assert {case["verdict"] for case in result.report["cases"]} == {"rejected", "loaded"}
    assert not list(project.temporary.iterdir())


def test_an_assert_is_told_apart_in_the_two_modes_and_its_command_reruns_it(project):
    small_zoo.create(project)
    small_zoo.check_shapes_with(project, "assert actual == shape, 'odd shape'")
    result = project.run_with_report("--ckptguard-keep=kept")
    normal, twin = result.case(GROW_EMBED), result.case(GROW_EMBED, "optimized")
    keys = ("verdict", "error", "message", "site")
    assert [normal[key] for key in keys] == ["assert", "AssertionError", "odd shape", SHAPE_SITE]
    assert [twin[key] for key in keys] == ["accepted", None, None, None]
    assert [len(causes) for causes in result.subtests.values()] == [1, 1]
    assert "an assert stops these; python -O accepts them" in result.output
    assert "pytest_ckptguard" not in result.output
    assert re.fullmatch(r"\d+ of \d+ cases failed: \d+ assert", result.texts["test_load[ant-tensor-shape]"])

    text = result.subtests["test_load[ant-tensor-shape][-O]"][0][1]
    assert "(38, 16), not (37, 16)" in text
    rows = dict(line.split(maxsplit=1) for line in text.splitlines()[1:])
    assert sorted(os.listdir(rows["files:"])) == ["config.json", "model.safetensors"]
    words = shlex.split(rows["rerun:"])
    again = project.run_with_report(*words[words.index("outcome_log") + 1 :])
    assert [(case["case"], case["mode"]) for case in again.report["cases"]] == [(GROW_EMBED, "optimized")]


def test_each_way_of_failing_has_its_verdict(project):
    ways = {
        "rejected": ("raise ValueError(name)", "rejected"),
        "subclass": ("raise UnicodeError(f'got {actual}')", "rejected"),
        "vague": ("raise ValueError('no')", "vague"),
        "library": ("numpy.zeros(5).reshape(2, 2)", "incidental"),
        "other": ("raise KeyError(name)", "wrong-error"),
        "exits": ("sys.exit(0)", "wrong-error"),
        "declared": ("raise KeyError(name)", "rejected"),
        "asserts": ("raise AssertionError(name)", "assert"),
    }
    settings = "per-family.declared.errors = 'builtins.LookupError'\nper-family.asserts.errors = 'Exception'"
    small_zoo.create(project, settings=settings, families=ways)
    branches = "".join(f"\n        if actual != shape and WAY == {way!r}: {code}" for way, (code, _) in ways.items())
    small_zoo.check_shapes_with(project, "import numpy, sys" + branches)
    small_zoo.write_test(
        project, "malformed_checkpoints(groups='tensor-shape')", "zoo.WAY = checkpoint.name; zoo.load(checkpoint)"
    )
    result = project.run_with_report(NORMAL_ONLY, f"--ckptguard-case={GROW_EMBED}")
    assert {case["family"]: case["verdict"] for case in result.report["cases"]} == {
        way: verdict for way, (_, verdict) in ways.items()
    }
    assert result.named("passed") == {
        f"test_load[{way}-tensor-shape]" for way in ("rejected", "subclass", "vague", "declared")
    }


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
def test_a_crash_a_hang_or_a_flood_of_memory_costs_one_case(project):
    small_zoo.create(project, settings="timeout = 1.5\nmemory-limit = 100")
    small_zoo.check_shapes_with(project, """import ctypes, time
        if actual == (38, 16): ctypes.string_at(0)
        while actual == (36, 16): pass
        held = []
        while actual == (37, 17): held.append(bytearray(b"x") * 2**22); time.sleep(0.001)
        if actual == (37, 15): bytearray(b"x") * (110 * 2**20)
        """ + small_zoo.SHAPE_CHECK)  # fmt: skip
    result = project.run_with_report(NORMAL_ONLY)  # the next test has a death in each mode
    bad = {case: verdict for case, verdict in result.verdicts().items() if verdict != "rejected"}
    faults = {"grow-first": "crashed", "shrink-first": "hung", "grow-last": "crashed", "shrink-last": "crashed"}
    assert bad == {f"tensor-shape/{fault}:{EMBED}": verdict for fault, verdict in faults.items()}
    assert result.verdicts()[f"tensor-shape/grow-first:{NORM}"] == "rejected"
    assert result.case(GROW_EMBED)["site"] == "src/zoo.py:20"
    assert "SIGSEGV" in result.case(GROW_EMBED)["detail"]
    assert "memory-limit" in result.case(f"tensor-shape/shrink-last:{EMBED}")["detail"]
    assert "did not finish in 1.5 s" in result.case(f"tensor-shape/shrink-first:{EMBED}")["detail"]


@pytest.mark.parametrize("flags", [[], ["-n1"]], ids=["ahead", "lockstep"])
def test_a_death_in_a_later_item_is_laid_to_its_case_and_repeats_no_other(project, flags):
    small_zoo.create(project, families=("ant", "bee", "cat"))
    project.write({"tests/test_0.py": "def test_that_loads_nothing(optimized_mode): pass"})
    small_zoo.check_shapes_with(project, """import os
        if actual != shape:
            with open("loads", "a") as log: print(__debug__, WAY, name, actual, file=log)
        if WAY != "ant" and actual == (37, 17): os._exit(0)
        """ + small_zoo.SHAPE_CHECK)  # fmt: skip
    body = "zoo.WAY = checkpoint.name; zoo.load(checkpoint)"
    small_zoo.write_test(project, "malformed_checkpoints(groups='tensor-shape')", body)
    result = project.run_with_report(*flags, plugins=["ckptguard", "xdist"])
    cases = result.report["cases"]
    assert {(each["family"], each["mode"], each["case"], each["verdict"]) for each in cases if each["gap"]} == {
        (family, mode, f"tensor-shape/grow-last:{EMBED}", "crashed")
        for family in ("bee", "cat")
        for mode in ("normal", "optimized")
    }
    loads = project.read("loads").splitlines()
    assert len(loads) == len(set(loads)) == len(cases)


def test_without_a_control_that_loads_nothing_counts(project):
    bodies = {
        "refuses": "raise ValueError('embed.weight norm.weight')",
        "skips": "pytest.importorskip('absent_library')",
        "dies": "os._exit(0)",
        "breaks": "zoo.load(checkpoint); zoo.load = lambda _: int('x')",
    }
    small_zoo.create(project)
    tests = "".join(f"def test_{name}(checkpoint):\n    {body}\n" for name, body in bodies.items())
    marker = "pytestmark = pytest.mark.malformed_checkpoints(groups=['tensor-shape'])"
    project.write({"tests/test_zoo.py": f"import os, pytest, zoo\n{marker}\n{tests}"})
    result = project.run_with_report(NORMAL_ONLY)
    assert set(result.outcomes.values()) == {"failed"}
    assert result.report["cases"] == []
    reasons = {item["test"].split("test_")[2].split("[")[0]: item["reason"] for item in result.report["items"]}
    assert "does not load, so" in reasons["refuses"]
    assert "absent_library" in reasons["skips"]
    assert "exited with code 0 while it loaded the valid checkpoint" in reasons["dies"]
    assert "does not load after the cases" in reasons["breaks"]


def test_results_are_compared_only_where_they_can_be_trusted(project):
    bodies = {
        "same": "return zoo.load(checkpoint)",
        "lazy": "yield from zoo.load(checkpoint).items()",
        "nothing": "zoo.load(checkpoint)",
        "constant": "return len(zoo.load(checkpoint))",
        "unrepeatable": "return zoo.load(checkpoint), os.urandom(8)",
        "changed": "return zoo.load(checkpoint), (checkpoint / 'config.json').stat().st_size",
        "refuses": "return zoo.load(checkpoint if str(checkpoint).isascii() else None)",
    }
    small_zoo.create(project, families=bodies, extra={"spare.weight": (5, 7)})
    functions = "".join(f"def {name}(checkpoint):\n    {body}\n" for name, body in bodies.items())
    project.write({"tests/test_zoo.py": f"import os, pytest, zoo\n{functions}" + """
@pytest.mark.malformed_checkpoints(groups=["tensor-shape"])
@pytest.mark.valid_variants(groups='valid')
def test_load(family, checkpoint):
    return globals()[family](checkpoint)
"""})  # fmt: skip
    result = project.run_with_report(NORMAL_ONLY)
    found = {family: set(result.verdicts(family=family).values()) - {"rejected"} for family in bodies}
    assert found == {
        **{family: {"loaded", "unused"} for family in ("same", "lazy")},
        **{family: {"loaded-unchecked", "accepted"} for family in ("nothing", "constant", "unrepeatable")},
        "changed": {"loaded", "changed", "unused"},
        "refuses": {"loaded", "refused", "unused"},
    }
    spare = [verdict for case, verdict in result.verdicts(family="same").items() if "spare" in case]
    assert spare == ["unused"]


def test_a_loader_that_writes_harms_neither_the_users_files_nor_the_next_case(project):
    small_zoo.create(project)
    body = """seen = (checkpoint / "config.json").read_bytes()
    open("paths", "a").write(f"{checkpoint}\\n")
    try: return zoo.load(checkpoint)
    finally: open(checkpoint / "config.json", "r+b").write(b"!"); (checkpoint / "cache").mkdir()"""
    small_zoo.write_test(project, "malformed_checkpoints(groups=['tensor-shape'])", body)
    before = {file: file.read_bytes() for file in (project.path / "checkpoints/ant").iterdir()}
    assert set(project.run_with_report(NORMAL_ONLY).verdicts().values()) == {"rejected"}
    assert {file: file.read_bytes() for file in (project.path / "checkpoints/ant").iterdir()} == before
    paths = project.read("paths").splitlines()
    assert len(set(paths)) == len(paths) > 10


def test_a_projects_own_fixtures(project):
    small_zoo.create(project)
    project.write({"ckptguard.toml": "", "tests/test_zoo.py": """
        import pytest, zoo
        from pytest_ckptguard import Checkpoint

        @pytest.fixture(scope="session")
        def valid_checkpoint(family):
            size = len(family) + 10
            tensors = {"embed.weight": (37, size), "norm.weight": (size,)}
            return Checkpoint.synthetic({"vocab_size": 37, "hidden_size": size}, tensors)

        @pytest.fixture
        def no_norm(draft_checkpoint):
            del draft_checkpoint.tensors["norm.weight"]
            return draft_checkpoint

        @pytest.fixture
        def odd_field(draft_checkpoint, tmp_path):
            draft_checkpoint.config["rope"] = -1
            return draft_checkpoint.write(tmp_path)

        @pytest.fixture
        def once():
            print(file=open("set-up", "a"))

        @pytest.mark.parametrize("speed", ["fast"])
        @pytest.mark.malformed_checkpoints(
            groups=[], fixtures=["no_norm", "odd_field"], families=["a", "bb"], optimized=False
        )
        async def test_load(checkpoint, once, speed):
            return zoo.load(checkpoint)
    """})  # fmt: skip
    result = project.run_with_report()
    assert result.outcomes == {
        f"test_load[{family}-{group}-fast]": outcome
        for family in ("a", "bb")
        for group, outcome in (("no_norm", "passed"), ("odd_field", "failed"))
    }
    assert result.verdicts(family="bb") == {"no_norm/fixture": "rejected", "odd_field/fixture": "accepted"}
    assert project.read("set-up") == "\n" * 4


def test_under_pdb_the_normal_mode_stops_in_the_loader(project):
    small_zoo.create(project)
    small_zoo.check_shapes_with(project, "assert actual == shape")
    result = project.run("--pdb", NORMAL_ONLY)
    result.stdout.fnmatch_lines(["*entering PDB*", "> *zoo.py(19)check_shape()"])
    assert not list(project.temporary.iterdir())


def test_pytest_timeout_does_not_strike_a_case(project):
    small_zoo.create(project)
    small_zoo.check_shapes_with(project, "import time; time.sleep(0.03)\n        " + small_zoo.SHAPE_CHECK)
    assert project.run("--timeout=0.2", plugins=["ckptguard", "timeout"]).code == 0


def test_xdist_gives_the_same_report(project):
    marker = "malformed_checkpoints(groups=['tensor-shape', 'index'])"
    small_zoo.create(project, marker, "boundary = 'src'", families=("ant", "bee"))
    small_zoo.check_shapes_with(project, "assert actual == shape")
    serial = project.run_with_report("-v", plugins=["ckptguard", "xdist"])
    parallel = project.run_with_report("-v", "-n2", plugins=["ckptguard", "xdist"])
    assert (serial.code, serial.outcomes) == (parallel.code, parallel.outcomes)
    assert serial.report == parallel.report
    without_xdists_line = {
        name: [(outcome, re.sub(r"\A\[gw\d+\] .*\n", "", text)) for outcome, text in causes]
        for name, causes in parallel.subtests.items()
    }
    assert serial.subtests == without_xdists_line != {}
    assert serial.report["guard"]


@pytest.mark.parametrize("flags", [[], ["--cov=src"]])
def test_coverage_of_the_boundarys_checks(project, flags):
    small_zoo.create(project, settings="boundary = 'src/zoo.py'")
    small_zoo.check_shapes_with(project, """import util; util.look()
        if not name: raise ValueError("never")
        assert name  # ckptguard: allow for this test
        """ + small_zoo.SHAPE_CHECK)  # fmt: skip
    project.write({"src/util.py": "def look():\n    assert look\ndef idle():\n    assert idle\n"})
    result = project.run_with_report("--ckptguard-coverage", NORMAL_ONLY, *flags, plugins=["ckptguard", "pytest_cov"])
    checks = {check["line"]: check["fired"] for check in result.report["checks"]}
    assert checks == {10: False, 14: False, 20: False, 21: False, 22: True}
    assert result.report["undeclared"] == [{"path": "src/util.py", "line": 2}]
    if flags:
        assert project.covered_lines("src/util.py") == [1, 2, 3]


def test_a_long_item_shows_progress_on_a_terminal_only(project):
    pty = pytest.importorskip("pty")
    small_zoo.create(project)
    small_zoo.check_shapes_with(project, "import time; time.sleep(0.1)\n        " + small_zoo.SHAPE_CHECK)
    screen, terminal = pty.openpty()
    process = project.start(NORMAL_ONLY, stdout=terminal)
    os.close(terminal)
    shown = b""
    with contextlib.suppress(OSError), open(screen, "rb", buffering=0) as stream:
        while chunk := stream.read(4096):
            shown += chunk
    assert process.wait() == 0
    assert re.search(rb" case \d+ of \d+, about \d+ s left *\x08", shown)
    assert "\b" not in project.run(NORMAL_ONLY).output


def test_an_async_body_and_a_process_pool_are_judged_like_any_other(project):
    small_zoo.create(project)
    small_zoo.check_shapes_with(project, "if actual != shape: raise ValueError('no')")
    project.write({"tests/test_zoo.py": """
        from concurrent.futures import ProcessPoolExecutor
        import pytest, zoo

        @pytest.mark.asyncio
        @pytest.mark.valid_variants(groups='valid')
        async def test_async(checkpoint):
            return zoo.load(checkpoint)

        @pytest.fixture
        def pool():
            with ProcessPoolExecutor(1) as pool:
                yield pool

        @pytest.mark.malformed_checkpoints(groups="tensor-shape")
        def test_pool(checkpoint, pool):
            return pool.submit(zoo.load, checkpoint).result()
    """})  # fmt: skip
    result = project.run_with_report(NORMAL_ONLY, plugins=["ckptguard", "asyncio"])
    assert set(result.verdicts().values()) == {"loaded", "vague"}
    assert result.case(GROW_EMBED)["site"] == SHAPE_SITE


def test_a_wide_fixture_on_the_projects_own_family_is_made_anew_for_a_checkpoint_item(project):
    small_zoo.create(project)
    project.write({"tests/test_zoo.py": """
        import pytest, zoo

        @pytest.fixture(scope="session")
        def family(): return "own"

        @pytest.fixture(scope="session")
        def who(family): return family

        def test_plain(who, optimized_mode): assert who == "own"

        @pytest.mark.valid_variants(groups='valid')
        def test_load(who, checkpoint): assert who == "ant"
    """})  # fmt: skip
    assert list(project.run().outcomes.values()) == ["passed"] * 4
