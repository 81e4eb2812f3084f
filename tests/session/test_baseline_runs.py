import json

import pytest
import small_zoo
from scratch_project import Project

BASELINE = "ckptguard-baseline.json"
UPDATE = "--ckptguard-update-baseline"
NORMAL_ONLY = "--ckptguard-mode=normal"
ASSERT = "assert actual == shape"
XDIST = ["ckptguard", "xdist"]


def create(project):
    small_zoo.create(project, settings="boundary = 'src'", families=("ant", "bee"))
    small_zoo.check_shapes_with(project, ASSERT)
    return project


@pytest.fixture(scope="module")
def first_baseline(tmp_path_factory):
    project = create(Project(tmp_path_factory.mktemp("recorded")))
    assert project.run(UPDATE).code == 0
    return project.read(BASELINE)


@pytest.fixture
def recorded(project, first_baseline):
    project.write({BASELINE: first_baseline})
    return create(project)


def families(project):
    return json.loads(project.read(BASELINE))["cases"].get("tests/test_zoo.py::test_load", {})


def test_known_gaps_are_expected_failures_and_survive_moved_lines(recorded):
    assert families(recorded)["ant"][small_zoo.GROW_EMBED] == {"normal": "assert", "optimized": "accepted"}
    small_zoo.check_shapes_with(recorded, "\n\n        assert (\n            actual==shape\n        )")
    result = recorded.run_with_report()
    assert (result.code, set(result.outcomes.values())) == (0, {"xfailed"})
    assert all(entry["known"] for entry in result.report["cases"] + result.report["guard"])

    before = recorded.read(BASELINE)
    (recorded.path / BASELINE).unlink()
    recorded.run(UPDATE, "-n2", plugins=XDIST)
    assert recorded.read(BASELINE) == before


def test_a_new_gap_fails_beside_a_known_one(recorded):
    small_zoo.check_shapes_with(recorded, f"if actual == (38, 16): return\n        {ASSERT}\n        assert name")
    result = recorded.run_with_report(NORMAL_ONLY)
    assert set(result.outcomes.values()) == {"failed"}
    assert {case["case"] for case in result.report["cases"] if not case["known"]} == {small_zoo.GROW_EMBED}
    assert [finding["known"] for finding in result.report["guard"]] == [True, False]


def test_a_fixed_gap_fails_until_it_is_taken_out_and_a_partial_run_takes_out_only_what_it_tested(recorded):
    small_zoo.check_shapes_with(recorded, small_zoo.SHAPE_CHECK)
    result = recorded.run(NORMAL_ONLY)
    assert set(result.outcomes.values()) == {"failed"}
    assert all(UPDATE in text for text in result.texts.values())

    before = families(recorded)
    recorded.run(UPDATE, "-k", "ant", f"--ckptguard-case={small_zoo.GROW_EMBED}", NORMAL_ONLY)
    before["ant"][small_zoo.GROW_EMBED] = {"optimized": "accepted"}
    assert families(recorded) == before
    assert json.loads(recorded.read(BASELINE))["guard"]

    recorded.run(UPDATE)
    assert json.loads(recorded.read(BASELINE)) == {"version": 1, "guard": {}, "cases": {}}


def test_what_could_not_be_tested_keeps_its_entries(recorded):
    before = recorded.read(BASELINE)
    small_zoo.write_test(recorded, "malformed_checkpoints(groups=['tensor-shape'])", "raise ImportError")
    recorded.replace("ckptguard.toml", "'src'", "'source'")
    result = recorded.run_with_report(UPDATE, NORMAL_ONLY, "--maxfail=2")
    assert (result.code, result.report["complete"]) == (1, False)
    assert recorded.read(BASELINE) == before


def test_entries_of_a_family_that_is_gone_fail_a_whole_run(recorded):
    recorded.replace("ckptguard.toml", "boundary", "families = ['ant']\nboundary")
    assert "lists gaps of bee" in recorded.run(NORMAL_ONLY, "-n1", plugins=XDIST).texts["settings"]
    assert recorded.run(UPDATE).code == 0
    assert list(families(recorded)) == ["ant"]


@pytest.mark.parametrize(("text", "words"), [("<<<<<<< HEAD", "is damaged"), ('{"version": 4}', "upgrade")])
def test_a_damaged_or_newer_file_is_an_error_and_is_left_alone(project, text, words):
    project.write({"ckptguard.toml": "", BASELINE: text})
    result = project.run(UPDATE)
    assert (result.code, words in result.output, project.read(BASELINE)) == (4, True, text)


def test_neither_last_failed_nor_an_error_in_collection_drops_entries(project):
    small_zoo.create(project)
    small_zoo.check_shapes_with(project, ASSERT)
    project.write({"tests/test_zoo.py": """
        import pytest, zoo

        pytestmark = pytest.mark.malformed_checkpoints(groups=["tensor-shape"])

        @pytest.mark.parametrize("device", [-1, 1])
        def test_load(checkpoint, device): zoo.load(checkpoint)

        class TestMore:
            def test_load(self, checkpoint): zoo.load(checkpoint)
    """})  # fmt: skip
    project.run(UPDATE, NORMAL_ONLY, "-k", "not More")
    assert project.run(NORMAL_ONLY).named("failed") == {"TestMore::test_load[ant-tensor-shape]"}
    assert project.run(UPDATE, NORMAL_ONLY, "--lf").code == 0
    project.replace("tests/test_zoo.py", "(self, checkpoint)", "(self)")
    project.run(UPDATE, NORMAL_ONLY, "--continue-on-collection-errors")
    tests = [name.partition("::")[2] for name in json.loads(project.read(BASELINE))["cases"]]
    assert tests == ["TestMore::test_load", "test_load[-1]", "test_load[1]"]
