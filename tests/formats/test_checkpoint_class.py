"""``Checkpoint.read``, ``.synthetic`` and ``.write``."""

import json
import re
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from format_samples import SAMPLES, facts, make, read_safetensors

from pytest_ckptguard import Checkpoint
from pytest_ckptguard.errors import CheckpointError


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("sample", ["safetensors", "shards", "ftw-one-shard", "gguf", "gguf-split"])
def test_a_read_and_a_write_give_the_same_files(sample, tmp_path):
    folder = make(sample, tmp_path).parent
    (folder / "config.json").write_bytes(b'{"a" : 1}\r\n')
    (folder / "extras").mkdir()
    (folder / "extras" / "vocab.txt").write_text("a")
    assert contents(Checkpoint.read(folder).write(tmp_path / "out")) == contents(folder)


@pytest.mark.parametrize("sample", SAMPLES)
def test_a_draft_is_private_and_outlives_its_files(sample, tmp_path):
    file = make(sample, tmp_path)
    before, draft = contents(file.parent), Checkpoint.read(file.parent)
    draft.tensors["scale"][...] = 7
    assert contents(file.parent) == before
    shutil.rmtree(file.parent)
    assert facts(SAMPLES[sample][1](draft.write(tmp_path / "out") / file.name)) == facts(draft.tensors)


@pytest.mark.parametrize("sample", SAMPLES)
def test_a_file_is_written_as_a_file(sample, tmp_path):
    file = make(sample, tmp_path)
    written = Checkpoint.read(file).write(tmp_path / "out")
    assert written == tmp_path / "out" / file.name
    assert facts(SAMPLES[sample][1](written)) == facts(SAMPLES[sample][1](file))


def test_synthetic_values_follow_from_the_name_and_the_seed(tmp_path):
    draft = Checkpoint.synthetic(config={"vocab_size": np.int64(37)}, tensors={"a": (37, 16), "b": (37, 16), "c": ()})
    folder = draft.write(tmp_path / "new" / "folder")
    stored = read_safetensors(folder / "model.safetensors")
    assert json.loads((folder / "config.json").read_text()) == {"vocab_size": 37}
    assert facts(stored) == facts(draft.tensors)
    assert not np.array_equal(stored["a"], stored["b"])
    assert np.array_equal(stored["b"], Checkpoint.synthetic(tensors={"b": (37, 16)}).tensors["b"])
    assert not np.array_equal(stored["b"], Checkpoint.synthetic(tensors={"b": (37, 16)}, seed=1).tensors["b"])


def test_any_memory_layout_is_written_by_value(tmp_path):
    values = np.arange(6, dtype=np.float32).reshape(2, 3)
    draft = Checkpoint(tensors={"transposed": values.T, "big-endian": values.astype(">f4"), "strided": values[:, ::2]})
    stored = read_safetensors(draft.write(tmp_path) / "model.safetensors")
    assert {name: array.tolist() for name, array in stored.items()} == {
        name: array.tolist() for name, array in draft.tensors.items()
    }


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"tensors": {"a": 5}}, "shape of a must be a tuple"),
        ({"tensors": {"a": (3, -1)}}, "shape of a must be a tuple"),
        ({"tensors": {"a": (3,)}, "dtype": "float33"}, "not 'float33'"),
    ],
)
def test_synthetic_names_a_wrong_argument(arguments, cause):
    with pytest.raises(CheckpointError, match=cause):
        Checkpoint.synthetic(**arguments)


@pytest.mark.parametrize(
    ("sample", "tensors", "config", "cause"),
    [
        ("safetensors", {"x": np.ones(2, np.complex128)}, {}, "cannot hold x, which is complex128"),
        ("safetensors", {"x": None}, {}, "arrays of numbers"),
        ("safetensors", {}, {"x": object()}, "cannot be written as JSON"),
        ("ftw", {"x": np.array(["a"])}, {}, "FTW cannot hold x"),
        ("npz", {"x": np.ones(2, ml_dtypes.bfloat16)}, {}, "cannot hold x, which is bfloat16"),
        ("npz", {"x": np.array([print])}, {}, "arrays of numbers"),
        ("gguf", {"x": np.ones((1, 2, 1, 2, 1), np.float32)}, {}, "GGUF cannot hold x"),
        ("gguf", {"blk.0.mlp.weight": np.ones((2, 35), np.uint8)}, {}, "whole Q8_0 blocks of 34 bytes"),
        ("gguf", {}, {"x": None}, "GGUF has no type for x = None"),
        ("gguf", {}, {"general.alignment": 0}, "positive multiple of 8"),
        ("torch-nested", {}, {"x": print}, "weights_only"),
    ],
)
def test_what_cannot_be_written_is_named_and_changes_nothing(sample, tensors, config, cause, tmp_path):
    folder = make(sample, tmp_path).parent
    before, draft = contents(folder), Checkpoint.read(folder)
    draft.tensors |= tensors
    draft.config |= config
    with pytest.raises(CheckpointError, match=cause):
        draft.write(folder)
    assert contents(folder) == before


def test_a_file_has_no_place_for_a_config(tmp_path):
    draft = Checkpoint.read(make("npz", tmp_path))
    draft.config["vocab_size"] = 37
    with pytest.raises(CheckpointError, match="no place for a config"):
        draft.write(tmp_path / "out")


def test_a_link_is_replaced_and_not_written_through(tmp_path):
    file = make("safetensors", tmp_path)
    before = file.read_bytes()
    (tmp_path / "snapshot").mkdir()
    (tmp_path / "snapshot" / file.name).hardlink_to(file)
    Checkpoint.synthetic(tensors={"a": (3,)}).write(tmp_path / "snapshot")
    assert file.read_bytes() == before


def test_npz_members_that_are_no_numbers_are_carried_along_unread(tmp_path):
    class Trap:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    matrix = np.arange(6, dtype=">i4").reshape(2, 3).T
    np.savez(tmp_path / "a.npz", matrix=matrix, note=np.array("text"), pickled=np.array(Trap()))
    draft = Checkpoint.read(tmp_path / "a.npz")
    assert {name: array.tolist() for name, array in draft.tensors.items()} == {"matrix": matrix.tolist()}
    with np.load(draft.write(tmp_path / "out")) as archive:
        assert (archive.files, archive["note"]) == (["matrix", "note", "pickled"], "text")
    assert not (tmp_path / "ran").exists()


def test_the_example_in_the_manual_runs(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "formats.md").read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], {})
    assert Checkpoint.read("oversized").tensors["embed.weight"].shape == (38, 16)
