import ml_dtypes
import numpy as np
import pytest

import ftw

# Three dtypes, a tensor that spans shards, a scalar, an empty tensor, and both layouts of an expert bank.
MODEL = {
    "embed.weight": ((37, 16), np.float32),
    "layers.0.mlp.weight": ((28, 96), np.float32),
    "layers.0.norm.weight": ((16,), ml_dtypes.bfloat16),
    "adapters": ((2, 0, 3), np.float32),
    "scale": ((), np.float32),
    "experts.up": ((10, 7), np.float16),
    "experts.down#L00000": ((5, 9), np.float16),
    "experts.down#L00001": ((5, 9), np.float16),
    "head.weight": ((37, 16), np.float16),
}
SHAPES = {name: shape for name, (shape, _) in MODEL.items()}


@pytest.fixture(scope="session")
def weights():
    random = np.random.default_rng(0)
    return {name: random.normal(size=shape).astype(dtype) for name, (shape, dtype) in MODEL.items()}


@pytest.fixture(scope="session")
def valid_checkpoint(tmp_path_factory, weights):
    banks = {name: "experts_bank" for name in MODEL if name.startswith("experts.")}
    return ftw.write(tmp_path_factory.mktemp("valid"), weights, kinds=banks, metadata={"expert_bank_num_layers": 2})


@pytest.mark.malformed_checkpoints(groups=["file", "index"])
def test_a_damaged_checkpoint_is_refused_at_open(checkpoint):
    ftw.Reader(checkpoint)


@pytest.mark.malformed_checkpoints(groups=["tensor-shape", "tensor-missing"])
@pytest.mark.valid_variants(groups=["valid"])
def test_the_model_loads(checkpoint):
    return ftw.load_weights(checkpoint, SHAPES)


@pytest.mark.valid_variants(groups=["contents"])
def test_any_valid_checkpoint_is_read(checkpoint):
    reader = ftw.Reader(checkpoint)
    return [reader.read(name) for name in reader.tensors]


@pytest.mark.optimized_mode
def test_tensors_come_back_as_they_were_written(valid_checkpoint, weights):
    for name, array in ftw.load_weights(valid_checkpoint, SHAPES).items():
        assert (array.dtype, array.tobytes()) == (weights[name].dtype, weights[name].tobytes())


@pytest.mark.optimized_mode
@pytest.mark.parametrize("names", [[], ["adapters"]], ids=["no tensors", "only an empty tensor"])
def test_a_checkpoint_with_no_data_is_valid(tmp_path, weights, names):
    reader = ftw.Reader(ftw.write(tmp_path, {name: weights[name] for name in names}))
    assert [reader.read(name).shape for name in reader.tensors] == [SHAPES[name] for name in names]
