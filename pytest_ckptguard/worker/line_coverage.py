"""Make the lines that run in a worker count in the parent's coverage.py measurement, whoever started that."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from coverage import Coverage, CoverageData

# With these, coverage.py would start a second measurement in the worker, writing beside the parent's data.
START_VARIABLES = ("COVERAGE_PROCESS_START", "COVERAGE_PROCESS_CONFIG")


def current() -> "Coverage | None":
    coverage = sys.modules.get("coverage")
    measurement: Coverage | None = coverage.Coverage.current() if coverage and hasattr(coverage, "Coverage") else None
    return measurement


def start(settings: str, folder: Path) -> "Coverage":
    """In the worker, with the parent's serialized settings."""
    import coverage
    from coverage.control import CONFIG_DATA_PREFIX

    folder.mkdir()
    measurement = coverage.Coverage(config_file=CONFIG_DATA_PREFIX + settings)
    # Serialized settings win over the constructor's arguments.
    measurement.set_option("run:data_file", os.fspath(folder / "data"))
    measurement.set_option("run:parallel", True)
    measurement.set_option("run:disable_warnings", ["no-data-collected", "module-not-imported", "module-not-measured"])
    measurement.start()
    return measurement


def flush(measurement: "Coverage") -> None:
    """Put the lines so far where a crash leaves them. ``save`` would also search the source folders each time."""
    if measurement._collector:
        measurement._collector.flush_data()


def merge(measurement: "Coverage", folder: Path) -> None:
    """In the parent."""
    from coverage import CoverageData
    from coverage.exceptions import DataError

    for file in folder.glob("data*"):
        data = CoverageData(os.fspath(file))
        try:
            data.read()
            _add(measurement, data, {file: file for file in data.measured_files()})
        except DataError:  # left half written by a kill; lost lines can only lower the figure
            continue
        finally:
            data.close()


def add(measurement: "Coverage", data: "CoverageData") -> None:
    """Add the files of ``data`` that ``measurement`` would have traced, had it not been paused."""
    files = {
        measurement._file_mapper(file): file
        for file in data.measured_files()
        if measurement._inorout and measurement._inorout.should_trace(file).trace
    }
    _add(measurement, data, files)


def _add(measurement: "Coverage", data: "CoverageData", files: dict[str, str]) -> None:
    """Not ``update``, which leaves the data's hash as it was: under xdist it may then be dropped as a duplicate."""
    if not files:
        return
    target = measurement.get_data()
    if data.has_arcs():
        target.add_arcs({name: data.arcs(file) or [] for name, file in files.items()})
    else:
        target.add_lines({name: data.lines(file) or [] for name, file in files.items()})
    target.add_file_tracers({name: tracer for name, file in files.items() if (tracer := data.file_tracer(file))})
