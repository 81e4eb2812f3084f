"""What each release offered goes on working. Each folder here has the files that the commit of its name wrote."""

import importlib
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from pytest_ckptguard import Checkpoint
from pytest_ckptguard.validator import MalformedCheckpoint, validate

HERE = Path(__file__).parent
NAMES = {
    "pytest_ckptguard": "Checkpoint run_program",
    "pytest_ckptguard.validator": "validate MalformedCheckpoint CheckpointInfo",
    "pytest_ckptguard.plugin": "optimized_mode valid_checkpoint draft_checkpoint",
    "pytest_ckptguard.cli": "main",
    "pytest_ckptguard.errors": "CkptguardError SettingsError BaselineError CheckpointError CannotBuild",
    "pytest_ckptguard.formats.base": "Config HEAD_SIZE NOT_FOUND NOT_A_FILE Edit Rule Extent Format cannot_hold "
    "import_extra Unparsed",
    "pytest_ckptguard.formats.content": "CHUNK Span Link DANGLING_LINK Folder Piece Content Entry Changes pieces "
    "chunks read_all first_bytes sliced spooled zeros patched write_entry",
    "pytest_ckptguard.formats.tensor": "Array Shape Packing Tensor aligned is_float dtype_named from_torch_name "
    "torch_name",
}
# The first release called these malformed, and common loaders rightly take them.
GONE = {
    *(f"header/{fault}" for fault in ("member-twice", "tensor-count-low", "duplicate-key", "rank-5", "bool-2")),
    *(f"header/{fault}" for fault in ("key-not-ascii", "key-too-long", "name-too-long")),
    *("config/duplicate-key", "index/duplicate-key", "index/ghost-entry", "index/stale"),
    *("file/absent", "file/dangling-link", "file/folder"),  # of an index, whose shards are whole without it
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


def run_pytest(folder, *arguments):
    """Return the exit status and the JSON report of a run."""
    command = [sys.executable, "-m", "pytest", "-p", "ckptguard", "--ckptguard-report=r.json", *arguments]
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("PYTEST_", "COV"))}
    done = subprocess.run(command, cwd=folder, env=environment | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"})
    return done.returncode, json.loads((folder / "r.json").read_text())


def stored_gaps(release):
    """Return the family and the id of each gap in a release's baseline, without the name of the main part."""
    [stored] = json.loads((HERE / release / "ckptguard-baseline.json").read_text())["cases"].values()
    return {
        (family, re.sub(r"(model.safetensors|config.json)::", "", case))
        for family, cases in stored.items()
        for case, verdicts in cases.items()
        if not case.startswith("forms/")
    }


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    """The report of each stored project, with its settings and its baseline as they were."""
    scratch = tmp_path_factory.mktemp("released")
    flags = {"0a9cec1": ["--ckptguard-coverage"], "2331698": []}
    return {name: run_pytest(shutil.copytree(HERE / name, scratch / name), *flags[name])[1] for name in flags}


@pytest.mark.parametrize(("release", "gone"), [("0a9cec1", GONE), ("2331698", {"config/duplicate-key"})])
def test_each_stored_gap_whose_case_still_exists_is_known(reports, release, gone):
    cases = {(case["family"], case["case"]): case for case in reports[release]["cases"]}
    stored = stored_gaps(release)
    assert {case.partition(":")[0] for _, case in stored - cases.keys()} == gone
    assert [key for key in stored & cases.keys() if cases[key]["gap"] and not cases[key]["known"]] == []
    assert sum(case["known"] for case in cases.values()) > 0.8 * len(stored)


def test_the_first_releases_finding_and_variants_are_still_there(reports):
    report = reports["0a9cec1"]
    variants = json.loads((HERE / "0a9cec1/variant_ids.json").read_text())
    tested = {(case["family"], case["case"]) for case in report["cases"]}
    assert {(family, case) for family in variants for case in variants[family]} <= tested
    assert [finding["known"] for finding in report["guard"]] == [True]


def test_an_ignore_whose_case_is_gone_is_stale_and_one_that_names_the_main_weights_is_not(reports):
    [problem] = reports["0a9cec1"]["problems"]
    assert "'header/data-long*' in `per-family.npz.ignore` matches no case" in problem
    assert reports["2331698"]["problems"] == []
    assert not [case for case in reports["2331698"]["cases"] if "zero-size" in case["case"]]


def test_one_update_of_the_baseline_makes_the_run_green_and_the_snapshot_loads(tmp_path):
    folder = shutil.copytree(HERE / "2331698", tmp_path / "project")
    run_pytest(folder, "--ckptguard-update-baseline")
    status, report = run_pytest(folder)
    assert status == 0
    assert [case["verdict"] for case in report["cases"] if case["case"] == "references/load:larger"] == ["loaded"]


def test_a_stored_contract_keeps_its_meaning(tmp_path):
    config, contract = {"vocab_size": 9, "hidden_size": 4}, HERE / "2331698/contract.json"
    whole = Checkpoint.synthetic(config, {"embed.weight": (9, 4), "norm.weight": (4,)}).write(tmp_path / "whole")
    wrong = Checkpoint.synthetic(config, {"embed.weight": (9, 4), "norm.weight": (5,)}).write(tmp_path / "wrong")
    assert validate(whole, contract).status == "valid"
    with pytest.raises(MalformedCheckpoint, match=r"norm\.weight"):
        validate(wrong, contract)


def test_the_report_has_its_keys(reports):
    report = reports["0a9cec1"]
    assert {"version", "complete", "undeclared", "problems", *REPORT_KEYS} <= report.keys()
    assert report["version"] == 1
    for name, keys in REPORT_KEYS.items():
        assert set(keys.split()) <= report[name][0].keys()
