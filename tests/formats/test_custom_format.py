"""The entry point, with examples/custom_format as an installer would leave it."""

import json
import os
import re
import subprocess
import sys

import pytest
from format_samples import EXAMPLES

from pytest_ckptguard import Checkpoint
from pytest_ckptguard.errors import CheckpointError
from pytest_ckptguard.formats.base import ENTRY_POINT_GROUP, added_formats

EXAMPLE = EXAMPLES / "custom_format"


def install(folder, entry):
    info = folder / "flatbin-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: flatbin\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[{ENTRY_POINT_GROUP}]\n{entry}\n")


def test_the_example_passes_with_the_cases_of_its_own_format(tmp_path):
    project = (EXAMPLE / "pyproject.toml").read_text()
    install(tmp_path, re.search(rf'entry-points\."{ENTRY_POINT_GROUP}"\]\n(.*)', project)[1].replace('"', ""))
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    environment["PYTHONPATH"] = os.pathsep.join([str(tmp_path), str(EXAMPLE)])
    flags = ["-p", "no:cacheprovider", f"--ckptguard-report={tmp_path / 'report.json'}"]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", *flags], cwd=EXAMPLE, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    verdicts = {case["case"]: case["verdict"] for case in json.loads((tmp_path / "report.json").read_text())["cases"]}
    assert verdicts["header/name-twice:embed"] == verdicts["tensor-shape/grow-first:mlp"] == "rejected"
    assert verdicts["valid/tensor-order:model.flat"] == "loaded"


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ("broken = no_such_module:Format", "broken = no_such_module:Format .* cannot be loaded"),
        ("wrong = json:loads", "wrong = json:loads .* must name a subclass"),
    ],
)
def test_a_bad_entry_point_is_named(tmp_path, monkeypatch, request, entry, cause):
    path = Checkpoint.synthetic(tensors={"a": (3,)}).write(tmp_path / "valid")
    install(tmp_path, entry)
    monkeypatch.syspath_prepend(tmp_path)
    added_formats.cache_clear()
    request.addfinalizer(added_formats.cache_clear)
    with pytest.raises(CheckpointError, match=cause):
        Checkpoint.read(path)
