"""``ckptguard validate``: check real checkpoints from the shell."""

import argparse
import json
import warnings
from typing import Any

from pytest_ckptguard.errors import SettingsError
from pytest_ckptguard.support.passwords import hide_passwords
from pytest_ckptguard.support.text import counted, printable
from pytest_ckptguard.validator import (
    Contract,
    ContractError,
    MalformedCheckpoint,
    UncheckedWarning,
    read_contract,
    validate,
)

VALID, MALFORMED, UNCHECKED = "valid", "malformed", "unchecked"
_NAMES_SHOWN = 4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="+", metavar="PATH", help="a checkpoint's file or folder")
    parser.add_argument("--contract", metavar="FILE", help="also check the model, against this contract")
    parser.add_argument(
        "--strict", action="store_true", help="also refuse what breaks a rule, though published files do it"
    )
    parser.add_argument("--format", choices=("text", "json"), default="text", help="default: text")


def run(options: argparse.Namespace) -> int:
    """Return 1 if a checkpoint is malformed, and else 3 if the weights of one could not be checked."""
    try:
        contract = None if options.contract is None else read_contract(options.contract)
    except ContractError as error:
        raise SettingsError(str(error)) from None
    results = []
    for path in options.paths:
        results.append(_check(path, contract, options.strict))
        if options.format == "text":
            print(*map(printable, _lines(results[-1])), sep="\n", flush=True)
    if options.format == "json":
        # As an escape, "##[" is the same JSON, and no command for a CI runner.
        print(json.dumps({"version": 1, "checkpoints": results}, indent=2).replace("##", "#\\u0023"))
    statuses = {result["status"] for result in results}
    if MALFORMED in statuses:
        return 1
    return 3 if UNCHECKED in statuses else 0


def _check(path: str, contract: Contract | None, strict: bool) -> dict[str, Any]:
    """One checkpoint's entry in the JSON output."""
    name = hide_passwords(path)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UncheckedWarning)  # the output says the same
            info = validate(path, contract, strict=strict)
    except MalformedCheckpoint as error:
        return {"path": name, "status": MALFORMED, "error": str(error), "configs": [], "weights": [], "unchecked": []}
    return {
        "path": name,
        "status": info.status,
        "error": None,
        "configs": list(info.configs),
        "weights": [
            {"file": weights.file, "format": weights.format, "files": weights.files, "tensors": len(weights.tensors)}
            for weights in info.weights.values()
        ],
        "unchecked": [each._asdict() for each in info.unchecked],
    }


def _lines(result: dict[str, Any]) -> list[str]:
    if result["status"] == MALFORMED:
        return [f"{result['path']}: malformed: {result['error']}"]
    tensors = sum(weights["tensors"] for weights in result["weights"])
    read = f"{counted(tensors, 'tensor')}, {counted(len(result['configs']), 'config')}"
    verdict = f"valid ({read})" if result["status"] == VALID else "unchecked: the model could not be checked in full"
    by_reason: dict[str, list[str]] = {}
    for each in sorted(result["unchecked"], key=lambda each: not each["is_main"]):  # the causes of the answer first
        by_reason.setdefault(each["reason"], []).append(each["tensor"] or each["file"])
    lines = [f"{result['path']}: {verdict}"]
    for reason, names in by_reason.items():
        more = f" and {len(names) - _NAMES_SHOWN:,} more" if len(names) > _NAMES_SHOWN else ""
        lines.append(f"  not checked: {', '.join(names[:_NAMES_SHOWN])}{more} ({reason})")
    return lines
