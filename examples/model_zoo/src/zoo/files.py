"""Read the tensors of a checkpoint, whole or sharded."""

import json

from safetensors.numpy import load_file


def read_tensors(folder):
    index = folder / "model.safetensors.index.json"
    if (folder / "model.safetensors").exists() or not index.exists():
        return load_file(folder / "model.safetensors")
    tensors = {}
    for shard in sorted(set(json.loads(index.read_bytes())["weight_map"].values())):
        tensors.update(load_file(folder / shard))
    return tensors
