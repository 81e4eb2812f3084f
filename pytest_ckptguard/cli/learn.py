"""``ckptguard learn`` writes a contract for each family."""

import argparse
import multiprocessing
import os
import shlex
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from pytest_ckptguard.errors import CheckpointError, CkptguardError, SettingsError
from pytest_ckptguard.learn.contract_file import Outcome, Task, write_contract
from pytest_ckptguard.learn.from_fixture import FixtureCheckpoints
from pytest_ckptguard.settings.families import family_names
from pytest_ckptguard.settings.parse import load_settings
from pytest_ckptguard.settings.values import Settings
from pytest_ckptguard.support.capacity import default_jobs
from pytest_ckptguard.support.files import display_path
from pytest_ckptguard.support.outputs import check_output_file
from pytest_ckptguard.support.processes import end_with_parent
from pytest_ckptguard.support.results import DEFAULT_FAMILY
from pytest_ckptguard.support.text import counted, printable, printable_block

_FAMILIES_FOR_A_JOB = 3  # for fewer, importing transformers once more takes longer than it saves
_BYTES_FOR_A_JOB = 1 << 30
_LOST = Outcome("no contract was written", ["a process that was learning has died; run again with --jobs 1"])
_Submit = Callable[[Task], Callable[[], Outcome]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("families", nargs="*", metavar="FAMILY", help="default: every family that is not skipped")
    parser.add_argument("--accept", action="store_true", help="turn the proposals of the contracts into rules")
    parser.add_argument("--no-transformers", action="store_true", help="ask neither transformers nor diffusers")
    parser.add_argument(
        "--jobs", type=int, metavar="N", help="families at a time; default: as many as the cores and the memory allow"
    )


def run(options: argparse.Namespace) -> int:
    if options.jobs is not None and options.jobs < 1:
        raise SettingsError(f"--jobs must be at least 1, not {options.jobs}")
    settings = load_settings([], Path.cwd())
    families = _chosen_families(settings, options.families)
    worthwhile = 1 if options.no_transformers or options.accept else len(families) // _FAMILIES_FOR_A_JOB
    jobs = options.jobs or min(default_jobs(_BYTES_FOR_A_JOB), worthwhile)
    outcomes: dict[str, Outcome] = {}
    with tempfile.TemporaryDirectory(prefix="ckptguard-") as scratch, _workers(min(jobs, len(families))) as submit:
        unset = [family for family in families if not _configured_checkpoint(settings, family)]
        fixture = FixtureCheckpoints(settings.root, unset, Path(scratch))
        started = {family: _start(settings, family, options, fixture, submit) for family in families}
        for number, family in enumerate(families, start=1):
            print(f"[{number}/{len(families)}] {printable(family)}", end="", flush=True)
            outcome = outcomes[family] = started[family]()
            print(f": {printable(outcome.result)} ({outcome.seconds:.0f} s)")
            for detail in outcome.details:
                print(printable_block(detail), flush=True)
    failed = [family for family in families if not outcomes[family].is_written]
    proposing = [family for family in families if outcomes[family].has_proposals]
    if failed:
        print(f"{counted(len(failed), 'family', 'families')} got no contract: {printable(', '.join(failed))}")
    if proposing:
        print('What stands under "proposed" is a guess, and refuses nothing. Review it, and turn it into rules with:')
        print(f"    ckptguard learn --accept {printable(shlex.join(proposing))}")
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


def _start(
    settings: Settings, family: str, options: argparse.Namespace, fixture: FixtureCheckpoints, submit: _Submit
) -> Callable[[], Outcome]:
    """Find the family's checkpoints, and hand it to a worker. Returns the function that waits for the outcome."""
    notes = []
    try:
        references = settings.references_for(family).values()
        checkpoints = [(file, display_path(file, Path.cwd())) for file in references]
        valid = _configured_checkpoint(settings, family)
        try:
            source = display_path(valid, Path.cwd()) if valid else "the fixture's checkpoint"
            checkpoints.insert(0, (valid or fixture.path(family), source))
        except CheckpointError:
            if not checkpoints:
                raise
            notes.append("the family has no valid checkpoint, so only its references were used")
        contract = settings.contract_path(family)
        # A file that is no contract is refused when it is read, with the place of the fault.
        check_output_file(contract, "a contract", lambda _: True, [path for path, _ in checkpoints])
    except (CkptguardError, OSError) as error:
        return partial(Outcome, "no contract was written", [str(error)])
    builder = settings.builder_for(family)
    task = Task(contract, checkpoints, settings.root, builder, not options.no_transformers, options.accept)

    try:
        wait = submit(task)
    except BrokenExecutor:
        return lambda: _LOST

    def outcome() -> Outcome:
        try:
            done = wait()
        except BrokenExecutor:
            return _LOST
        return done._replace(details=[*notes, *done.details])

    return outcome


@contextmanager
def _workers(jobs: int) -> Iterator[_Submit]:
    """Yield a function that starts a task. With one job, the task runs in this process once it is waited for."""
    if jobs <= 1:
        yield lambda task: partial(write_contract, task)
        return
    pool = ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), initializer=end_with_parent)
    try:
        yield lambda task: pool.submit(write_contract, task).result
    finally:
        pool.shutdown(cancel_futures=True)


def _configured_checkpoint(settings: Settings, family: str) -> Path | None:
    path = settings.checkpoint_path(family)
    return path if path and os.path.lexists(path) else None
