"""Write one family's contract: learn it or accept its proposals, keep its owner's edits, and check the result."""

import gc
import time
from functools import cache
from pathlib import Path
from typing import NamedTuple

from pytest_ckptguard.checkpoints.builders.configs import Json
from pytest_ckptguard.checkpoints.builders.project_builder import import_builder
from pytest_ckptguard.checkpoints.builders.samples import Sample, read_samples
from pytest_ckptguard.errors import CheckpointError, CkptguardError
from pytest_ckptguard.learn.document import count_proposals, rendered, some_of, summary
from pytest_ckptguard.learn.edits import Merged, accept, merge
from pytest_ckptguard.learn.family import Learner
from pytest_ckptguard.support.files import display_path, write_atomically
from pytest_ckptguard.support.text import counted
from pytest_ckptguard.validator import CheckpointInfo, ContractError, MalformedCheckpoint
from pytest_ckptguard.validator.contract import check_contract
from pytest_ckptguard.validator.contract_format import parse_contract, read_document

Checkpoints = list[tuple[CheckpointInfo, list[Sample]]]


class Task(NamedTuple):
    """All that is needed to write one contract, in this process or in another."""

    contract: Path
    checkpoints: list[tuple[Path, str]]  # each with its name for messages; the valid checkpoint comes first
    root: Path
    builder: str | None
    use_libraries: bool
    accept: bool


class Outcome(NamedTuple):
    """What ``ckptguard learn`` prints for one family."""

    result: str
    details: list[str]
    is_written: bool = False  # also if it was up to date
    has_proposals: bool = False
    seconds: float = 0


def write_contract(task: Task) -> Outcome:
    """Carry out the task. An error that the user can mend is returned as the outcome, and not raised."""
    started, thresholds = time.monotonic(), gc.get_threshold()
    # Each model is thousands of objects, and searching those and the libraries' for garbage took a fifth of the time.
    gc.set_threshold(100_000)
    try:
        outcome = _write(task)
    except (CkptguardError, ContractError, OSError) as error:
        outcome = Outcome("no contract was written", [str(error)])
    finally:
        gc.freeze()
        gc.set_threshold(*thresholds)
    return outcome._replace(seconds=time.monotonic() - started)


def _write(task: Task) -> Outcome:
    name = display_path(task.contract, Path.cwd())
    existing = read_document(name) if task.contract.exists() else None
    if existing is not None:
        parse_contract(existing, name)
    checkpoints = [read_samples(*checkpoint) for checkpoint in task.checkpoints]
    document = existing
    details: list[str] = []
    # What is accepted must be what was reviewed, so a contract that exists is not learned again for that.
    if document is None or not task.accept:
        document, details = _learned(task, existing, checkpoints, name)
    if task.accept:
        merged = accept(document)
        _require_sound(merged, checkpoints, name, is_edited=True)
        details.append(f"accepted {counted(count_proposals(document) - len(merged.kept), 'proposal')}")
        details += [f"kept your edit: {place}" for place in merged.kept]
        document = merged.document
    if document != existing:
        task.contract.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(task.contract, rendered(document).encode())
    result = f"{'no change to' if document == existing else 'wrote'} {name}, with {summary(document)}"
    return Outcome(result, details, is_written=True, has_proposals=count_proposals(document) > 0)


def _learned(task: Task, existing: Json | None, checkpoints: Checkpoints, name: str) -> tuple[Json, list[str]]:
    builder = import_builder(task.builder, task.root) if task.builder else None
    learned = _learner(task.use_libraries).learn([each for _, samples in checkpoints for each in samples], builder)
    merged = merge(learned.document, existing)
    outdated = "accepted, though something else is proposed now"
    if merged.outdated and _problem(merged.document, checkpoints, name):
        merged = merge(learned.document, existing, keep_outdated=False)
        outdated = "no longer accepted, since the checkpoints now say otherwise"
    _require_sound(merged, checkpoints, name, is_edited=bool(merged.kept or merged.conflicts))
    changes = {
        outdated: merged.outdated,
        "not proved, and so now only proposed": merged.demoted,
        "no longer checked": merged.dropped,
    }
    return merged.document, [
        *(f"learned from {source}" for source in dict.fromkeys(learned.sources)),
        *learned.notes,
        *(f"{change}: {some_of(places)}" for change, places in changes.items() if places),
        *(f"kept your edit: {place}" for place in merged.kept),
        *(f"conflict: {conflict}" for conflict in merged.conflicts),
    ]


@cache
def _learner(use_libraries: bool) -> Learner:
    return Learner(use_libraries)


def _require_sound(merged: Merged, checkpoints: Checkpoints, name: str, is_edited: bool) -> None:
    problem = _problem(merged.document, checkpoints, name)
    if problem:
        advice = f"\nChange your edits in {name}, or delete the file." if is_edited else ""
        raise CheckpointError(f"the new contract {problem}{advice}")


def _problem(document: Json, checkpoints: Checkpoints, name: str) -> str:
    """Why the contract must not be written, if it cannot be read or refuses one of the checkpoints."""
    try:
        contract = parse_contract(document, name)
    except ContractError as error:
        return f"cannot be read: {error}"
    for info, samples in checkpoints:
        try:
            check_contract(info, contract)
        except MalformedCheckpoint as error:
            return f"refuses {samples[0].source}: {error}"
    return ""
