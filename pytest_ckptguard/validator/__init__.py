"""Check a checkpoint before any weight is read. This package needs only the standard library.

``validate(path)`` checks the containers, the indexes and the JSON files. ``validate(path, contract)`` also checks
the model, against a contract that ``ckptguard learn`` wrote.
"""

import os
import warnings
from pathlib import Path

from .checkpoint import read_checkpoint
from .contract import Contract, ContractError, ContractSource, as_contract, check_contract, read_contract
from .errors import MalformedCheckpoint, UncheckedWarning, UnknownWord, printable
from .files import unreadable
from .info import CheckpointInfo, TensorInfo, Unchecked, Weights

__all__ = [
    "CheckpointInfo",
    "Contract",
    "ContractError",
    "MalformedCheckpoint",
    "TensorInfo",
    "Unchecked",
    "UncheckedWarning",
    "UnknownWord",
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
    try:
        info = read_checkpoint(Path(path), strict)
    except OSError as error:
        raise unreadable(os.fspath(error.filename or path), error) from None
    if parsed is not None:
        check_contract(info, parsed, strict)
    main = {file for weights in info.weights.values() if weights.is_main for file in weights.files}
    info.unchecked = [
        each._replace(is_main=True) if each.tensor is None and each.file in main else each for each in info.unchecked
    ]
    doubts = [each for each in info.unchecked if each.is_main]
    if parsed is not None and doubts:
        message = f"{doubts[0].file} was not held to the contract: {doubts[0].reason}"
        if strict:
            raise MalformedCheckpoint(message)
        warnings.warn(printable(message), UncheckedWarning, stacklevel=2)
    return info
