"""With a contract, the validator refuses every fault of files, headers, indexes and configs, and no valid case."""

import json
import warnings

import adapter_samples
import pytest
from case_runner import cases_of, copy_of, outcomes
from contract_samples import decoder, decoder_contract, write
from format_samples import SAMPLES, SHAPES, make

from pytest_ckptguard.checkpoints.faults.groups import GROUPS, REFERENCES_GROUP
from pytest_ckptguard.validator import CheckpointInfo, MalformedCheckpoint, UncheckedWarning, validate

CONTAINER_GROUPS = ("file", "header", "index")
VALID_GROUPS = [name for name, group in GROUPS.items() if group.is_valid and name not in (REFERENCES_GROUP, "options")]
CONFIG = {"model_type": "llama", "hidden_size": 16, "num_hidden_layers": 2, "vocab_size": 37}
# By format, the faults that show only in the values, in YAML or in DCP's chunks, none of which the validator reads.
UNSEEN = {
    "npz": {"bad-crc"},
    "onnx": {"checksum-wrong"},
    "nemo": {"config-absent", "config-empty", "config-not-yaml", "config-not-mapping", "config-duplicate-key"},
    "dcp": {
        *("item-zeros", "item-not-tensor", "item-short", "item-long", "item-dtype"),
        *("chunk-absent", "chunk-outside", "chunks-overlap", "place-absent", "length-short"),
    },
}


def contract_for(sample):
    prefix = "model." if sample == "torch-nested" else ""
    model = {
        "config": "gguf" if sample.startswith("gguf") else "config.json",
        "tensors": {prefix + name: {"shape": list(shape)} for name, shape in SHAPES.items() if all(shape)},
    }
    return {"format": "ckptguard-contract", "version": 1, "models": {"sample": model}}


def sample_folder(sample, tmp_path):
    folder = make(sample, tmp_path).parent
    if not sample.startswith("gguf"):
        (folder / "config.json").write_text(json.dumps(CONFIG))
    return folder


def answers(folder, groups, contract, tmp_path):
    """Each case, with what the validator returned or raised."""

    def load(path):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UncheckedWarning)
            return validate(path, contract)

    copy = copy_of(folder, tmp_path, 64)
    cases = cases_of(copy, *groups)
    return [(cases[case_id], answer) for case_id, answer in outcomes(copy, cases.values(), load, tmp_path).items()]


def check_refusals(found, unseen=frozenset()):
    """Each fault is refused with a message that names it, but for the faults in ``unseen``."""
    taken = {case.id: answer for case, answer in found if not isinstance(answer, MalformedCheckpoint)}
    assert {case.id for case, _ in found if case.fault in unseen} == taken.keys()
    assert all(isinstance(answer, CheckpointInfo) for answer in taken.values())
    vague = {
        case.id: str(answer)
        for case, answer in found
        if case.id not in taken
        and case.fault != "absent"  # nothing may be left that has the file's name
        and not any(word.lower() in str(answer).lower() for word in (*case.expected.names, *case.expected.values))
    }
    assert vague == {}


def refused(found):
    return {case.id: answer for case, answer in found if not isinstance(answer, CheckpointInfo)}


@pytest.mark.parametrize("sample", SAMPLES)
def test_every_fault_of_a_container_is_refused_by_name(sample, tmp_path):
    folder, contract = sample_folder(sample, tmp_path), contract_for(sample)
    assert validate(folder, contract).status == "valid"
    check_refusals(answers(folder, CONTAINER_GROUPS, contract, tmp_path), UNSEEN.get(sample.partition("-")[0], ()))


def test_every_fault_of_the_config_is_refused_by_name(tmp_path):
    config, shapes = decoder(layer_types=["full", "local"])
    found = answers(write(tmp_path / "valid", config, shapes), ["config"], decoder_contract(), tmp_path)
    assert {case.fault for case, _ in found} >= {"cut", "absent", "plus-one", "too-long", "unknown-model-type"}
    check_refusals(found)


@pytest.mark.parametrize("sample", SAMPLES)
def test_no_valid_case_of_a_container_is_refused(sample, tmp_path):
    assert refused(answers(sample_folder(sample, tmp_path), VALID_GROUPS, None, tmp_path)) == {}


def test_no_variant_or_form_is_refused_with_a_contract(tmp_path):
    found = answers(
        write(tmp_path / "valid", *decoder(heads=8, groups=8)), ["valid", "forms"], decoder_contract(), tmp_path
    )
    assert refused(found) == {}
    assert {case.fault for case, answer in found if answer.status != "valid"} == {"wrapped", "language-prefix"}


@pytest.mark.parametrize("sample", ["onnx", "dcp", "nemo", "nemo-gzip"])
def test_a_format_whose_tensors_are_not_listed_is_refused_for_what_its_structure_shows(sample, tmp_path):
    (tmp_path / "valid").mkdir()
    folder = adapter_samples.WRITERS[sample](tmp_path / "valid").parent
    check_refusals(answers(folder, CONTAINER_GROUPS, None, tmp_path), UNSEEN[sample.partition("-")[0]])
    assert refused(answers(folder, VALID_GROUPS, None, tmp_path)) == {}
