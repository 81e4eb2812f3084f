"""Check the name that a report is to have."""

from collections.abc import Iterable
from pathlib import Path

from pytest_ckptguard.errors import SettingsError
from pytest_ckptguard.reports.write import SUFFIXES, is_report
from pytest_ckptguard.support.outputs import check_output_file


def check_report_file(file: Path, inputs: Iterable[Path], flag: str) -> None:
    """Raise SettingsError unless the suffix names a format, and the report would harm no file of the user's."""
    if file.suffix.lower() not in SUFFIXES:
        raise SettingsError(f"{flag}: {file.name} must end in one of {', '.join(SUFFIXES)}")
    check_output_file(file, "a report", is_report, inputs, flag)
