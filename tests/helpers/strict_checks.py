"""The checks that the strict loaders of the tests make before they hand a checkpoint to its library."""

import json

import torch
from safetensors.torch import load_file

from pytest_ckptguard.validator import validate

_expected_shapes = {}


def read_document(file, kind=dict):
    def without_repeats(pairs):
        if len(dict(pairs)) < len(pairs):
            raise ValueError(f"{file} repeats a key")
        return dict(pairs)

    document = json.loads(file.read_bytes(), object_pairs_hook=without_repeats)
    if not isinstance(document, kind):
        raise ValueError(f"{file} holds no {kind.__name__}")
    return document


def read_tensors(file):
    validate(file, strict=True)
    return load_file(file) if file.suffix == ".safetensors" else torch.load(file)


def shapes_of(tensors):
    return {name: tuple(tensor.shape) for name, tensor in tensors.items()}


def require_sizes(config, *keys):
    for key in keys:
        values = config[key] if isinstance(config[key], list) else [config[key]]
        if not all(type(value) is int and value > 0 for value in values):
            raise ValueError(f"{key} is no size")


def require_fit(tensors, config, state_dict_of):
    """Demand the names and shapes of the model that the config describes."""
    key = (state_dict_of.__qualname__, repr(config))
    if key not in _expected_shapes:
        with torch.device("meta"):
            _expected_shapes[key] = shapes_of(state_dict_of(config))
    if shapes_of(tensors) != _expected_shapes[key]:
        raise ValueError("the tensors do not fit the config")


def check_transformer(folder, model_class, weights="model.safetensors"):
    config = read_document(folder / "config.json")
    if config["model_type"] != model_class.config_class.model_type:
        raise ValueError("another model_type")
    require_sizes(config, *(key for key in config if key.endswith(("_size", "_heads", "_layers", "_dim"))))
    require_fit(
        read_tensors(folder / weights),
        config,
        lambda config: model_class(model_class.config_class(**config)).state_dict(),
    )
