"""Load a Hugging Face checkpoint into numpy arrays, or raise CheckpointError."""

import importlib
from pathlib import Path

from zoo.config import Config
from zoo.errors import CheckpointError
from zoo.files import read_json, read_tensors
from zoo.weights import Weights

__all__ = ["CheckpointError", "load"]


def load(family, folder):
    loader = importlib.import_module(f"zoo.families.{family}.loader")
    config = Config(read_json(Path(folder, "config.json")))
    if (model_type := config.text("model_type")) != family:
        raise CheckpointError(f"config.json: model_type is {model_type!r}, not {family!r}")
    weights = Weights(read_tensors(Path(folder)))
    model = loader.load(config, weights)
    weights.refuse_leftovers()
    return model
