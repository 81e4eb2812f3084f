"""The lines that run during loads, for ``--ckptguard-coverage``."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from coverage import Coverage
from coverage.exceptions import CoverageWarning

from pytest_ckptguard.faults.case import Case
from pytest_ckptguard.faults.groups import VALID_GROUP
from pytest_ckptguard.worker import line_coverage


class LoadTrace:
    """For one item."""

    def __init__(self, with_installed_code: bool) -> None:
        # coverage.py pauses a measurement while another runs, so this one is given the lines afterwards.
        self._outer = line_coverage.current()
        branch = bool(self._outer and self._outer.get_option("run:branch"))
        include = ["*"] if with_installed_code else None
        self._malformed, self._valid = (
            Coverage(data_file=None, config_file=False, include=include, branch=branch) for _ in range(2)
        )

    @contextmanager
    def during(self, case: Case | None) -> Iterator[None]:
        measurement = self._malformed if case and case.group != VALID_GROUP else self._valid
        with _quietly():
            measurement.start()
        try:
            yield
        finally:
            measurement.stop()

    def finish(self) -> tuple[dict[str, set[int]], dict[str, set[int]]]:
        """By file: the lines that ran in malformed cases, and those that ran in any load."""
        malformed, everything = self._lines(self._malformed), self._lines(self._valid)
        for file, lines in malformed.items():
            everything.setdefault(file, set()).update(lines)
        return malformed, everything

    def _lines(self, measurement: Coverage) -> dict[str, set[int]]:
        with _quietly():
            data = measurement.get_data()
        try:
            if self._outer:
                line_coverage.add(self._outer, data)
            return {file: set(data.lines(file) or ()) for file in data.measured_files()}
        finally:
            data.close(force=True)


@contextmanager
def _quietly() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", CoverageWarning)
        yield
