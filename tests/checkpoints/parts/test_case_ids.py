"""A case keeps its id whatever lies beside the weights, and the main weights may be named in it or left out."""

import json
import shutil

import pytest
import small_zoo
from engine_runs import GROW, verdicts
from part_runs import PartRun, arrays, read_json, read_weights, write_files

from pytest_ckptguard.checkpoints.faults.catalogue import plan
from pytest_ckptguard.checkpoints.faults.groups import GROUPS

MODEL = arrays(embed__weight=(37, 16), norm__weight=16)
FILES = {"config.json": {"vocab_size": 37, "hidden_size": 16}, "weights.safetensors": MODEL}
NAMED = "tensor-shape/grow-first:weights.safetensors::embed.weight"


def all_ids(run):
    groups = [name for name, group in GROUPS.items() if not group.varies]
    return [case.id for group in groups for case in plan(run.workspace, group, parts=run.found.parts).cases]


def load(path):
    return read_json(path / "config.json")["vocab_size"], read_weights(path / "weights.safetensors")


@pytest.mark.parametrize("spare", ["weights.fp16.safetensors", "model.safetensors", "ema/weights.safetensors"])
@pytest.mark.parametrize("globs", [(), ("config.json", "weights.safetensors")], ids=["found", "named"])
def test_a_spare_that_the_loader_does_not_read_changes_no_id(tmp_path, spare, globs):
    alone = PartRun(write_files(tmp_path / "alone", FILES), load, globs)
    beside = PartRun(write_files(tmp_path / "beside", {**FILES, spare: MODEL}), load, globs)
    assert {GROW, "config/zero:vocab_size", "file/absent:weights.safetensors"} <= {case.id for case in alone.cases()}
    assert all_ids(beside) == all_ids(alone)


@pytest.mark.parametrize("spelling", [GROW, NAMED, "*/grow-first:weights.safetensors::emb*"])
def test_either_spelling_chooses_or_ignores_the_case(tmp_path_factory, spelling):
    valid = write_files(tmp_path_factory.mktemp("model"), FILES)
    chosen = verdicts(tmp_path_factory.mktemp("only"), load, "tensor-shape", [spelling], valid=valid)
    others = verdicts(tmp_path_factory.mktemp("rest"), load, "tensor-shape", valid=valid, ignore={spelling: "a test"})
    assert list(chosen) == [GROW]
    assert others
    assert GROW not in others


def test_of_several_models_only_the_main_one_may_be_left_out(tmp_path):
    folder = write_files(tmp_path / "two", {**FILES, "vae/weights.safetensors": arrays(1, embed__weight=(5, 7))})
    run = PartRun(folder, lambda path: (load(path), read_weights(path / "vae/weights.safetensors")))
    assert [case.id for case in run.cases() if case.is_named_by([GROW])] == [NAMED]


def test_a_baseline_may_name_the_main_weights_and_an_update_writes_each_gap_once(project):
    small_zoo.create(project, "malformed_checkpoints(groups='tensor-shape', optimized=False)")
    small_zoo.check_shapes_with(project, "pass")
    project.run("--ckptguard-update-baseline")
    file = project.path / "ckptguard-baseline.json"
    plain = shutil.copy(file, project.path / "plain.json")
    file.write_text(file.read_text().replace("grow-first:", "grow-first:model.safetensors::"))
    assert file.read_text() != plain.read_text()
    assert project.run().code == 0
    project.run("--ckptguard-update-baseline")
    assert json.loads(file.read_text()) == json.loads(plain.read_text())
