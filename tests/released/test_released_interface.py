"""What release 0a9cec1 offered goes on working. That release wrote the baseline and the list of ids here."""

import importlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
NAMES = {
    "pytest_ckptguard": "Checkpoint",
    "pytest_ckptguard.plugin": "optimized_mode valid_checkpoint draft_checkpoint",
    "pytest_ckptguard.cli": "main",
    "pytest_ckptguard.errors": "CkptguardError SettingsError BaselineError CheckpointError CannotBuild",
    "pytest_ckptguard.formats.base": "Config HEAD_SIZE NOT_FOUND NOT_A_FILE Edit Rule Extent Format cannot_hold "
    "import_extra",
    "pytest_ckptguard.formats.content": "CHUNK Span Link DANGLING_LINK Folder Piece Content Entry Changes pieces "
    "chunks read_all first_bytes sliced spooled zeros patched write_entry link_or_copy",
    "pytest_ckptguard.formats.tensor": "Array Shape Packing Tensor aligned is_float dtype_named from_torch_name "
    "torch_name",
}
REPORT_KEYS = {
    "items": "test mode outcome reason",
    "guard": "path line rule function known",
    "cases": "test family group case mode verdict error message site known description detail gap kept",
    "checks": "path line fired",
}


@pytest.mark.parametrize("module", NAMES)
def test_each_import_path_has_its_names(module):
    assert [name for name in NAMES[module].split() if not hasattr(importlib.import_module(module), name)] == []


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """The exit status and the JSON report of the stored project, with its stored settings and baseline."""
    folder = shutil.copytree(HERE / "project", tmp_path_factory.mktemp("released") / "project")
    command = [sys.executable, "-m", "pytest", "-p", "ckptguard", "--ckptguard-coverage", "--ckptguard-report=r.json"]
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("PYTEST_", "COV"))}
    done = subprocess.run(command, cwd=folder, env=environment | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"})
    return done.returncode, json.loads((folder / "r.json").read_text())


def test_a_build_that_was_green_with_its_baseline_stays_green(run):
    status, report = run
    assert (status, report["problems"]) == (0, [])
    assert [finding["known"] for finding in report["guard"]] == [True]


def test_every_case_id_is_still_tested_unless_it_was_withdrawn(run):
    [stored] = json.loads((HERE / "project/ckptguard-baseline.json").read_text())["cases"].values()
    variants = json.loads((HERE / "variant_ids.json").read_text())
    released = {(family, case) for ids in (stored, variants) for family in ids for case in ids[family]}
    tested = {(case["family"], case["case"]) for case in run[1]["cases"]}
    assert tested <= released
    assert {case.partition(":")[0] for _, case in released - tested} == {
        "header/member-twice",
        "header/tensor-count-low",
    }


def test_the_report_has_its_keys(run):
    report = run[1]
    assert {"version", "complete", "undeclared", "problems", *REPORT_KEYS} <= report.keys()
    assert report["version"] == 1
    for name, keys in REPORT_KEYS.items():
        assert set(keys.split()) <= report[name][0].keys()
