"""Finds and reads the files that lie beside a model's config, such as its tokenizer."""

import posixpath

from pytest_ckptguard.checkpoints.workspace import CaseWorkspace
from pytest_ckptguard.errors import CheckpointError
from pytest_ckptguard.formats.json_text import Json, parse_config


def beside(workspace: CaseWorkspace, file: str) -> str | None:
    """Return the name that this file has in the checkpoint, if it lies beside the config."""
    name = posixpath.join(posixpath.dirname(workspace.layout.config_file or ""), file)
    return name if name in workspace.layout.names else None


def read_object(workspace: CaseWorkspace, name: str | None) -> Json | None:
    """Return the JSON object in a file of the checkpoint, or None if it holds none."""
    try:
        return parse_config((workspace.layout.root / name).read_bytes(), name) if name else None
    except CheckpointError:
        return None
