"""Check a checkpoint before any weight is read. This package needs only the standard library.

``validate(path)`` checks the containers, the indexes and the JSON files. ``validate(path, contract)`` also checks
the model, against a contract that ``ckptguard learn`` wrote.
"""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .checkpoint import read_checkpoint
from .contract import Contract, ContractError, ContractSource, as_contract, check_contract, read_contract
from .errors import MalformedCheckpoint
from .files import unreadable
from .info import CheckpointInfo, TensorInfo, Unchecked, Weights

__all__ = [
    "CheckpointInfo",
    "Contract",
    "ContractError",
    "MalformedCheckpoint",
    "TensorInfo",
    "Unchecked",
    "Weights",
    "read_contract",
    "validate",
]


def validate(
    path: str | os.PathLike[str], contract: ContractSource | None = None, strict: bool = False
) -> CheckpointInfo:
    """Check the checkpoint in a file or a folder, and return what was read. Raises MalformedCheckpoint.

    ``contract`` is a path, or what was read from one; a contract that cannot be read raises ContractError.
    ``strict`` also refuses what breaks a rule though published files do it, and faults in files that a loader
    need not read. Whatever could not be checked is in the result's ``unchecked``.
    """
    parsed = None if contract is None else as_contract(contract)
    with _collector_paused():
        try:
            info = read_checkpoint(Path(path), strict)
        except OSError as error:
            raise unreadable(os.fspath(error.filename or path), error) from None
        if parsed is not None:
            check_contract(info, parsed, strict)
    return info


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Headers make many objects and no cycles. To search those for cycles would add a quarter to the time."""
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
