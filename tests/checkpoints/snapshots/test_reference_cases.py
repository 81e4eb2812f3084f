"""The cases of the group ``references``, and their verdicts."""

import json

import format_samples
import numpy as np
import pytest
from case_runner import copy_of
from engine_runs import verdicts
from safetensors.numpy import load_file, save_file

from pytest_ckptguard.checkpoints.faults.catalogue import plan
from pytest_ckptguard.cli import main
from pytest_ckptguard.errors import CheckpointError
from pytest_ckptguard.validator import validate


def model(folder, size, **files):
    folder.mkdir()
    save_file({"embed.weight": np.ones((size, 4), np.float32)}, folder / "model.safetensors")
    for name, content in {"config": {"vocab_size": size}, "tokenizer": {"size": size}, **files}.items():
        if content is not None:
            (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def snapshot_of(source, tmp_path, *flags):
    assert main(["snapshot", str(source), str(tmp_path / "big.json"), *flags]) == 0
    return tmp_path / "big.json"


def test_each_reference_is_a_case_that_cannot_harm_the_users_files(tmp_path):
    workspace, real = copy_of(model(tmp_path / "tiny", 37), tmp_path), model(tmp_path / "real", 50)
    before = {file: file.read_bytes() for file in real.iterdir()}
    cases = plan(workspace, "references", references={"real": real, "recorded": snapshot_of(real, tmp_path)}).cases
    assert [case.id for case in cases] == ["references/load:real", "references/load:recorded"]
    for case, is_real in zip(cases, (True, False), strict=True):
        with workspace.case_folder(tmp_path) as folder:
            path = case.write(folder)
            assert validate(path).tensors["embed.weight"].shape == (50, 4)
            assert (path / "tokenizer.json").exists() == is_real
            for file in path.iterdir():
                file.write_bytes(b"a loader wrote this")
    assert {file: file.read_bytes() for file in real.iterdir()} == before


def test_a_loader_of_files_gets_a_file(tmp_path):
    workspace = copy_of(model(tmp_path / "tiny", 37) / "model.safetensors", tmp_path)
    index = format_samples.make("shards", tmp_path)
    references = {"file": index, "recorded": snapshot_of(index.parent, tmp_path)}
    for case in plan(workspace, "references", references=references).cases:
        with workspace.case_folder(tmp_path) as folder:
            assert format_samples.read_shards(case.write(folder)).keys() == format_samples.SHAPES.keys()


def test_a_malformed_reference_is_an_error_and_no_case(tmp_path):
    real = format_samples.make("shards", tmp_path).parent
    (real / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(CheckpointError, match=r"the reference .* is not a valid checkpoint: model-00002"):
        plan(copy_of(model(tmp_path / "tiny", 37), tmp_path), "references", references={"real": real})


def checks_any_tokenizer(path):
    if (path / "tokenizer.json").exists():
        needs_tokenizer(path)


def needs_tokenizer(path):
    if not (path / "tokenizer.json").exists():
        raise ValueError("the model has no vocabulary")
    if json.loads((path / "tokenizer.json").read_text())["size"] != len(embedding(path)):
        raise ValueError("the vocabulary has another size")


def needs_values(path):
    if not embedding(path).any():
        raise ValueError("the embedding is empty")


def takes_only_tiny_models(path):
    if len(embedding(path)) > 100:
        raise ValueError("the embedding is too long")


def opens_what_the_config_names(path):
    (path / json.loads((path / "config.json").read_text()).get("labels", "config.json")).read_bytes()


def embedding(path):
    return load_file(path / "model.safetensors")["embed.weight"]


@pytest.mark.parametrize(
    ("loader", "files", "flags", "verdict", "reason"),
    [
        (checks_any_tokenizer, {}, [], "loaded", None),
        (needs_tokenizer, {}, [], "skipped", "without tokenizer.json"),
        (needs_tokenizer, {}, ["--include=tokenizer*"], "loaded", None),
        (needs_tokenizer, {"tokenizer": None, "vocab": {}}, [], "skipped", "--include"),
        (needs_tokenizer, {"tokenizer": None}, [], "refused", None),
        (needs_values, {}, [], "skipped", "filled with zeros"),
        (takes_only_tiny_models, {}, [], "refused", None),
        (opens_what_the_config_names, {"config": {"labels": "tags.json"}, "tags": []}, [], "skipped", "tags.json"),
    ],
)
def test_a_loader_is_not_accused_of_what_a_snapshot_lacks(loader, files, flags, verdict, reason, tmp_path):
    snapshot = snapshot_of(model(tmp_path / "big", 5000, **files), tmp_path, *flags)
    tiny = model(tmp_path / "tiny", 37)
    [judgement] = verdicts(tmp_path, loader, "references", valid=tiny, references=(str(snapshot),)).values()
    assert judgement.verdict == verdict
    assert reason is None or reason in judgement.detail


def checks_scales(path):
    for name, tensor in load_file(path / "model.safetensors").items():
        if name.endswith("_scale") and not (tensor > 0).all():
            raise ValueError(f"{name} must be positive")


def knows_only_the_embedding(path):
    others = load_file(path / "model.safetensors").keys() - {"embed.weight"}
    if others:
        raise ValueError(f"unexpected tensors: {sorted(others)}")


@pytest.mark.parametrize(
    ("loader", "verdict"),
    [(checks_scales, "skipped"), (knows_only_the_embedding, "refused"), (takes_only_tiny_models, "refused")],
)
def test_a_loader_is_not_accused_of_checking_values_that_only_the_real_model_has(loader, verdict, tmp_path):
    big = model(tmp_path / "big", 5000)
    save_file({"embed.weight": embedding(big), "embed.weight_scale": np.ones(1)}, big / "model.safetensors")
    references = (str(snapshot_of(big, tmp_path)),)
    tiny = model(tmp_path / "tiny", 37)
    [judgement] = verdicts(tmp_path, loader, "references", valid=tiny, references=references).values()
    assert judgement.verdict == verdict
    assert verdict == "refused" or "the values of weight_scale" in judgement.detail


def test_a_refusal_stays_a_gap_where_the_loader_does_without_a_folder_that_was_left_out(tmp_path):
    def load(path):
        if (path / "tokenizer").exists():
            (path / "tokenizer" / "words.txt").read_text()
        takes_only_tiny_models(path)

    big, tiny = model(tmp_path / "big", 5000), model(tmp_path / "tiny", 37)
    for folder in (big / "tokenizer", tiny / "tokenizer"):
        folder.mkdir()
        (folder / "words.txt").write_text("word")
    references = (str(snapshot_of(big, tmp_path)),)
    [judgement] = verdicts(tmp_path, load, "references", valid=tiny, references=references).values()
    assert judgement.verdict == "refused"
