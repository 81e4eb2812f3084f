"""Reading what ``validate`` was given: a folder, or a file in place of one."""

import os
from pathlib import Path

from . import configs, ftw, names
from .errors import MalformedCheckpoint
from .findings import Findings
from .folders import read_folder
from .info import OTHER, CheckpointInfo, Weights
from .json_text import parse_json, read_json_bytes
from .sets import FolderSets, unfinished
from .sharded import WEIGHT_MAP, WeightSet, read_index, read_sharded, series_of
from .weights import ftw_weights, read_file


def read_checkpoint(path: Path, findings: Findings) -> CheckpointInfo:
    """Read and check a file or a folder."""
    if os.path.isdir(path):
        read_folder(path, findings)
    elif os.path.lexists(path):
        findings.info.is_folder = False
        _read_given_file(path.parent, path.name, findings)
    else:
        raise MalformedCheckpoint(f"{path} does not exist", is_absent=True)
    return findings.info


def _read_given_file(root: Path, name: str, findings: Findings) -> None:
    """The caller has chosen this file, so no other can stand in for it."""
    piece = names.PIECE_NAME.fullmatch(name)
    if piece:
        raise unfinished(name, piece["whole"])
    found: WeightSet | None
    if findings.has_contract and series_of(name) and not name.endswith(".gguf"):
        found = _set_of_shard(FolderSets(root, findings), name)
    else:
        found = _read_alone(root, name, findings)
    if found is None:
        findings.note(name, "it holds no weights", is_main=True)
        return
    findings.add(found, is_main=True)
    if findings.has_contract and found.weights.format != "gguf":
        for config in names.MODEL_CONFIGS:
            if os.path.lexists(root / config):
                findings.info.configs[config] = configs.read_config(root, config, findings.strict)


def _read_alone(root: Path, name: str, findings: Findings) -> WeightSet | None:
    """None for JSON that lists no weights."""
    strict = findings.strict
    if names.is_index(name):
        return read_sharded(root, name, read_index(root, name, strict), strict)
    if not name.endswith(".json") or names.is_parsed(name):
        return WeightSet(read_file(root, name, strict))
    if name in names.CONFIGS:
        findings.info.configs[name] = configs.read_config(root, name, strict)
        return None
    match parse_json(read_json_bytes(root, name, strict), name, unique_keys=strict):
        case {"format": ftw.TAG}:
            return WeightSet(ftw_weights(root, name, strict))
        case dict(document) if isinstance(document.get(WEIGHT_MAP), dict):
            if any(isinstance(shards, list) for shards in document[WEIGHT_MAP].values()):  # Keras's own index
                return WeightSet(Weights(name, OTHER, (name,)))
            return read_sharded(root, name, read_index(root, name, strict), strict)
        case dict(document):
            findings.info.configs[name] = document
    return None


def _set_of_shard(sets: FolderSets, shard: str) -> WeightSet:
    """All the shards, since a contract describes a whole model."""
    beside = sorted(os.listdir(sets.root))
    for name in (f"{names.without_number(shard)}.index.json", shard):
        sets.read_set(name, beside)
        for found in sets.whole:
            if shard in found.weights.files:
                return found
    raise sets.broken[-1].error
