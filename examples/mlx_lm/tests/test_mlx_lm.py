"""mlx-lm must compute what transformers computes for each option of a family, or refuse the option."""

import mlx.core as mx
import pytest
from mlx_lm.utils import load_model
from pytest_ckptguard import Checkpoint


@pytest.fixture(scope="session")
def valid_checkpoint(family):
    return Checkpoint.from_transformers(family)


@pytest.mark.valid_variants(optimized=False)
def test_logits(checkpoint, token_ids):
    model, _ = load_model(checkpoint)
    return model(mx.array([token_ids]))
