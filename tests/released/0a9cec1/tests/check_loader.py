import json

import gguf
import loader
import numpy as np
import pytest
from safetensors.numpy import save_file

from pytest_ckptguard import Checkpoint

CONFIG = {"model_type": "tiny", "vocab_size": 37, "hidden_size": 16, "num_hidden_layers": 2}
TENSORS = {"embed.weight": (37, 16), "layers.0.norm.weight": (16,), "layers.1.norm.weight": (16,)}
GROUPS = ["tensor-shape", "tensor-missing", "config", "file", "header", "index"]
OPT_IN_GROUPS = ["tensor-dtype", "tensor-values", "config-absent"]


@pytest.fixture
def valid_checkpoint(family, tmp_path):
    if family == "safetensors":
        return Checkpoint.synthetic(CONFIG, TENSORS)
    arrays = {name: np.arange(np.prod(shape), dtype="f4").reshape(shape) + len(name) for name, shape in TENSORS.items()}
    if family == "gguf":
        writer = gguf.GGUFWriter(tmp_path / "model.gguf", "tiny")
        writer.add_block_count(2)
        writer.add_embedding_length(16)
        for name, array in arrays.items():
            writer.add_tensor(name, array)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return tmp_path
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    if family == "npz":
        np.savez(tmp_path / "model.npz", **arrays)
        return tmp_path
    files = {name: f"model-0000{1 + ('layers' in name)}-of-00002.safetensors" for name in arrays}
    for file in set(files.values()):
        save_file({name: arrays[name] for name in arrays if files[name] == file}, tmp_path / file)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    return tmp_path


@pytest.fixture
def no_embedding(draft_checkpoint):
    del draft_checkpoint.tensors["embed.weight"]
    return draft_checkpoint


@pytest.mark.malformed_checkpoints(groups=GROUPS + OPT_IN_GROUPS, fixtures=["no_embedding"], errors=[ValueError])
@pytest.mark.valid_variants(optimized=False)
def test_load(checkpoint):
    loader.load(checkpoint)
