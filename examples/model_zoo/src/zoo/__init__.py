"""Load a Hugging Face checkpoint into numpy arrays, or raise a ValueError."""

import importlib
import json
from pathlib import Path

from pytest_ckptguard.validator import validate
from zoo.files import read_tensors
from zoo.weights import Weights

CONTRACTS = Path(__file__).parent / "contracts"


def load(family, folder):
    validate(folder, CONTRACTS / f"{family}.json", strict=True)
    loader = importlib.import_module(f"zoo.families.{family}.loader")
    config = json.loads(Path(folder, "config.json").read_bytes())
    return loader.load(config, Weights(read_tensors(Path(folder))))
