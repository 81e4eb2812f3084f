"""A plugin for the runs under test: it writes down each report, so that tests need not parse a terminal."""

import json
import os


def pytest_configure(config):
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(Log(os.environ["OUTCOME_LOG"]))


class Log:
    def __init__(self, path):
        self.path = path

    def pytest_collectreport(self, report):
        self.pytest_runtest_logreport(report)

    def pytest_runtest_logreport(self, report):
        outcome = "xfailed" if report.skipped and hasattr(report, "wasxfail") else report.outcome
        row = [report.nodeid, report.when, outcome, report.longreprtext, hasattr(report, "context")]
        with open(self.path, "a") as file:
            file.write(json.dumps(row) + "\n")
