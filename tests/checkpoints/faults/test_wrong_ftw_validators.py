"""A validator of FTW that is wrong in one line does not pass, and the right one does."""

import json
from contextlib import suppress

import checked_readers
import numpy as np
import pytest
from engine_runs import verdicts
from format_samples import write_ftw

GAPS = {"accepted", "wrong-error", "refused", "changed"}
# The bug, and the one case that must show it.
BUGS = {
    "takes a folder for a shard of 4,096 bytes": "index/shard-folder-sized",
    "no check: unique fields": "index/tensor-key-twice",
    "no check: small integers": "index/integer-overflow",
    "no check: file size": "index/shard-long",
    "no check: integer": "index/version-true",
    "lets RecursionError out": "index/json-deep",
    "lets OSError out": "index/shard-link-loop",
    "lets FileNotFoundError out": "index/shard-absent",
    "refuses float8": "contents/dtype:float8_e4m3fn",
    "refuses another kind": "contents/other-kind",
    "refuses a name with #": "contents/bank-per-layer",
    "refuses an empty tensor": "contents/empty-tensor",
    "refuses no tensors": "contents/no-tensors",
    "refuses the default limit": "contents/default-limit",
}


def validator(bug, monkeypatch):
    """It promises ValueError for every malformed checkpoint."""

    def file_bytes(check, path):
        path.stat()
        if path.is_dir() and bug == "takes a folder for a shard of 4,096 bytes":
            return bytes(4096)  # the size that a folder has on most file systems
        check("file exists", path.is_file())
        return path.read_bytes()

    def validate(folder):
        file = folder / "freetoken_weight.json"
        try:
            with suppress(ValueError):
                json.loads(file.read_bytes())
            checked_readers.read_ftw(checked_readers.checks((bug or "").removeprefix("no check: ")), file)
        except (checked_readers.Refused, OSError, RecursionError, ValueError) as error:
            if bug == f"lets {type(error).__name__} out":
                raise
            raise ValueError(f"{file.name} is malformed") from None
        index = json.loads(file.read_bytes())
        refusals = {
            "refuses float8": any("float8" in entry["dtype"] for entry in index["tensors"]),
            "refuses another kind": any(entry["kind"] not in ("weight", "experts_bank") for entry in index["tensors"]),
            "refuses a name with #": any("#" in entry["name"] for entry in index["tensors"]),
            "refuses an empty tensor": any(entry["nbytes"] == 0 for entry in index["tensors"]),
            "refuses no tensors": not index["tensors"],
            "refuses the default limit": index["shard_limit"] >= 2**32,
        }
        if refusals.get(bug):
            raise ValueError(bug)

    monkeypatch.setattr(checked_readers, "file_bytes", file_bytes)
    return validate


@pytest.fixture(scope="module")
def valid(tmp_path_factory):
    shapes = {"embed": (37, 16), "up": (28, 96), "scale": (), "head": (37, 16)}
    tensors = {name: np.ones(shape, np.float32) for name, shape in shapes.items()}
    return write_ftw(tmp_path_factory.mktemp("ftw"), tensors).parent


@pytest.mark.parametrize("bug", BUGS)
def test_a_wrong_validator_has_a_gap(valid, tmp_path, monkeypatch, bug):
    group, only = BUGS[bug].partition("/")[0], [f"{BUGS[bug]}*"]
    is_strict = bug == "lets FileNotFoundError out"
    load = validator(bug, monkeypatch)
    found = verdicts(tmp_path, load, group, only, valid=valid, strict_errors=is_strict)
    names = {judgement.verdict for judgement in found.values()}
    if names == {"skipped"}:
        pytest.skip("symbolic links cannot be made here")
    assert names & GAPS


@pytest.mark.parametrize("group", ["file", "index", "valid", "contents"])
def test_the_right_validator_has_none(valid, tmp_path, monkeypatch, group):
    found = verdicts(tmp_path, validator(None, monkeypatch), group, valid=valid, strict_errors=True)
    assert len(found) > 15
    assert [case for case, judgement in found.items() if judgement.verdict in GAPS] == []


def test_a_message_that_names_only_the_index_is_vague_for_the_fault_of_a_field(valid, tmp_path, monkeypatch):
    only = ["index/version-2:*", "index/dtype-unknown:*", "index/json-cut:*"]
    found = verdicts(tmp_path, validator(None, monkeypatch), "index", only, valid=valid)
    names = {case.partition(":")[0]: judgement.verdict for case, judgement in found.items()}
    assert names == {"index/version-2": "vague", "index/dtype-unknown": "vague", "index/json-cut": "rejected"}
