"""The parts in a whole run: the verdicts of their cases, and what the report lists."""

import pytest
from part_runs import arrays, read_json, write_files

LOADER = """
import pytest
import yaml
from safetensors.numpy import load_file


@pytest.mark.malformed_checkpoints(groups=["config"], cases=["config/plus-one:*"], optimized=False)
def test_load(checkpoint):
    settings = yaml.safe_load((checkpoint / "hparams.yaml").read_text())
    settings["net"]["channels"]
    load_file(checkpoint / "new.safetensors")
"""


def test_only_a_matched_size_that_the_loader_uses_is_a_gap(pytester):
    pytest.importorskip("safetensors")
    weights = arrays(fc__weight=(12, 20))
    files = {"hparams.yaml": "net: {channels: [12], old_dim: 20}\nepochs: 12\n", "new.safetensors": weights}
    write_files(pytester.path / "model", {**files, "old.safetensors": weights})
    pytester.makepyprojecttoml('[tool.pytest.ini_options]\n[tool.ckptguard]\ncheckpoints = "model"\n')
    pytester.makepyfile(test_loader=LOADER)
    result = pytester.runpytest_subprocess("-p", "ckptguard", "--ckptguard-report=report.json")
    assert result.ret == pytest.ExitCode.TESTS_FAILED
    report = read_json(pytester.path / "report.json")
    assert {case["case"]: case["verdict"] for case in report["cases"]} == {
        "config/plus-one:hparams.yaml::net.channels.0": "accepted",
        "config/plus-one:hparams.yaml::net.old_dim": "skipped",
    }
    rows = {part["path"]: part for part in report["parts"]}
    assert rows["hparams.yaml"]["cases"] == 2
    assert "no result that could show a difference" in rows["old.safetensors"]["reason"]
    result.stdout.fnmatch_lines(["Not checked:", "*old.safetensors*"])
