"""Check a checkpoint before any weight is read. This package needs only the standard library.

``validate(path)`` checks the containers, the indexes and the JSON files. ``validate(path, contract)`` also checks
the model, against a contract that ``ckptguard learn`` wrote.
"""

import os
import warnings
from pathlib import Path

from .checkpoint import read_checkpoint
from .contract import ContractSource, as_contract, check_contract
from .contract_format import Contract, ContractError, read_contract
from .errors import MalformedCheckpoint, UncheckedWarning, UnknownWord, printable
from .files import unreadable
from .findings import Findings
from .info import CheckpointInfo, TensorInfo, Unchecked, Weights
from .pytorch import IS_LIST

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
    The result's ``status`` is "valid" or "unchecked", and its ``unchecked`` lists all that could not be checked.
    With a contract, the status "unchecked" also issues an UncheckedWarning.

    ``strict`` refuses that instead. It also refuses what breaks a rule though published files do it, and faults in
    files that a loader need not read.
    """
    parsed = None if contract is None else as_contract(contract)
    if not os.fspath(path):  # as from a variable that is not set; a Path would make the current folder of it
        raise MalformedCheckpoint("the path is empty", is_absent=True)
    try:
        info = read_checkpoint(Path(path), Findings(strict, has_contract=parsed is not None))
    except OSError as error:
        raise unreadable(os.fspath(error.filename or path), error) from None
    if parsed is not None:
        _hold_to_contract(info, parsed, strict)
    return info


def _hold_to_contract(info: CheckpointInfo, contract: Contract, strict: bool) -> None:
    if info.weights:
        check_contract(info, contract, strict)
    _refuse_lists(info, contract)
    doubt = next((each for each in info.unchecked if each.is_main), None)
    if doubt is None:
        return
    message = f"{doubt.file}: the checkpoint was not held to the contract in full: {doubt.reason}"
    if strict:
        raise MalformedCheckpoint(message)
    warnings.warn(printable(message), UncheckedWarning, stacklevel=3)


def _refuse_lists(info: CheckpointInfo, contract: Contract) -> None:
    """Refuse a list of tensors from ``torch.save``, unless the contract too knows tensors by their positions."""
    for weights in info.weights.values():
        if weights.is_main and weights.format == "pytorch" and IS_LIST in weights.metadata:
            patterns = [pattern for model in contract.models for pattern in (model.proposed or model).tensors]
            if patterns and not any(pattern[:1] in "{0123456789" for pattern in patterns):
                raise MalformedCheckpoint(f"{weights.file} holds a list, and the contract needs a dict of tensors")
