"""Switch off the options that must not apply twice. A worker gets all of the parent's, for plugins and conftest."""

from argparse import Namespace
from pathlib import Path

# -k and -m stay, since a conftest may read them. The worker lists its items before they apply.
_SELECTION = {
    "lf": False,
    "failedfirst": False,
    "newfirst": False,
    "stepwise": False,
    "stepwise_skip": False,
    "stepwise_reset": False,
    "maxfail": 0,
    "pyargs": False,
    "doctestmodules": False,
    "testmon": False,
    "splits": None,
}
_PROCESSES = {"numprocesses": 0, "dist": "no", "distload": False, "tx": [], "looponfail": False, "forked": False}
_TERMINAL = {"usepdb": False, "trace": False, "pastebin": None}
# pytest's own, then those of well-known plugins.
_FILES = {
    "cacheclear": False,
    "debug": None,
    "xmlpath": None,
    "htmlpath": None,
    "report_log": None,
    "json_report": False,
    "allure_report_dir": None,
    "benchmark_json": None,
    "md_report": False,
    "csv_path": None,
    "ctrf": None,
    "store_durations": False,
}
# The parent calls these with the worker's reports.
REPORTING_HOOKS = (
    "pytest_collectreport",
    "pytest_deselected",
    "pytest_report_collectionfinish",
    "pytest_runtest_logstart",
    "pytest_runtest_logreport",
    "pytest_runtest_logfinish",
    "pytest_warning_recorded",
    "pytest_terminal_summary",
)


def adjust_early(options: Namespace) -> None:
    """Adjust what pytest-cov and the capture read before any conftest is loaded."""
    options.cov_source = []  # the worker measures with the parent's settings instead
    if getattr(options, "capture", None) == "sys":  # a crash would take the output with it
        options.capture = "fd"


def adjust(options: Namespace, scratch: Path) -> None:
    adjust_early(options)
    for name, value in {**_SELECTION, **_PROCESSES, **_TERMINAL, **_FILES}.items():
        if hasattr(options, name):
            setattr(options, name, value)
    options.basetemp = str(scratch / "tmp")
    options.log_file = str(scratch / "log")
