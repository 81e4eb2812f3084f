"""Read a checkpoint's files, turning each way in which they can be damaged into a CheckpointError."""

import json
from collections import Counter

from safetensors import SafetensorError, safe_open

from zoo.errors import CheckpointError

INDEX = "model.safetensors.index.json"
DTYPES = ("F16", "F32")


def read_json(path):
    _require_file(path)
    return _parse_object(path.read_bytes(), path.name)


def read_tensors(folder):
    if not (folder / INDEX).exists():
        return _read_safetensors(folder / "model.safetensors")
    weight_map = read_json(folder / INDEX).get("weight_map")
    if not (isinstance(weight_map, dict) and weight_map):
        raise CheckpointError(f"{INDEX}: weight_map must map tensors to files, not be {weight_map!r}")
    shards, tensors = {}, {}
    for name, file in weight_map.items():
        if not isinstance(file, str) or "/" in file or "\\" in file:
            raise CheckpointError(f"{INDEX}: the shard of {name} must be a file name, not {file!r}")
        if file not in shards:
            shards[file] = _read_safetensors(folder / file)
        if name not in shards[file]:
            raise CheckpointError(f"{INDEX} lists {name} in {file}, which does not hold it")
        tensors[name] = shards[file].pop(name)
    for file, unlisted in shards.items():
        if unlisted:
            raise CheckpointError(f"{INDEX} does not list {min(unlisted)} in {file}, which holds it")
    return tensors


def _read_safetensors(path):
    _require_file(path)
    try:
        with safe_open(path, "numpy") as file:
            names = file.keys()
            for name in names:
                if (dtype := file.get_slice(name).get_dtype()) not in DTYPES:
                    raise CheckpointError(f"{name} is {dtype}, not {' or '.join(DTYPES)}")
            tensors = {name: file.get_tensor(name) for name in names}
    except SafetensorError as error:
        raise CheckpointError(f"{path.name}: {error}") from None
    # safetensors has checked the rest of the header, but it lets a repeated key through.
    with path.open("rb") as file:
        _parse_object(file.read(int.from_bytes(file.read(8), "little")), path.name)
    return tensors


def _require_file(path):
    if not path.is_file():
        raise CheckpointError(f"{path.name} is absent, or is not a file")


def _parse_object(data, file):
    try:
        parsed = json.loads(data.decode(), object_pairs_hook=_without_repeats)
    except ValueError as error:
        raise CheckpointError(f"{file} is not valid JSON: {error}") from None
    if not isinstance(parsed, dict):
        raise CheckpointError(f"{file} must hold a JSON object, not a {type(parsed).__name__}")
    return parsed


def _without_repeats(pairs):
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"the key {key!r} is repeated")
    return dict(pairs)
