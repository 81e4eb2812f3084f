"""Gather the results of a run, and end it: the last checks, the baseline, the report files and the summary."""

import os
import pickle
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any

import pytest

from pytest_ckptguard.checkpoints.faults.groups import BOTH_MODES
from pytest_ckptguard.errors import CkptguardError
from pytest_ckptguard.guard.project_code import project_code
from pytest_ckptguard.session import unchecked
from pytest_ckptguard.session.baseline_update import update_baseline
from pytest_ckptguard.session.collected import CollectedItems, CollectionLog
from pytest_ckptguard.session.conclusions import run_for_commands
from pytest_ckptguard.session.modes import ModeComparison
from pytest_ckptguard.session.outputs import require_unread
from pytest_ckptguard.session.records import GuardRecord, ItemRecord, detach
from pytest_ckptguard.session.stale_settings import StaleSettingsCheck
from pytest_ckptguard.settings.baseline import Baseline, BaselineKey
from pytest_ckptguard.settings.run_config import RunConfig
from pytest_ckptguard.support import pytest_internals
from pytest_ckptguard.support.files import display_path
from pytest_ckptguard.support.results import Check, Run
from pytest_ckptguard.support.text import printable
from pytest_ckptguard.support.verdicts import BAD_VERDICTS

# The ends of the ids of the failures that are logged when the run ends, and that have no test of their own.
LATE_FAILURES = ("::settings", f"-{BOTH_MODES}]")
_ENDED_IN_ORDER = (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED, pytest.ExitCode.NO_TESTS_COLLECTED)
_COLLECTED = "ckptguard_collected"  # in what an xdist worker hands to the controller


