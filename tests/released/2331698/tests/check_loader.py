import shutil

import loader
import pytest

from pytest_ckptguard import Checkpoint


@pytest.fixture
def valid_checkpoint(tmp_path):
    config = {"vocab_size": 37, "hidden_size": 16}
    folder = Checkpoint.synthetic(config, {"embed.weight": (37, 16), "norm.weight": (16,)}).write(tmp_path / "model")
    shutil.copy(folder / "model.safetensors", folder / "model.fp16.safetensors")
    return folder


@pytest.mark.malformed_checkpoints(groups=["tensor-shape", "tensor-missing", "config"], optimized=False)
@pytest.mark.valid_variants(groups=["forms", "references"], optimized=False)
def test_load(checkpoint):
    return loader.load(checkpoint)
