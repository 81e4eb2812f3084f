"""Two results are the same model, another, or cannot be told apart, by what the form states differently."""

import ml_dtypes
import numpy as np
import pytest

from pytest_ckptguard.checkpoints.engine.digest import digest
from pytest_ckptguard.checkpoints.engine.same_model import compare
from pytest_ckptguard.checkpoints.engine.summary import summarise
from pytest_ckptguard.checkpoints.faults.case import Restatement

A, B = np.random.default_rng(0).normal(size=(2, 12, 8)).astype(np.float32)
NOISE = np.random.default_rng(1).normal(size=A.shape).astype(np.float32)
KINDS = ("config", "metadata", "names", "tensors", "heads", "dtypes")


def compared(control, form, restated, *unshared):
    return compare(digest(control, True), digest(form, True), Restatement(restated, lambda: unshared))


@pytest.mark.parametrize("restated", KINDS)
@pytest.mark.parametrize(
    ("form", "is_same"),
    [
        ({"module.b": B.astype(np.float64), "module.a": A.reshape(-1)}, True),
        ({"a": np.pad(A, ((0, 3), (0, 2))), "b": B}, True),
        ({"a": A.T, "b": B}, False),
        ({"a": np.roll(A, 6, axis=0), "b": B}, False),
        ({"a": B, "b": A}, False),
        ({"a": A}, False),
        ({"a": A, "b": B, "activation": "gelu"}, None),
        ({"a": A, "b": B, "checksum": b"12345678"}, None),
    ],
    ids=["renamed", "padded", "transposed", "halves swapped", "members swapped", "lost", "text", "hash"],
)
def test_values_must_keep_their_places_but_not_their_names(restated, form, is_same):
    assert compared({"a": A, "b": B}, form, restated).is_same is is_same


@pytest.mark.parametrize("join", [list, np.stack])
def test_tensors_in_another_order_prove_nothing_where_the_names_differ(join):
    assert compared(join([A, B]), join([B, A]), "names").is_same is None
    assert compared(join([A, B]), join([B, A]), "config").is_same is False


@pytest.mark.parametrize(
    ("form", "is_same"),
    [(A.astype(ml_dtypes.bfloat16), True), (A * 1.05, None), (A + NOISE / 10, None), (A * 2, False), (NOISE, False)],
)
def test_another_dtype_excuses_rounding_and_no_more(form, is_same):
    assert compared(A, form, "dtypes").is_same is is_same


def test_a_result_may_repeat_what_only_one_checkpoint_stores():
    control = {"a": A, "act": "silu"}
    assert compared(control, {"a": A, "act": "swish"}, "config", "silu", "swish").is_same
    assert compared(control, {**control, "head": B.T}, "tensors", B).is_same
    unsure = compared(control, {"a": A, "act": "gelu"}, "config", "silu", "swish")
    assert (unsure.is_same, unsure.difference) == (None, "result['act'] is 'gelu', and should be 'silu'")
    assert compared({"gate": A, "up": B}, {"gate": B, "up": A}, "tensors", A, B).is_same is False


def test_a_scale_that_differs_is_no_pass_where_it_may_be_a_checksum():
    assert compared((A, 0.5, 4), (A, 0.5, 8), "heads").is_same
    assert compared((A, 0.5), (A, 0.25), "heads").is_same is None


def test_a_summary_is_the_same_across_its_blocks():
    values = np.random.default_rng(2).normal(size=(4, 1 << 16))
    whole = summarise(values)
    assert whole.distance(summarise(np.pad(values, ((0, 0), (0, 7))))) < 1e-12
    assert whole.distance(summarise(values[::-1])) > 1
    assert whole.distinct == summarise(np.repeat(values, 2, axis=0)).distinct != summarise(values[:3]).distinct
