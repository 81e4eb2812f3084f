"""A loader that works on every valid checkpoint, with the two gaps that most projects start with."""

import json

from safetensors.numpy import load_file


def load(folder):
    config = json.loads((folder / "config.json").read_text())
    tensors = load_file(folder / "model.safetensors")
    for name in ("embed.weight", "norm.weight"):
        if name not in tensors:
            raise ValueError(f"{name} is missing")

    embedding = tensors["embed.weight"]
    # The first gap: python -O removes this line.
    assert embedding.shape == (config["vocab_size"], config["hidden_size"])

    # The second: nothing checks this tensor's shape.
    norm = tensors["norm.weight"]
    return {"embedding": embedding, "norm": norm}