class ResultCollector:
    """Takes the records off the test reports, in the same way with and without xdist, and makes one Run of them."""

    def __init__(self, run: RunConfig, baseline: Baseline, log: CollectionLog, modes: ModeComparison) -> None:
        self._run = run
        self._baseline = baseline
        self._log = log
        self._modes = modes
        self._collected = CollectedItems()
        self.records: dict[str, ItemRecord] = {}  # by node id
        self._guard: GuardRecord | None = None
        self._result: Run | None = None
        self._written: list[str] = []
        self._notes: list[str] = []

    @pytest.hookimpl(wrapper=True)
    def pytest_collection_modifyitems(self, config: pytest.Config, items: list[pytest.Item]) -> Generator[None]:
        self._collected = self._log.collected(items)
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
            self.records[report.nodeid] = record

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        run = self._run
        if run.is_xdist_worker or run.lists_only:
            return
        records = sorted(self.records.values(), key=lambda record: (record.key, record.result.test))
        is_complete = session.exitstatus in _ENDED_IN_ORDER and not (session.shouldfail or session.shouldstop)
        check = StaleSettingsCheck(run, self._baseline, self._collected, records, is_complete)
        problems = list(check.problems())
        differences = list(self._modes.records(records)) if is_complete else []
        is_recorded = run.updates_baseline and self._update_baseline(
            [*records, *differences], check.stale_keys(), problems
        )
        left_out = [*check.left_out(), *unchecked.weak_spots(records, self._modes.not_compared)]
        self._result = self._sum_up([*records, *differences], is_recorded)._replace(
            complete=is_complete, unchecked=left_out
        )
        self._write_reports(self._result, problems)

        if check.is_whole_run:
            pytest_internals.forget_last_failures(run.config, LATE_FAILURES)
        for record in differences:
            if record.result.outcome == "failed":
                self._fail(session, record.result.test, record.result.reason or "")
        if problems:
            file = display_path(run.settings.file, run.config.rootpath) if run.settings.file else "ckptguard"
            self._fail(session, f"{file}::settings", "\n".join(map(printable, problems)))

    def summary(self) -> list[str]:
        """Return the lines for the terminal, once the run has ended."""
        result, lines = self._result, []
        # The guard's own failure says all that there is to say of it.
        was_cut_short = result and not result.complete and self._collected.keys
        if result and (result.items or result.problems or result.coverage_ran or was_cut_short):
            from pytest_ckptguard.reports.terminal import summary_lines

            lines += summary_lines(result, self._run.config.get_terminal_writer().fullwidth)
        elif result:
            lines += [f"Not checked: {printable(sentence)}" for sentence in result.unchecked]
            if self._run.settings.boundary and not result.guard_ran:
                lines.append("Not checked: the source guard, which is not part of this run")
        if result and self._run.settings.edition is not None:
            lines.append("The setting `edition` has no effect, and can be deleted")
        return [*lines, *self._notes, *([f"Written: {', '.join(self._written)}"] if self._written else [])]

    def _sum_up(self, records: list[ItemRecord], is_recorded: bool) -> Run:
        settings, guard = self._run.settings, self._guard
        found = [record.findings for record in records if record.findings]
        cases = [case for findings in found for case in findings.cases]
        in_source = guard.findings if guard else []
        if is_recorded:
            cases = [case._replace(known=case.gap) for case in cases]
        if is_recorded and guard and guard.is_whole:
            in_source = [each._replace(known=each.rule != "unreadable") for each in in_source]
        result = Run(guard=in_source, problems=guard.problems if guard else (), guard_ran=guard is not None)
        if records or self._run.report_files or self._run.traces_checks or result.problems:
            result = run_for_commands(self._run, result)._replace(
                items=[record.result for record in records],
                cases=cases,
                parts=unchecked.part_results(records),
                verdicts_off=[verdict for verdict in BAD_VERDICTS if verdict not in settings.failing_verdicts],
            )
        if not self._run.traces_checks:
            return result
        from pytest_ckptguard.checkpoints.engine.check_coverage import boundary_checks

        fired = {place for findings in found for place in findings.fired}
        return result._replace(
            coverage_ran=True,
            checks=[Check(*place, place in fired) for place in boundary_checks(project_code(self._run.settings))],
            undeclared=sorted({place for findings in found for place in findings.undeclared}),
            traced_files=sorted({file for findings in found for file in findings.traced_files}),
        )

    def _update_baseline(self, records: list[ItemRecord], stale: Sequence[BaselineKey], problems: list[str]) -> bool:
        """Write the baseline, changing only what this run has tested. Return whether it was written."""
        guard, path = self._guard, self._run.settings.baseline_path
        if not (guard or stale or any(record.findings for record in records)):
            self._notes.append("Nothing was checked, so the baseline is as it was")
            return False
        try:
            update_baseline(path, guard, records, stale)
        except CkptguardError as error:
            problems.append(str(error))
            return False
        self._written.append(self._shown(path))
        return True

    def _write_reports(self, result: Run, problems: list[str]) -> None:
        """Write each report file. A failure to do so is added to ``problems``."""
        sources = {record.findings.source for record in self.records.values() if record.findings}
        for file in self._run.report_files:
            from pytest_ckptguard.reports.write import write_report

            try:
                require_unread(file, filter(None, sources))
                write_report(result._replace(problems=[*result.problems, *problems]), file)
                self._written.append(self._shown(file))
            except CkptguardError as error:
                problems.append(str(error))
        self._result = result._replace(problems=[*result.problems, *problems])

    def _fail(self, session: pytest.Session, nodeid: str, text: str) -> None:
        """Log a failed test, so that neither the last line nor a JUnit file is green."""
        file, _, name = nodeid.partition("::")
        session.testscollected += 1
        for when, failure in (("setup", None), ("call", text), ("teardown", None)):
            outcome = "failed" if failure else "passed"
            report = pytest.TestReport(nodeid, (file, 0, name), {}, outcome, failure, when)  # type: ignore[arg-type]
            session.config.hook.pytest_runtest_logreport(report=report)
        if session.exitstatus in _ENDED_IN_ORDER:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def _shown(self, path: Path) -> str:
        shown = display_path(path, self._run.config.invocation_params.dir)
        return printable(os.path.normpath(path) if shown.startswith("../") else shown)
