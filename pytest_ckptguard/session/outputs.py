"""Keep the files that a run writes away from those that it reads."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from pytest_ckptguard.errors import SettingsError
from pytest_ckptguard.settings.run_config import RunConfig
from pytest_ckptguard.support.results import DEFAULT_FAMILY


def check_outputs(run: RunConfig) -> None:
    """Raise SettingsError for a report or a folder to keep cases in that cannot be used, before any test runs."""
    if run.keep_folder and run.keep_folder.exists() and not run.keep_folder.is_dir():
        raise SettingsError(f"--ckptguard-keep: {run.keep_folder} is not a folder")
    if run.keep_folder:
        require_unread(run.keep_folder, _inputs(run), "--ckptguard-keep")
    for file in run.report_files:
        from pytest_ckptguard.reports.write import SUFFIXES

        if file.suffix.lower() not in SUFFIXES:
            raise SettingsError(f"--ckptguard-report: {file.name} must end in one of {', '.join(SUFFIXES)}")
        require_unread(file, _inputs(run))


def require_unread(output: Path, inputs: Iterable[Path], flag: str = "--ckptguard-report") -> None:
    """Raise SettingsError if ``output`` is one of the files, or lies in one of the folders, that the run reads."""
    # Both spellings, since a checkpoint's file may be a link that leads out of its folder.
    spellings = (Path(os.path.realpath(output)), Path(os.path.realpath(output.parent), output.name))
    for path in inputs:
        real = Path(os.path.realpath(path))
        is_same = output.exists() and path.exists() and output.samefile(path)
        if is_same or any(spelling.is_relative_to(real) for spelling in spellings):
            raise SettingsError(f"{flag}: {output} would be written over or into {path}, which the run reads")


def _inputs(run: RunConfig) -> Iterator[Path]:
    settings = run.settings
    yield settings.baseline_path
    with suppress(SettingsError):  # settings that match nothing fail the tests that need them
        for family in run.families or (DEFAULT_FAMILY,):
            yield settings.contract_path(family)
            yield from filter(None, [settings.checkpoint_path(family)])
            yield from settings.references_for(family).values()
