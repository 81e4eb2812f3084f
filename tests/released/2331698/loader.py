"""A loader that checks nothing. It never reads the spare weights that lie beside its own."""

import json

from safetensors.numpy import load_file


def load(folder):
    return json.loads((folder / "config.json").read_text())["vocab_size"], load_file(folder / "model.safetensors")
