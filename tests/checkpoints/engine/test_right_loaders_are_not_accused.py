"""Damage to a file that the loader never uses is no gap, and the reason for a group without cases is true."""

import json

import pytest
from engine_runs import verdicts
from part_runs import PartRun, arrays, read_json, read_weights, write_files

from pytest_ckptguard.checkpoints.faults.catalogue import plan
from pytest_ckptguard.validator import validate

MODEL = arrays(embed__weight=(37, 16), norm__weight=16)
FILES = {"config.json": {"vocab_size": 37, "hidden_size": 16}, "model.safetensors": MODEL}
TOKENIZER = {"model": {"vocab": {f"t{number}": number for number in range(37)}}}


def merge_every_shard(path):
    tensors = {}
    for file in sorted(path.glob("model*.safetensors")):
        try:
            shard = read_weights(file)
        except Exception as error:
            raise ValueError(f"{file.name}: {error}") from None
        if shard.keys() & tensors.keys():
            raise ValueError(f"{file.name} repeats a tensor")
        tensors |= shard
    if not tensors:
        raise FileNotFoundError("no weights")
    return tensors


def gaps(found):
    return {case for case, judgement in found.items() if judgement.verdict.is_gap}


def test_a_loader_that_never_opens_the_index_is_accused_only_where_its_result_changes(tmp_path):
    found = verdicts(tmp_path, merge_every_shard, "index", valid=write_files(tmp_path / "model", FILES))
    cut = found["index/json-cut:model.safetensors.index.json"]
    assert (cut.verdict, cut.detail) == ("skipped", "the loader finds the shards without reading their index")
    assert {case.partition(":")[0] for case in gaps(found)} == {"index/shard-absent"}


def test_a_loader_that_reads_the_index_keeps_its_cases(tmp_path):
    def load(path):
        for index in path.glob("*.index.json"):
            json.loads(index.read_bytes())
        return merge_every_shard(path)

    found = verdicts(tmp_path, load, "index", valid=write_files(tmp_path / "model", FILES))
    assert "index/not-object:model.safetensors.index.json" in gaps(found)


@pytest.mark.parametrize("group", ["config", "file"])
@pytest.mark.parametrize("returns", [True, False])
def test_adding_validate_adds_no_gap(tmp_path_factory, group, returns):
    def lax(path):
        loaded = read_json(path / "config.json")["vocab_size"], read_weights(path / "model.safetensors")
        return loaded if returns else None

    def checked(path):
        validate(path)
        return lax(path)

    others = {"tokenizer.json": TOKENIZER, "generation_config.json": {"top_k": 16}}
    valid = write_files(tmp_path_factory.mktemp("model"), {**FILES, **others})
    before, after = (verdicts(tmp_path_factory.mktemp("run"), load, group, valid=valid) for load in (lax, checked))
    assert gaps(after) <= gaps(before)


@pytest.mark.parametrize(
    ("named", "group", "reason"),
    [
        ("model.safetensors", "config", "no model's config is among the parts that are tried"),
        ("model.safetensors", "tokens", "no model's config is among the parts that are tried"),
        ("config.json", "tensor-shape", "no weights are among the parts that are tried"),
        ("config.json", "header", "no weights are among the parts that are tried"),
    ],
)
def test_a_group_whose_part_is_not_named_says_so(tmp_path, named, group, reason):
    run = PartRun(write_files(tmp_path / "model", FILES), merge_every_shard, [named])
    assert plan(run.workspace, group, parts=run.found.parts).why_empty == reason
