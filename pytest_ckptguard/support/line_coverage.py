"""Make the lines that run in a worker count in the parent's coverage.py measurement, whoever started that."""

import os
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from coverage import Coverage, CoverageData

# With these, coverage.py would start a second measurement in the worker, writing beside the parent's data.
START_VARIABLES = ("COVERAGE_PROCESS_START", "COVERAGE_PROCESS_CONFIG")
_WHAT_TO_MEASURE = ("source", "source_pkgs", "source_dirs", "include", "omit", "cover_pylib")
_HOW_TO_MEASURE = ("branch", "concurrency", "core", "plugins", "relative_files", "timid")


def current() -> "Coverage | None":
    """Return the measurement that is running in this process, without importing coverage.py."""
    coverage = sys.modules.get("coverage")
    measurement: Coverage | None = coverage.Coverage.current() if coverage and hasattr(coverage, "Coverage") else None
    return measurement


def options_of(measurement: "Coverage") -> dict[str, Any]:
    """Return the options with which a worker measures the same lines."""
    return {f"run:{name}": measurement.get_option(f"run:{name}") for name in (*_WHAT_TO_MEASURE, *_HOW_TO_MEASURE)}


class WorkerMeasurement:
    """Measures a worker's lines into a folder, from which the parent merges them."""

    def __init__(self, options: Mapping[str, Any], folder: Path) -> None:
        import coverage

        folder.mkdir()
        self._coverage = coverage.Coverage(data_file=folder / "data", data_suffix=True)
        quiet = ["no-data-collected", "module-not-imported", "module-not-measured"]
        for name, value in {**options, "run:disable_warnings": quiet, "run:patch": []}.items():
            self._coverage.set_option(name, value)
        self._coverage.start()
        self._started = time.process_time()
        self._seconds_saving = 0.0

    def save(self) -> None:
        """Save the lines so far, so that a crash does not lose them, unless saving has become a tenth of the work."""
        now = time.process_time()
        if self._seconds_saving < 1 + (now - self._started) / 10:
            self._coverage.save()
            self._seconds_saving += time.process_time() - now

    def stop(self) -> None:
        self._coverage.stop()
        self._coverage.save()


def merge(measurement: "Coverage", folder: Path) -> None:
    """Add what a worker has measured to the parent's measurement."""
    from coverage import CoverageData, CoverageException

    for file in folder.glob("data*"):
        data = CoverageData(os.fspath(file))
        try:
            data.read()
            _add(measurement, data, {file: file for file in data.measured_files()})
        except CoverageException:  # left half written by a kill; lost lines can only lower the figure
            continue
        finally:
            data.erase()


def add_measured(measurement: "Coverage", data: "CoverageData") -> None:
    """Add the lines of ``data`` in those files that ``measurement`` covers."""
    traced = data.measured_files()
    files = {name: os.path.realpath(name) for name in measurement.get_data().measured_files()}
    _add(measurement, data, {name: file for name, file in files.items() if file in traced})


def _add(measurement: "Coverage", data: "CoverageData", files: dict[str, str]) -> None:
    # `update` would leave the data's hash as it was, and under xdist it may then be dropped as a duplicate.
    if not files:
        return
    target = measurement.get_data()
    if data.has_arcs():
        target.add_arcs({name: data.arcs(file) or [] for name, file in files.items()})
    else:
        target.add_lines({name: data.lines(file) or [] for name, file in files.items()})
    target.add_file_tracers({name: tracer for name, file in files.items() if (tracer := data.file_tracer(file))})
