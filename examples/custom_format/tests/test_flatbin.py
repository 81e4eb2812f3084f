import numpy as np
import pytest

from flatbin.loader import load

SHAPES = {"embed": (37, 16), "mlp": (28, 16), "norm": (16,)}


@pytest.fixture(scope="session")
def valid_checkpoint(tmp_path_factory):
    path = tmp_path_factory.mktemp("valid") / "model.flat"
    random = np.random.default_rng(0)
    with open(path, "wb") as file:
        file.write(b"FLATBIN 1\n")
        for name, shape in SHAPES.items():
            file.write(f"{name} {' '.join(map(str, shape))}\n".encode())
            file.write(random.normal(size=shape).astype("<f4").tobytes())
    return path


@pytest.mark.malformed_checkpoints(groups=["tensor-shape", "tensor-missing", "file", "header"])
@pytest.mark.valid_variants
def test_loader(checkpoint):
    return load(checkpoint, SHAPES)
