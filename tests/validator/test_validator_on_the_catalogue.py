"""The validator refuses the catalogue's faults of files, headers and indexes, and takes all of its valid cases."""

import json

import pytest
from format_samples import SAMPLES, make

from pytest_ckptguard.checkpoints.faults.catalogue import plan
from pytest_ckptguard.checkpoints.faults.groups import GROUPS, REFERENCES_GROUP
from pytest_ckptguard.checkpoints.workspace import CaseWorkspace
from pytest_ckptguard.errors import CannotBuild
from pytest_ckptguard.validator import MalformedCheckpoint, validate

PARSED = ("safetensors", "shards", "ftw", "ftw-one-shard", "gguf", "gguf-split")
CONFIG = {"model_type": "llama", "hidden_size": 16, "num_hidden_layers": 2, "vocab_size": 37}
# Published files break these rules.
ONLY_STRICT = {"config/duplicate-key", "header/rank-5", "header/name-too-long", "header/no-quantization-version"}


def workspace_of(sample, tmp_path):
    folder = make(sample, tmp_path).parent
    if not sample.startswith("gguf"):
        (folder / "config.json").write_text(json.dumps(CONFIG))
    (tmp_path / "work").mkdir()
    return CaseWorkspace.of(folder, tmp_path / "work", 64)


def refusal(path, strict):
    try:
        validate(path, strict=strict)
    except MalformedCheckpoint as error:
        return str(error)
    return None


def outcomes(workspace, groups, tmp_path):
    """Each case that can be built here, with the message of its refusal by default, and else under ``strict``."""
    found = []
    for group in groups:
        for case in plan(workspace, group).cases:
            with workspace.case_folder(tmp_path) as folder:
                try:
                    path = case.write(folder)
                except CannotBuild:
                    continue
                message = refusal(path, strict=False)
                is_settled = message or GROUPS[group].is_valid
                found.append((case, message, message if is_settled else refusal(path, strict=True)))
    assert found
    return found


@pytest.mark.parametrize("sample", PARSED)
def test_every_fault_of_a_parsed_format_is_refused_by_name(sample, tmp_path):
    found = outcomes(workspace_of(sample, tmp_path), ("file", "header", "index"), tmp_path)
    assert [case.id for case, _, strictly in found if not strictly] == []
    assert {f"{case.group}/{case.fault}" for case, message, _ in found if not message} <= ONLY_STRICT
    vague = [
        (case.id, message)
        for case, _, message in found
        if not any(word.lower() in message.lower() for word in (*case.expected.names, *case.expected.values))
    ]
    assert vague == []


@pytest.mark.parametrize("sample", sorted(set(SAMPLES) - set(PARSED)))
def test_accidents_to_other_formats_are_refused(sample, tmp_path):
    found = outcomes(workspace_of(sample, tmp_path), ["file"], tmp_path)
    assert [case.id for case, _, strictly in found if not strictly] == []
    # A safetensors file that is named ckpt.pt loads with safetensors.
    assert {case.id for case, message, _ in found if not message} <= {"file/other-format:ckpt.pt"}


def test_faults_of_the_config_file_are_refused(tmp_path):
    found = outcomes(workspace_of("safetensors", tmp_path), ["config"], tmp_path)
    # Only a contract knows the fields, and that the model needs a config at all.
    found = [each for each in found if each[0].role is None and each[0].fault != "absent"]
    assert {case.fault for case, _, _ in found} >= {"cut", "not-object", "empty", "html", "folder", "duplicate-key"}
    assert [case.id for case, _, strictly in found if "config.json" not in (strictly or "")] == []
    assert {f"{case.group}/{case.fault}" for case, message, _ in found if not message} <= ONLY_STRICT


@pytest.mark.parametrize("sample", SAMPLES)
def test_every_valid_case_is_accepted(sample, tmp_path):
    groups = [group.name for group in GROUPS.values() if group.is_valid and group.name != REFERENCES_GROUP]
    found = outcomes(workspace_of(sample, tmp_path), groups, tmp_path)
    assert [(case.id, message) for case, message, _ in found if message] == []
