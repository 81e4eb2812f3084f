"""Gather the results of a run, and end it: the last checks, the baseline, the report files and the summary."""

import os
import pickle
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any

import pytest

from pytest_ckptguard import pytest_internals
from pytest_ckptguard.baseline import Baseline, BaselineKey
from pytest_ckptguard.collection.run_config import RunConfig
from pytest_ckptguard.errors import CkptguardError
from pytest_ckptguard.files import display_path
from pytest_ckptguard.parent.conclusions import run_for_commands
from pytest_ckptguard.parent.records import GuardRecord, ItemRecord, detach
from pytest_ckptguard.parent.stale_settings import CollectedItems, StaleSettingsCheck
from pytest_ckptguard.results import Check, Run

_ENDED_IN_ORDER = (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED, pytest.ExitCode.NO_TESTS_COLLECTED)
_COLLECTED = "ckptguard_collected"  # in what an xdist worker hands to the controller


class ResultCollector:
    """Takes the records off the test reports, in the same way with and without xdist, and makes one Run of them."""

    def __init__(self, run: RunConfig, baseline: Baseline) -> None:
        self._run = run
        self._baseline = baseline
        self._collected = CollectedItems()
        self._collected_in_part: set[Path] = set()
        self._records: dict[str, ItemRecord] = {}  # by node id
        self._guard: GuardRecord | None = None
        self._result: Run | None = None
        self._written: list[str] = []
        self._notes: list[str] = []

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        if not report.passed:
            self._collected_in_part.add(collector.path)
        return report

    @pytest.hookimpl(wrapper=True)
    def pytest_collection_modifyitems(self, config: pytest.Config, items: list[pytest.Item]) -> Generator[None]:
        self._collected = CollectedItems.of(items, self._run, self._collected_in_part)
        if self._run.is_xdist_worker:
            pytest_internals.xdist_output(config)[_COLLECTED] = pickle.dumps(self._collected)
        return (yield)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        output = pytest_internals.xdist_output(node)
        if _COLLECTED in output:
            self._collected = pickle.loads(output[_COLLECTED])

    @pytest.hookimpl(trylast=True)  # in an xdist worker, after the report has been sent on
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        record = detach(report)
        if isinstance(record, GuardRecord):
            self._guard = record
        elif record and not self._run.is_xdist_worker:
            self._records[report.nodeid] = record

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        run = self._run
        is_asked = run.report_files or run.updates_baseline or run.case_patterns or run.traces_checks
        has_baseline = run.settings.file and run.settings.baseline_path.exists()
        if run.is_xdist_worker or run.lists_only or not (self._records or self._guard or is_asked or has_baseline):
            return
        records = sorted(self._records.values(), key=lambda record: (record.key, record.result.test))
        is_complete = session.exitstatus in _ENDED_IN_ORDER and not (session.shouldfail or session.shouldstop)
        check = StaleSettingsCheck(run, self._baseline, self._collected, records, is_complete)
        problems = list(check.problems())
        is_recorded = run.updates_baseline and self._update_baseline(records, check.stale_keys(), problems)
        self._result = self._sum_up(records, is_complete, is_recorded, problems)
        for file in run.report_files:
            from pytest_ckptguard.reports.write import write_report

            try:
                write_report(self._result, file)
                self._written.append(self._shown(file))
            except CkptguardError as error:
                problems.append(str(error))
                self._result = self._result._replace(problems=[*self._result.problems, str(error)])
        if problems:
            self._fail(session, problems)

    # The outermost wrapper: after pytest's list of failures, which may run to thousands of lines.
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> Generator[None]:
        if self._records and self._run.config.getoption("durations", None) is None:
            pytest_internals.forget_silent_phases(terminalreporter, self._records)
        yield
        result, lines = self._result, self._notes + ([f"Written: {', '.join(self._written)}"] if self._written else [])
        # The guard's own failure says all that there is to say of it.
        if result and (result.items or result.problems or result.coverage_ran):
            from pytest_ckptguard.reports.terminal import summary_lines

            lines = [*summary_lines(result, self._run.config.get_terminal_writer().fullwidth), *lines]
        if lines:
            terminalreporter.section("ckptguard")
            for line in lines:
                terminalreporter.line(line)

    def _sum_up(self, records: list[ItemRecord], is_complete: bool, is_recorded: bool, problems: list[str]) -> Run:
        guard, found = self._guard, [record.findings for record in records if record.findings]
        cases = [case for findings in found for case in findings.cases]
        in_source = guard.findings if guard else []
        if is_recorded:
            cases = [case._replace(known=case.gap) for case in cases]
            in_source = [each._replace(known=True) for each in in_source] if guard and guard.is_whole else in_source
        result = run_for_commands(self._run)._replace(
            complete=is_complete,
            items=[record.result for record in records],
            guard=in_source,
            cases=cases,
            problems=[*(guard.problems if guard else ()), *problems],
            guard_ran=guard is not None,
        )
        if not self._run.traces_checks:
            return result
        from pytest_ckptguard.engine.check_coverage import boundary_checks

        fired = {place for findings in found for place in findings.fired}
        return result._replace(
            coverage_ran=True,
            checks=[Check(*place, place in fired) for place in boundary_checks(self._run.project)],
            undeclared=sorted({place for findings in found for place in findings.undeclared}),
        )

    def _update_baseline(self, records: list[ItemRecord], stale: Sequence[BaselineKey], problems: list[str]) -> bool:
        """Write the baseline, changing only what this run has tested. Return whether it was written."""
        baseline, guard, path = self._baseline, self._guard, self._run.settings.baseline_path
        if not (guard or stale or any(record.findings for record in records)):
            self._notes.append("Nothing was checked, so the baseline is as it was")
            return False
        if guard and guard.is_whole:
            baseline.replace_findings(guard.findings)
        for key in stale:
            del baseline.gaps[key]
        for key, _, findings, fixed in records:
            if findings:
                kept = {case: verdict for case, verdict in baseline.gaps.get(key, {}).items() if case not in fixed}
                added = {case.case: case.verdict for case in findings.cases if case.gap and not case.known}
                baseline.gaps[key] = kept | added
        try:
            baseline.write(path)
        except CkptguardError as error:
            problems.append(str(error))
            return False
        self._written.append(self._shown(path))
        return True

    def _fail(self, session: pytest.Session, problems: list[str]) -> None:
        """Report the problems as a failed test, so that neither the last line nor a JUnit file is green."""
        settings = self._run.settings
        file = display_path(settings.file, session.config.rootpath) if settings.file else "ckptguard"
        for when, text in (("setup", None), ("call", "\n".join(problems)), ("teardown", None)):
            outcome = "failed" if text else "passed"
            report = pytest.TestReport(f"{file}::settings", (file, 0, "settings"), {}, outcome, text, when)  # type: ignore[arg-type]
            session.config.hook.pytest_runtest_logreport(report=report)
        if session.exitstatus in _ENDED_IN_ORDER:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def _shown(self, path: Path) -> str:
        shown = display_path(path, self._run.config.invocation_params.dir)
        return os.path.normpath(path) if shown.startswith("../") else shown
