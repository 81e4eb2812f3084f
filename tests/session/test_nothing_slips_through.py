"""What was not checked fails, by name."""

import pytest
import small_zoo
from scratch_project import Project

NORMAL_ONLY = "--ckptguard-mode=normal"


WRONG_USES = {
    "malformed_checkpoints(['file'])\ndef test(checkpoint): ...": "keywords only",
    "malformed_checkpoints(group=['file'])\ndef test(checkpoint): ...": "did you mean 'groups'",
    "malformed_checkpoints(groups=['files'])\ndef test(checkpoint): ...": "did you mean 'file'",
    "malformed_checkpoints(groups=[])\ndef test(checkpoint): ...": "the test has no case",
    "malformed_checkpoints(fixtures=['nope'])\ndef test(checkpoint): ...": "no fixture 'nope'",
    "malformed_checkpoints(errors=[3])\ndef test(checkpoint): ...": "errors must be exception classes",
    "valid_variants(families=['aunt'])\ndef test(checkpoint): ...": "unknown family 'aunt'",
    "valid_variants\n@pytest.mark.parametrize('x', [])\ndef test(checkpoint, x): ...": "empty parameter set",
    "valid_variants\ndef test(): ...": "must have the argument `checkpoint`",
    "valid_variants\ndef test(checkpoint, net): ...\n@pytest.fixture\ndef net(checkpoint): ...": "'net' asks",
    "valid_variants\n@pytest.mark.parametrize('family', 'a')\ndef test(checkpoint, family): ...": "from the marker",
    "valid_variants\nclass Test(unittest.TestCase):\n def test(self): ...": "has no effect here",
    "valid_variants(groups='file')\ndef test(checkpoint): ...": "belongs to the marker malformed_checkpoints",
    "valid_variants(cases='file/*')\ndef test(checkpoint): ...": "matches no case of the groups valid",
    "valid_variants\n@given(just(1))\ndef test(checkpoint, x): ...": "Use pytest.mark.parametrize",
}


@pytest.fixture(scope="module")
def wrong_uses(tmp_path_factory):
    """One run with a file for each wrong use."""
    project = Project(tmp_path_factory.mktemp("wrong-uses"))
    small_zoo.create(project)
    head = "import pytest, unittest\nfrom hypothesis import given\nfrom hypothesis.strategies import just\n"
    project.write({f"tests/test_{index}.py": f"{head}@pytest.mark.{use}" for index, use in enumerate(WRONG_USES)})
    return project.run("--continue-on-collection-errors", "--ignore=tests/test_zoo.py", NORMAL_ONLY)


@pytest.mark.parametrize(("index", "words"), list(enumerate(WRONG_USES.values())))
def test_a_marker_that_is_used_wrongly_is_an_error_that_names_the_cause(wrong_uses, index, words):
    text = wrong_uses.errors[f"tests/test_{index}.py"]
    assert (words in text, "pytest_ckptguard" in text) == (True, False)


def test_a_new_family_fails_until_it_has_a_checkpoint_or_a_reason(project):
    small_zoo.create(project, settings="families = 'src/families/*/loader.py'\nper-family.cat.skip = 'too large'")
    project.write({f"src/families/{name}/loader.py": "" for name in ("ant", "bee", "cat", "dog")})
    project.write({"checkpoints/dog/model.safetensors": "version https://git-lfs.github.com/spec/v1"})
    result = project.run()
    for suffix in ("", "[-O]"):
        outcomes = [result.outcomes[f"test_load[{name}-tensor-shape]{suffix}"] for name in ("ant", "bee", "cat", "dog")]
        assert outcomes == ["passed", "failed", "skipped", "failed"]
    assert "'bee' has no valid checkpoint" in result.texts["test_load[bee-tensor-shape]"]
    assert "too large" in result.texts["test_load[cat-tensor-shape][-O]"]
    assert "Git LFS pointer" in result.texts["test_load[dog-tensor-shape]"]


