"""The JSON files that lie beside a checkpoint's weights."""

import posixpath
from pathlib import Path
from typing import Any

from .errors import MalformedCheckpoint
from .files import CUT_SHORT, HEAD_SIZE, opened, refuse_zeros
from .json_text import parse_json, parse_object, read_json_bytes


def read_config(root: Path, name: str, strict: bool) -> dict[str, Any]:
    """Read a JSON object. Published configs repeat keys, and transformers writes Infinity."""
    return parse_object(read_json_bytes(root, name, strict), name, unique_keys=strict)


def check_vocabulary(root: Path, name: str) -> None:
    """Refuse a JSON file whose start or end shows an accident. The rest is not read."""
    with opened(root, name) as (stream, size):
        refuse_zeros(name, stream.read(HEAD_SIZE))
        stream.seek(max(size - HEAD_SIZE, 0))
        end = stream.read(HEAD_SIZE).rstrip(b"\0 \t\r\n")
    if end and not end.endswith((b"}", b"]")):
        raise MalformedCheckpoint(f"{name} is JSON that lacks its end; {CUT_SHORT}")


def component_names(pipeline: dict[str, Any]) -> list[str]:
    """The components in a model_index.json. Each is a key whose value is a library and a class."""
    return [
        key
        for key, value in pipeline.items()
        if isinstance(value, list) and len(value) == 2 and all(isinstance(part, str) for part in value)
    ]


def describes_model(config: dict[str, Any]) -> bool:
    """Whether a config names the class of a model, which then has weights."""
    return "_class_name" in config or "architectures" in config


def module_folders(root: Path, name: str, strict: bool) -> list[str]:
    """The folders that the modules.json ``name`` lists."""
    modules = parse_json(read_json_bytes(root, name, strict), name, unique_keys=strict)
    paths = [module.get("path") for module in modules if isinstance(module, dict)] if isinstance(modules, list) else []
    return [posixpath.join(posixpath.dirname(name), path) for path in paths if isinstance(path, str)]
