"""The formats that are known, and which of them a file is in."""

from functools import cache
from importlib.metadata import entry_points
from pathlib import Path

from pytest_ckptguard.errors import CheckpointError
from pytest_ckptguard.formats.base import HEAD_SIZE, Format
from pytest_ckptguard.formats.ftw import Ftw
from pytest_ckptguard.formats.gguf import Gguf
from pytest_ckptguard.formats.npz import Npz
from pytest_ckptguard.formats.pytorch import PyTorch
from pytest_ckptguard.formats.safetensors import Safetensors
from pytest_ckptguard.formats.sharded import Sharded

ENTRY_POINT_GROUP = "ckptguard.formats"
LFS_SIGNATURE = b"version https://git-lfs"
# In a folder that holds several, the earlier one is the checkpoint.
BUILT_IN: tuple[type[Format], ...] = (Ftw, Sharded, Safetensors, Gguf, PyTorch, Npz)


@cache
def known_formats() -> tuple[type[Format], ...]:
    """Those of other packages come first, so that one can refine a built-in format."""
    added = []
    for entry in sorted(entry_points(group=ENTRY_POINT_GROUP), key=lambda entry: entry.name):
        origin = f"the entry point {entry.name} = {entry.value} in {ENTRY_POINT_GROUP}"
        try:
            loaded = entry.load()
        except Exception as error:
            raise CheckpointError(f"{origin} cannot be loaded: {error!r}; mend or uninstall its package") from error
        if not (isinstance(loaded, type) and issubclass(loaded, Format)):
            raise CheckpointError(f"{origin} must name a subclass of {Format.__module__}.Format")
        added.append(loaded)
    return (*added, *BUILT_IN)


def read_head(file: Path) -> bytes:
    with open(file, "rb") as stream:
        return stream.read(HEAD_SIZE)


def format_of(file: Path) -> type[Format] | None:
    head = read_head(file)
    return next((known for known in known_formats() if known.recognises(file, head)), None)


def describe_unknown(file: Path) -> str | None:
    """What a failed download has left, in words that follow the file's name."""
    head = read_head(file)
    if not head:
        return "is empty"
    if head.startswith(LFS_SIGNATURE):
        return "is a Git LFS pointer (run `git lfs pull`)"
    return "is an HTML page" if head.lstrip().lower().startswith((b"<!doctype html", b"<html")) else None