@pytest.mark.parametrize(
    ("settings", "arguments", "words"),
    [
        ("families = 'nowhere/*'", [], "matches nothing"),
        ("per-family.aunt.skip = 'gone'", [], "per-family.aunt is for a family that does not exist"),
        ("ignore = {'tensor-shape/*:ghost' = 'padded'}", [], "'tensor-shape/*:ghost' in `ignore` matches no case"),
        ("ignore = {'tensor-shape/*:ghost' = 'padded'}", ["-n1"], "matches no case"),
        ("ignore = {'*' = 'lazy'}", [], "has no case at all"),
        ("errors = 'zoo.Absent'", [], "'zoo.Absent', which cannot be imported"),
        ("", ["--ckptguard-case=tensor-shape/nope"], "matches no case"),
        ("", ["--ckptguard-case=nope/*"], "matches no case"),
        ("", ["--ckptguard-case=tensor-shape/*", "--ckptguard-case=typo/*"], "=typo/* matches no case"),
    ],
)
def test_a_setting_or_flag_that_checks_nothing_fails_the_run(project, settings, arguments, words):
    small_zoo.create(project, settings=settings)
    result = project.run(NORMAL_ONLY, *arguments, plugins=["ckptguard", "xdist"])
    assert result.code in (1, 2)
    assert words in result.output
    assert "failed" in result.output.splitlines()[-1] or "error" in result.output.splitlines()[-1]


def test_a_test_whose_only_group_is_skipped_fails(project):
    small_zoo.create(project, "malformed_checkpoints(groups=['index'])")
    result = project.run(NORMAL_ONLY)
    assert result.outcomes == {"test_load[ant-index]": "failed"}
    assert "has no case at all" in result.texts["test_load[ant-index]"]


def test_an_ignored_case_is_not_run_and_a_partial_run_does_not_judge_the_patterns(project):
    ignore = "[ignore]\n'*/grow-first:embed.*' = 'padded'\n'tensor-missing/*' = 'optional'"
    small_zoo.create(project, settings=ignore)
    other = project.read("tests/test_zoo.py").replace("tensor-shape'", "tensor-missing', 'tensor-shape'")
    project.write({"more/test_more.py": other})
    result = project.run_with_report("tests", NORMAL_ONLY)
    assert result.code == 0
    assert small_zoo.GROW_EMBED not in result.verdicts()
    assert "tensor-shape/grow-first:norm.weight" in result.verdicts()


@pytest.mark.parametrize(
    ("files", "arguments", "words"),
    [
        ({"ckptguard.toml": "boundry = 'src'"}, [], "ckptguard.toml: unknown key 'boundry'; did you mean 'boundary'?"),
        ({"pyproject.toml": "[tool.ckptguard]\ntimeout = 'long'"}, [], "pyproject.toml: 'timeout' must be a number"),
        ({}, ["--ckptguard-report=out.txt"], "out.txt must end in"),
        ({"README.md": "Mine."}, ["--ckptguard-report=README.md"], "README.md exists and is not a report"),
        ({}, ["--ckptguard-coverage", "--ckptguard-mode=optimized"], "needs the normal mode"),
    ],
)
def test_wrong_usage_is_told_without_a_traceback(project, files, arguments, words):
    project.write(files)
    result = project.run(*arguments)
    assert (result.code, words in result.output, "Traceback" in result.output) == (4, True, False)


def test_ignoring_a_fixtures_case_too_leaves_no_case(project):
    small_zoo.create(project, "malformed_checkpoints(groups='file', fixtures='tmp_path')", "ignore = {'*' = 'lazy'}")
    assert set(project.run(NORMAL_ONLY).outcomes.values()) == {"failed"}


def test_a_family_cannot_be_left_out_by_a_narrow_marker_or_a_fixture(project):
    small_zoo.create(project, settings="families = ['ant', 'bee', 'cat', 'new']", families=("ant", "bee", "cat"))
    project.write({"tests/test_zoo.py": """
        import pytest, zoo

        @pytest.fixture
        def loader(family):
            return pytest.importorskip("absent" if family == "bee" else "zoo")

        @pytest.fixture
        def valid_checkpoint(valid_checkpoint, family):
            return pytest.skip("too large") if family == "cat" else valid_checkpoint

        @pytest.mark.valid_variants(groups='valid', families=["ant", "bee", "cat"])
        def test_load(checkpoint, loader):
            return loader.load(checkpoint)
    """})  # fmt: skip
    result = project.run(NORMAL_ONLY)
    assert result.named("passed", "skipped") == {"test_load[ant-valid]"}
    assert "could not import 'absent'" in result.texts["test_load[bee-valid]"]
    assert "too large" in result.texts["test_load[cat-valid]"]
    assert "'new' has no checkpoint and no test" in result.texts["settings"]


def test_a_skipped_test_of_another_group_does_not_excuse_an_idle_pattern(project):
    small_zoo.create(project, settings="ignore = {'tensor-shape/typo*' = 'padded'}")
    project.write(
        {"tests/test_b.py": "import pytest\n@pytest.mark.skip\n@pytest.mark.valid_variants\ndef test(checkpoint): ..."}
    )
    assert "matches no case" in project.run(NORMAL_ONLY).texts["settings"]
