import loader
import pytest

from pytest_ckptguard import Checkpoint


@pytest.fixture
def valid_checkpoint():
    return Checkpoint.synthetic(
        config={"vocab_size": 37, "hidden_size": 16},
        tensors={"embed.weight": (37, 16), "norm.weight": (16,)},
    )


@pytest.mark.malformed_checkpoints(groups=["tensor-shape", "tensor-missing"])
def test_load(checkpoint):
    return loader.load(checkpoint)
