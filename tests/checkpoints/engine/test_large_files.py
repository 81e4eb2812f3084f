"""The padding and the order that make a large checkpoint's cases quick never decide a verdict."""

import pytest
from case_runner import fresh
from engine_runs import verdicts
from format_samples import SAMPLES, make

from pytest_ckptguard.validator import validate


@pytest.fixture(autouse=True)
def all_large(monkeypatch):
    for module in ("checkpoints.workspace", *(f"formats.{name}.container" for name in ("safetensors", "gguf", "ftw"))):
        monkeypatch.setattr(f"pytest_ckptguard.{module}.LARGE_FILE", 1)


def metadata_of(path):
    return validate(path).weights["model.gguf"].metadata


def test_a_loader_that_refuses_the_padding_is_still_caught(tmp_path):
    def load(path):
        if "ckptguard.padding" in metadata_of(path):
            raise ValueError("an unknown key")

    found = verdicts(fresh(tmp_path), load, "tensor-shape", valid=make("gguf", tmp_path))
    assert {each.verdict for each in found.values()} == {"accepted"}


def test_a_loader_that_returns_the_padding_is_not_accused_of_it(tmp_path):
    def load(path):
        return [key for key in metadata_of(path) if key.endswith("padding")], SAMPLES["gguf"][1](path)

    found = verdicts(fresh(tmp_path), load, "valid", valid=make("gguf", tmp_path))
    assert {each.verdict for each in found.values()} & {"changed", "loaded"} == {"loaded"}


@pytest.mark.parametrize("sample", ["safetensors", "gguf", "ftw-one-shard"])
def test_a_loader_that_demands_its_order_of_tensors_is_still_caught(sample, tmp_path):
    def order(path):
        tensors = validate(path).tensors
        return [name for name in sorted(tensors, key=lambda name: tensors[name].offset) if tensors[name].nbytes]

    def load(path):
        if order(path) != [name for name in order(valid) if name in order(path)]:
            raise ValueError("the tensors are out of order")

    valid = make(sample, tmp_path).parent
    found = verdicts(fresh(tmp_path), load, "tensor-shape", only=["*/grow-first:*"], valid=valid)
    assert {each.verdict for each in found.values()} == {"accepted"}


def test_a_loader_that_cannot_tell_gets_the_quick_cases(tmp_path):
    is_padded = []

    def load(path):
        is_padded.append("ckptguard.padding" in metadata_of(path))

    found = verdicts(fresh(tmp_path), load, "tensor-shape", valid=make("gguf", tmp_path))
    assert sum(is_padded) >= len(found) > 10
