"""A loader that fills one model again and again must give it the same weights each time."""

from itertools import count

import numpy as np
import pytest
from engine_runs import verdicts
from part_runs import read_weights

RANDOM = np.random.default_rng(0)


def swapped(array):
    return np.roll(array, len(array) // 2, axis=0)


@pytest.mark.parametrize(
    ("prepare", "verdict"),
    [
        (lambda array, earlier: swapped(array), "loaded"),
        (lambda array, earlier: array if earlier else swapped(array), "changed"),
        (lambda array, earlier: array if earlier % 2 else swapped(array), "changed"),
        (lambda array, earlier: RANDOM.normal(size=array.shape), "loaded-unchecked"),
        (lambda array, earlier: array * 1.0001 if earlier else array, "loaded-unchecked"),
        (lambda array, earlier: (array, np.array([min(earlier, 1)])), "loaded-unchecked"),
    ],
    ids=["right", "only the first time", "every other time", "at random", "rounded by a cache", "with a flag"],
)
def test_a_second_load_must_equal_the_first(tmp_path, prepare, verdict):
    loads = count()

    def load(path):
        return {"gate_up": prepare(read_weights(path / "model.safetensors")["embed.weight"], next(loads))}

    [judgement] = verdicts(tmp_path, load, "valid", ["valid/second-load"], parts=["*"]).values()
    assert judgement.verdict == verdict
    assert verdict != "changed" or judgement.difference.startswith("result['gate_up'] is off by")
