"""The valid checkpoint must load as the same model under python and python -O."""

import pytest
import small_zoo

SAME_RESULT = "both-modes/same-result"
UTIL = """
    def scale(tensor):
        tensor *= 2
        return True

    def prepare(tensors):
        assert isinstance(tensors, dict)
        assert scale(tensors["embed.weight"])
        return tensors
"""
MARKER = "malformed_checkpoints(groups=['tensor-missing'])"


@pytest.fixture
def differing(project):
    small_zoo.create(project)
    project.write({"src/util.py": UTIL})
    small_zoo.write_test(project, MARKER, "import util; return util.prepare(zoo.load(checkpoint))")
    return project


@pytest.mark.parametrize("flags", [[], ["-n2"]])
def test_an_assert_with_a_side_effect_is_a_gap_and_is_named(differing, flags):
    result = differing.run_with_report(*flags, plugins=["ckptguard", "xdist"])
    case = result.case(SAME_RESULT, "optimized")
    assert (result.code, case["verdict"], case["site"]) == (1, "changed", "src/util.py:7")
    assert result.named("failed") == {"test_load[ant-both-modes]"}


def test_the_baseline_knows_the_difference_until_it_is_fixed(differing):
    assert differing.run("--ckptguard-update-baseline").code == 0
    assert differing.run().code == 0
    differing.replace("src/util.py", "assert scale", "scale")
    assert "which is fixed" in differing.run().texts["test_load[ant-both-modes]"]


def test_one_mode_alone_says_that_they_were_not_compared(differing):
    result = differing.run("--ckptguard-mode=normal")
    assert (result.code, "were not compared" in result.output) == (0, True)


def test_a_result_that_differs_between_any_two_processes_is_not_accused(project):
    small_zoo.create(project)
    body = "import os; return zoo.load(checkpoint), list({str(n) for n in range(50)}), {pid}"
    small_zoo.write_test(project, MARKER, body.replace("{pid}", "0"))
    assert "python -O were not compared" not in project.run().output
    small_zoo.write_test(project, MARKER, body.replace("{pid}", "os.getpid()"))
    result = project.run()
    assert (result.code, "differs between processes" in " ".join(result.output.split())) == (0, True)
