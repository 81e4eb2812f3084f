"""Keep the files that a run writes away from those that it reads."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from pytest_ckptguard.errors import SettingsError
from pytest_ckptguard.settings.run_config import RunConfig
from pytest_ckptguard.support.outputs import check_output_folder, check_place
from pytest_ckptguard.support.results import DEFAULT_FAMILY


def check_outputs(run: RunConfig) -> None:
    """Raise SettingsError if the run would write where it must not, before any test runs."""
    if run.keep_folder:
        check_output_folder(run.keep_folder, _inputs(run), "--ckptguard-keep")
    if run.updates_baseline:
        baseline = run.settings.baseline_path
        check_place(baseline, (path for path in _inputs(run) if path != baseline), "`baseline`")
    for file in run.report_files:
        require_unread(file, _inputs(run))


def require_unread(file: Path, inputs: Iterable[Path]) -> None:
    """Raise SettingsError unless a report may be written to ``file``. ``inputs`` are what the run reads."""
    from pytest_ckptguard.reports.destination import check_report_file

    check_report_file(file, inputs, "--ckptguard-report")


def _inputs(run: RunConfig) -> Iterator[Path]:
    settings = run.settings
    yield settings.baseline_path
    with suppress(SettingsError):  # settings that match nothing fail the tests that need them
        for family in run.families or (DEFAULT_FAMILY,):
            yield settings.contract_path(family)
            yield from filter(None, [settings.checkpoint_path(family)])
            yield from settings.references_for(family).values()
