"""A careful loader refuses every case, and one that lacks a single check is caught by the fault made for it."""

import pytest
from case_runner import accepted, cases_of, copy_of, may_be_unbuilt, outcome, outcomes
from reference_loader import Loader, small_model

from pytest_ckptguard.checkpoints.faults.catalogue import plan
from pytest_ckptguard.checkpoints.faults.table import faults_of

ACCIDENTS = {
    "empty": "has-bytes",
    "lfs-pointer": "no-pointer",
    "html": "no-html",
    "absent": "exists",
    "dangling-link": "link-resolves",
    "folder": "is-file",
    "link-loop": "no-loop",
}
CHECK_OF_FAULT = {
    "tensor-shape": {
        "grow-first": "first-axis-long",
        "shrink-first": "first-axis-short",
        "grow-last": "last-axis-long",
        "shrink-last": "last-axis-short",
        "transpose": "orientation",
        "add-rank": "rank-high",
        "drop-rank": "rank-low",
        "broadcast": "no-broadcast",
        "zero-size": "not-empty",
        "double-first": "not-twice",
    },
    "tensor-missing": {"tensor": "tensor-present", "layer": "layer-present", "expert": "expert-present"},
    "tensor-dtype": {"integer": "float"},
    "tensor-values": {"nan": "no-nan", "infinity": "no-infinity"},
    "config": {
        "plus-one": "first-axis-short",
        "minus-one": "first-axis-long",
        "zero": "not-zero",
        "negative": "not-negative",
        "string": "not-string",
        "bool": "not-bool",
        "indivisible": "heads-divide",
        "ungrouped": "heads-grouped",
        "too-long": "list-long",
        "too-short": "list-short",
        "unknown-entry": "list-entries",
        "unknown-model-type": "model-type",
        "similar-model-type": "whole-model-type",
        "inserted-entry": "no-further-entry",
        "double": "not-half",
        "fraction": "whole",
        "cut": "json",
        "not-object": "object",
        **ACCIDENTS,
    },
    "config-absent": {"null": "not-null", "absent": "size-present"},
    "file": {
        "cut-magic": "length-present",
        "cut-header": "header-whole",
        "cut-data": "data-whole",
        "cut-last-byte": "last-byte",
        "zeros": "not-blank",
        "other-format": "no-gguf",
        **ACCIDENTS,
    },
}


@pytest.fixture(scope="module")
def copy(tmp_path_factory):
    return copy_of(small_model(), tmp_path_factory.mktemp("small"))


def test_every_fault_of_these_groups_is_tried_here():
    listed = {group: {fault.name for fault in faults_of(group)} for group in CHECK_OF_FAULT}
    assert listed == {group: set(checks) for group, checks in CHECK_OF_FAULT.items()}


@pytest.mark.parametrize("group", CHECK_OF_FAULT)
def test_a_careful_loader_takes_the_control_and_refuses_every_case(copy, group, tmp_path):
    planned = plan(copy, group, exhaustive=True)
    assert outcome(copy, planned.control, Loader(), tmp_path).keys() == copy.structure.tensors.keys()
    for case_id, error in outcomes(copy, planned.cases, Loader(), tmp_path).items():
        assert "fails the check" in str(error), case_id


@pytest.mark.parametrize(("group", "fault"), [(g, fault) for g, checks in CHECK_OF_FAULT.items() for fault in checks])
def test_a_loader_that_lacks_one_check_is_caught_by_its_fault_alone(copy, group, fault, tmp_path):
    if fault == "expert":
        copy = copy_of(small_model(num_experts=3), tmp_path)
    cases = cases_of(copy, group)
    own = next(case for case in cases.values() if case.fault == fault)
    if may_be_unbuilt(own.id):
        pytest.skip("symbolic links cannot be made here")
    caught = accepted(copy, cases.values(), Loader(lacks=CHECK_OF_FAULT[group][fault]), tmp_path)
    assert {cases[case].fault for case in caught} == {fault}


def test_a_careful_loader_gives_the_same_result_for_every_valid_variant(copy, tmp_path):
    expected = outcome(copy, copy.write, Loader(), tmp_path)
    for case_id, result in outcomes(copy, plan(copy, "valid").cases, Loader(), tmp_path).items():
        assert result == expected, case_id
