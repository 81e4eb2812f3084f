"""The JSON files that lie beside a checkpoint's weights."""

import posixpath
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .errors import MalformedCheckpoint
from .files import CUT_SHORT, HEAD_SIZE, opened, refuse_zeros
from .json_text import parse_json, parse_object, read_json_bytes

_ERROR_KEYS = {"error", "message", "detail", "code", "status"}
_WEIGHTLESS_COMPONENTS = ("Tokenizer", "Processor", "Scheduler", "FeatureExtractor", "Guidance")
# The modules of sentence-transformers that have weights.
_WEIGHTED_MODULES = (
    "Transformer",
    "Dense",
    "StaticEmbedding",
    "WordEmbeddings",
    "CLIPModel",
    "LayerNorm",
    "CNN",
    "LSTM",
)


def read_config(root: Path, name: str, strict: bool) -> dict[str, Any]:
    """Read a JSON object. Published configs repeat keys, and transformers writes Infinity."""
    config = parse_object(read_json_bytes(root, name, strict), name, unique_keys=strict)
    if config and _ERROR_KEYS.issuperset(config):
        raise MalformedCheckpoint(
            f"{name} holds only {', '.join(config)}; a download probably saved the server's error"
        )
    return config


def check_vocabulary(root: Path, name: str) -> None:
    """Refuse a JSON file whose start or end shows an accident. The rest is not read."""
    with opened(root, name) as (stream, size):
        head = stream.read(HEAD_SIZE)
        stream.seek(max(size - HEAD_SIZE, 0))
        end = stream.read(HEAD_SIZE).rstrip(b"\0 \t\r\n")
    refuse_zeros(name, head)
    if end and not end.endswith((b"}", b"]")):
        raise MalformedCheckpoint(f"{name} is JSON that lacks its end; {CUT_SHORT}")
    if end.endswith(b"]") and head.lstrip().startswith(b"[") and name.endswith("tokenizer.json"):
        raise MalformedCheckpoint(f"{name} must hold a JSON object, not a list")


def component_classes(pipeline: dict[str, Any]) -> dict[str, str]:
    """The class of each component in a model_index.json, where a component's value is a library and a class."""
    classes = {}
    for key, value in pipeline.items():
        match value:
            case [str(), str(name)] if not key.startswith("_"):  # a custom pipeline's _class_name is such a pair too
                classes[key] = name
    return classes


def is_weightless(component_class: str) -> bool:
    """Whether such a component has none, though its folder may have a config.json."""
    return any(word in component_class for word in _WEIGHTLESS_COMPONENTS)


def describes_model(config: Mapping[str, Any]) -> bool:
    """Whether a config names the class or the type of a model, which then has weights."""
    return "_class_name" in config or "architectures" in config or "model_type" in config


def module_folders(root: Path, name: str, strict: bool) -> dict[str, bool]:
    """The folders that the modules.json ``name`` lists, and whether the module in each has weights."""
    modules = parse_json(read_json_bytes(root, name, strict), name, unique_keys=strict)
    folders = {}
    for module in modules if isinstance(modules, list) else ():
        match module:
            case {"path": str(path)}:
                folder = posixpath.normpath(posixpath.join(posixpath.dirname(name), path))
                has_weights = str(module.get("type")).rpartition(".")[2] in _WEIGHTED_MODULES
                folders["" if folder == "." else folder] = has_weights
    return folders
