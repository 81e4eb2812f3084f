"""``ckptguard learn`` writes a contract for each family."""

import argparse
import gc
import os
import tempfile
import time
from pathlib import Path

from pytest_ckptguard.checkpoints.builders.samples import read_samples
from pytest_ckptguard.errors import CheckpointError, CkptguardError, SettingsError
from pytest_ckptguard.learn.document import rendered, summary
from pytest_ckptguard.learn.edits import merge
from pytest_ckptguard.learn.family import Learner
from pytest_ckptguard.learn.from_fixture import FixtureCheckpoints
from pytest_ckptguard.settings.families import family_names
from pytest_ckptguard.settings.parse import load_settings
from pytest_ckptguard.settings.values import Settings
from pytest_ckptguard.support.files import display_path, write_atomically
from pytest_ckptguard.support.results import DEFAULT_FAMILY
from pytest_ckptguard.support.text import counted, printable, printable_block
from pytest_ckptguard.validator import ContractError, MalformedCheckpoint
from pytest_ckptguard.validator.contract import check_contract
from pytest_ckptguard.validator.contract_format import parse_contract, read_document


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("families", nargs="*", metavar="FAMILY", help="default: every family that is not skipped")
    parser.add_argument(
        "--no-transformers", action="store_true", help="learn from the valid checkpoint and the references alone"
    )


def run(options: argparse.Namespace) -> int:
    settings = load_settings([], Path.cwd())
    families = _chosen_families(settings, options.families)
    learner = Learner(use_transformers=not options.no_transformers)
    failed = []
    with tempfile.TemporaryDirectory(prefix="ckptguard-") as scratch:
        unset = [family for family in families if not _configured_checkpoint(settings, family)]
        fixture = FixtureCheckpoints(settings.root, unset, Path(scratch))
        for number, family in enumerate(families, start=1):
            print(f"[{number}/{len(families)}] {printable(family)}", end="", flush=True)
            started = time.monotonic()
            try:
                result, *details = _learn_family(settings, family, learner, fixture)
            except (CkptguardError, ContractError, OSError) as error:
                result, details = "no contract was written", [str(error)]
                failed.append(family)
            gc.freeze()  # transformers has imported many objects, and each search for garbage would visit them all
            print(f": {printable(result)} ({time.monotonic() - started:.0f} s)")
            for detail in details:
                print(printable_block(detail), flush=True)
    if not learner.has_transformers and not options.no_transformers:
        print("transformers is not installed. For the architectures that it knows, contracts check much more with:")
        print("    pip install 'pytest-ckptguard[transformers]'")
    if failed:
        print(f"{counted(len(failed), 'family', 'families')} got no contract: {printable(', '.join(failed))}")
    if len(failed) < len(families):
        print("Review and commit the contracts, and call validate(path, contract) in front of each loader.")
    return int(bool(failed))


def _chosen_families(settings: Settings, named: list[str]) -> list[str]:
    known = family_names(settings)
    if settings.file is None:
        raise SettingsError("no settings were found, so there is no family to learn; run `ckptguard init`")
    for family in named:
        if known is not None and family not in known:
            raise SettingsError(f"there is no family {family!r}; the families are {', '.join(known)}")
    unskipped = [family for family in known or [DEFAULT_FAMILY] if not settings.family(family).skip]
    families = list(dict.fromkeys(named)) or unskipped
    if not families:
        raise SettingsError("every family is skipped, so there is nothing to learn")
    if len({settings.contract_path(family) for family in families}) < len(families):
        raise SettingsError(f"`contracts` = {settings.contracts!r} needs {{family}}, or one contract replaces another")
    return families


def _learn_family(settings: Settings, family: str, learner: Learner, fixture: FixtureCheckpoints) -> list[str]:
    """Write the family's contract. Returns a line that says so, and then the details."""
    path = settings.contract_path(family)
    name = display_path(path, Path.cwd())
    existing = read_document(name) if path.exists() else None
    if existing is not None:
        parse_contract(existing, name)
    checkpoints = [
        read_samples(file, display_path(file, Path.cwd())) for file in settings.references_for(family).values()
    ]
    notes = []
    try:
        valid = _configured_checkpoint(settings, family)
        source = display_path(valid, Path.cwd()) if valid else "the fixture's checkpoint"
        valid = valid or fixture.path(family)
    except CheckpointError:
        if not checkpoints:
            raise
        notes.append("the family has no valid checkpoint, so only its references were used")
    else:
        checkpoints.insert(0, read_samples(valid, source))
    learned = learner.learn([sample for _, samples in checkpoints for sample in samples])
    merged = merge(learned.document, existing)
    try:
        contract = parse_contract(merged.document, name)
        for info, samples in checkpoints:
            source = samples[0].source
            check_contract(info, contract)
    except (ContractError, MalformedCheckpoint) as error:
        subject = "cannot be read" if isinstance(error, ContractError) else f"refuses {source}"
        advice = f"\nChange your edits in {name}, or delete the file." if merged.kept or merged.conflicts else ""
        raise CheckpointError(f"the new contract {subject}: {error}{advice}") from None
    is_unchanged = merged.document == existing
    if not is_unchanged:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, rendered(merged.document).encode())
    return [
        f"{'no change to' if is_unchanged else 'wrote'} {name}, with {summary(merged.document)}",
        *(f"learned from {source}" for source in dict.fromkeys(learned.sources)),
        *notes,
        *learned.notes,
        *(f"kept your edit: {place}" for place in merged.kept),
        *(f"conflict: {conflict}" for conflict in merged.conflicts),
    ]


def _configured_checkpoint(settings: Settings, family: str) -> Path | None:
    path = settings.checkpoint_path(family)
    return path if path and os.path.lexists(path) else None
