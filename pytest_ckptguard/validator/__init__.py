"""Check a checkpoint before any weight is read. This package needs only the standard library.

validate(path)  # the containers, the indexes and the JSON files
"""

import os
from pathlib import Path

from .checkpoint import read_checkpoint
from .errors import MalformedCheckpoint
from .files import unreadable
from .info import CheckpointInfo, TensorInfo, Unchecked, Weights

__all__ = ["CheckpointInfo", "MalformedCheckpoint", "TensorInfo", "Unchecked", "Weights", "validate"]


def validate(path: str | os.PathLike[str], *, strict: bool = False) -> CheckpointInfo:
    """Check the checkpoint in a file or a folder, and return what was read. Raises MalformedCheckpoint.

    ``strict`` also refuses what breaks a rule though published files do it, and faults in files that a loader
    need not read. Whatever could not be checked is in the result's ``unchecked``.
    """
    try:
        info = read_checkpoint(Path(path), strict)
    except OSError as error:
        raise unreadable(os.fspath(error.filename or path), error) from None
    return info
