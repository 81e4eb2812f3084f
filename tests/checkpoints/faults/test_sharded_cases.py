"""Which files and tensors of a checkpoint a case may lose."""

import json
import tracemalloc

import numpy as np
import pytest
from case_runner import cases_of, copy_of, outcomes
from format_samples import read_safetensors, write_safetensors

from pytest_ckptguard import Checkpoint

TABLE = np.arange(6, dtype=np.float32).reshape(3, 2)
EMBEDDING = {"wte.weight": TABLE, "norm.weight": TABLE[0]}


def sharded(tmp_path, shards, config=None):
    folder = tmp_path / "valid"
    folder.mkdir()
    for file, tensors in shards.items():
        write_safetensors(folder, tensors, file)
    weight_map = {name: file for file, tensors in shards.items() for name in tensors}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    (folder / "config.json").write_text(json.dumps(config or {}))
    return copy_of(folder, tmp_path)


def losses(copy):
    cases = cases_of(copy, "index").values()
    return [(case.fault, case.target) for case in cases if case.fault in ("tensor-gone", "shard-unlisted")]


@pytest.mark.parametrize(
    ("spare", "config"),
    [
        pytest.param({"mtp.a": TABLE + 1, "mtp.b": TABLE + 2}, {}, id="prediction layer"),
        pytest.param({"lm_head.weight": TABLE, "rotary.inv_freq": TABLE[0]}, {}, id="equal head and buffer"),
        pytest.param({"lm_head.weight": -TABLE}, {"tie_word_embeddings": True}, id="head tied by the config"),
    ],
)
def test_an_index_case_loses_only_what_the_model_needs(tmp_path, spare, config):
    copy = sharded(tmp_path, {"1": EMBEDDING, "2": spare}, config)
    assert losses(copy) in (
        [("tensor-gone", name), ("shard-unlisted", "1")] for name in EMBEDDING.keys() - copy.structure.ties.values()
    )


def test_neither_shard_of_a_tied_pair_is_called_needed_and_neither_is_read_whole(tmp_path):
    table = np.arange(1 << 21, dtype=np.float32).reshape(-1, 2)
    copy = sharded(tmp_path, {"1": {"wte.weight": table}, "2": {"lm_head.weight": table}})
    tracemalloc.start()
    try:
        assert losses(copy) == []
        assert tracemalloc.get_traced_memory()[1] < table.nbytes / 2
    finally:
        tracemalloc.stop()


def test_a_loader_that_asks_whether_a_shard_is_a_file_may_say_that_it_finds_none(tmp_path):
    cases = cases_of(sharded(tmp_path, {"1": EMBEDDING}), "index", "file")
    assert FileNotFoundError in cases["index/shard-folder:1"].expected.os_errors
    assert cases["index/shard-folder:1"].expected.os_errors == cases["file/folder:1"].expected.os_errors


def test_an_index_that_is_absent_or_stale_is_a_form(tmp_path):
    cases = cases_of(sharded(tmp_path, {"part.safetensors": EMBEDDING}), "file", "index", "forms")
    assert {"file/absent:part.safetensors", "forms/no-index", "forms/stale-index:shards"} <= cases.keys()
    assert "file/absent:model.safetensors.index.json" not in cases


def test_no_glob_finds_a_whole_model_beside_a_damaged_index(tmp_path):
    def load_as_mlx_does(path):
        files = sorted(path.glob("model*.safetensors"))
        return {name for file in files for name in read_safetensors(file)}

    shards = {"model-00001-of-00002.safetensors": EMBEDDING, "model-00002-of-00002.safetensors": {"up.weight": -TABLE}}
    copy = sharded(tmp_path, shards)
    found = outcomes(copy, cases_of(copy, "index", "file").values(), load_as_mlx_does, tmp_path)
    assert {"index/json-cut:model.safetensors.index.json", "file/html:model.safetensors.index.json"} <= found.keys()
    assert [case for case, names in found.items() if names == {*EMBEDDING, "up.weight"}] == []


@pytest.mark.parametrize(("other", "is_needed"), [("weights.npz", False), ("weights_extra.npz", True)])
def test_weights_may_be_absent_where_they_are_there_in_another_format(tmp_path, other, is_needed):
    (tmp_path / "valid").mkdir()
    write_safetensors(tmp_path / "valid", EMBEDDING, "weights.safetensors")
    np.savez(tmp_path / "valid" / other, **EMBEDDING)
    assert ("file/absent:weights.safetensors" in cases_of(copy_of(tmp_path / "valid", tmp_path), "file")) == is_needed


def test_an_index_as_it_is_published_may_be_the_valid_checkpoint(tmp_path):
    copy = sharded(tmp_path, {"part.safetensors": EMBEDDING})
    cases = [cases_of(copy, "forms")[f"forms/index-{name}"] for name in ("ghost-entry", "duplicate-key")]
    assert [read.tensors.keys() for read in outcomes(copy, cases, Checkpoint.read, tmp_path).values()] == [
        EMBEDDING.keys()
    ] * 2
