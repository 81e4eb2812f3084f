import re

import pytest

pytest.importorskip("safetensors")

LOADER = """
    import warnings
    from safetensors.numpy import load_file

    def load(folder):
        warnings.warn(f"a warning of the loader")
        return load_file(folder / "model.safetensors")
"""
TEST = """
    import loader, pytest
    from pytest_ckptguard import Checkpoint

    @pytest.fixture
    def valid_checkpoint():
        return Checkpoint.synthetic(config={"vocab_size": 7}, tensors={"embed.weight": (7, 3)})

    @pytest.mark.parametrize("number", range(31))
    @pytest.mark.malformed_checkpoints(groups=["file"], cases=["file/empty*"], optimized=False)
    def test_load(checkpoint, number):
        return loader.load(checkpoint)
"""


@pytest.mark.parametrize("ci", ["", "true"])
def test_the_summary_stands_for_many_failures_and_its_errors_line_closes_their_gaps(project, ci):
    asserts = "def other(x):\n" + "    assert x\n" * 20
    project.write({"loader.py": LOADER, "other.py": asserts, "test_it.py": TEST})
    project.write({"ckptguard.toml": 'boundary = ["other.py"]'})
    output = project.run(env={"CI": ci} if ci else {}).output
    assert len(output.splitlines()) < 50
    assert "a warning of the loader" not in output
    assert "FAILED ckptguard.toml::source_guard" in output
    assert "Source guard: 20 asserts in 1 file" in output
    assert "32 failed, " in output.splitlines()[-1]

    [line] = re.findall(r"(?m)^ +(errors = .*\S)", output)
    project.write({"ckptguard.toml": line})
    assert project.run().code == 0


def test_in_ci_a_failure_that_the_summary_stands_for_takes_one_line(project):
    project.write({"loader.py": LOADER, "test_it.py": TEST.replace("range(31)", "range(3)")})
    listed = project.run(env={"CI": "true"}).output.partition("short test summary info")[2].splitlines()[1:5]
    assert [line.split()[0].strip("=") for line in listed] == ["FAILED", "FAILED", "FAILED", ""]
