"""The formats that are known, and which of them a file is in."""

from pathlib import Path

from pytest_ckptguard.errors import CheckpointError
from pytest_ckptguard.formats.base import Format, Unparsed, added_formats, read_head
from pytest_ckptguard.formats.dcp import Dcp
from pytest_ckptguard.formats.ftw import Ftw
from pytest_ckptguard.formats.gguf import Gguf
from pytest_ckptguard.formats.nemo import Nemo
from pytest_ckptguard.formats.npz import Npz
from pytest_ckptguard.formats.onnx import Onnx
from pytest_ckptguard.formats.pytorch import PyTorch
from pytest_ckptguard.formats.pytorch.container import LegacyPyTorch
from pytest_ckptguard.formats.safetensors import Safetensors
from pytest_ckptguard.formats.sharded import Sharded
from pytest_ckptguard.formats.unknown import Unknown, describe_unknown
from pytest_ckptguard.validator import MalformedCheckpoint
from pytest_ckptguard.validator.files import LFS_SIGNATURE

__all__ = ["LFS_SIGNATURE", "describe_unknown", "format_of", "known_formats", "open_format", "read_head"]

# In a folder that holds several, the earlier one is the checkpoint.
BUILT_IN: tuple[type[Format], ...] = (Ftw, Sharded, Safetensors, Gguf, PyTorch, LegacyPyTorch, Npz, Dcp, Nemo, Onnx)


def known_formats() -> tuple[type[Format], ...]:
    """List the formats. Those of other packages come first, so that one can refine a built-in format."""
    return (*added_formats(), *BUILT_IN)


def format_of(file: Path) -> type[Format] | None:
    """The first format that recognises the file's content."""
    head = read_head(file)
    return next((known for known in known_formats() if known.recognises(file, head)), None)


def open_format(file: Path) -> Format:
    """Read a checkpoint's main file. What cannot be parsed here is Unknown; what is malformed is a CheckpointError."""
    found = format_of(file)
    if found is None:
        return Unknown(file)
    try:
        return found(file)
    except Unparsed as error:
        return Unknown(file, str(error), error.files)
    except MalformedCheckpoint as error:
        raise CheckpointError(str(error)) from None
