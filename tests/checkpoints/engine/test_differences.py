"""A changed result is described by the member that differs, with both values or their distance."""

from dataclasses import dataclass

import numpy as np
import pytest
from engine_runs import verdicts
from part_runs import read_json, read_weights

from pytest_ckptguard.checkpoints.engine.digest import digest
from pytest_ckptguard.checkpoints.engine.members import difference


@dataclass
class Model:
    eps: float


ONES = np.ones((2, 3), np.float32)


@pytest.mark.parametrize(
    ("expected", "found", "sentence"),
    [
        ({"a": 1, "theta": 5.0}, {"a": 1, "theta": 1.0}, "result['theta'] is 1.0, and should be 5.0"),
        ([0, Model(0.5)], [0, Model(0.25)], "result[1]['eps'] is 0.25, and should be 0.5"),
        ({"w": ONES}, {"w": ONES * 3}, "result['w'] is off by up to 2: it has 3 in place of 1"),
        (np.zeros(9000), np.ones(9000), "result is off by at least 1: it has 1 in place of 0"),
        (ONES, ONES.T, "result is float32 of shape (3, 2), and should be float32 of shape (2, 3)"),
        ({"w": 1, "b": 2}, {"w": 1}, "result['b'] is absent, and should be 2"),
        ([("w", 1), ("b", 2)], [("b", 3), ("w", 4)], "result['w'] is 4, and should be 1, and 1 more member differs"),
        (b"ab", b"cd", "result has other contents"),
        ([1.0] * 200, [1.0] * 199 + [1.5], "result is off by up to 0.5: it has 1.5 in place of 1"),
    ],
)
def test_the_sentence_names_the_member(expected, found, sentence):
    assert difference(digest(expected).members, digest(found).members) == sentence


def test_a_changed_variant_has_its_difference(tmp_path):
    def load(path):
        return {"first": next(iter(read_json(path / "config.json"))), **read_weights(path / "model.safetensors")}

    found = verdicts(tmp_path, load, "valid")
    differences = {judgement.difference for judgement in found.values() if judgement.verdict == "changed"}
    assert "result['first'] is 'hidden_size', and should be 'vocab_size'" in differences
