"""The end of a run, in the process that has seen every report."""

import os
from pathlib import Path

import pytest

from pytest_ckptguard.errors import CkptguardError
from pytest_ckptguard.files import display_path
from pytest_ckptguard.plugin.audit import Audit
from pytest_ckptguard.plugin.ledger import Entry, Ledger
from pytest_ckptguard.plugin.rerun import run_for_commands
from pytest_ckptguard.plugin.state import State
from pytest_ckptguard.plugin.survey import Survey
from pytest_ckptguard.results import Check, Run

_ENDED_IN_ORDER = (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED, pytest.ExitCode.NO_TESTS_COLLECTED)


class Closing:
    def __init__(self, state: State) -> None:
        self.ledger = Ledger()
        self._state = state
        self._run: Run | None = None
        self._written: list[str] = []
        self._notes: list[str] = []

    def close(self, session: pytest.Session, survey: Survey) -> None:
        from pytest_ckptguard.reports.write import write_report

        state, entries = self._state, self.ledger.entries
        is_complete = session.exitstatus in _ENDED_IN_ORDER and not (session.shouldfail or session.shouldstop)
        audit = Audit(state, survey, entries, is_complete)
        problems = list(audit.problems())
        is_recorded = state.updates_baseline and self._update_baseline(entries, audit, problems)
        self._run = self._sum_up(entries, is_complete, is_recorded, problems)
        for file in state.report_files:
            try:
                write_report(self._run, file)
                self._written.append(self._shown(file))
            except CkptguardError as error:
                problems.append(str(error))
                self._run = self._run._replace(problems=[*self._run.problems, str(error)])
        if problems:
            self._fail(session, problems)

    def print_summary(self, terminal: pytest.TerminalReporter) -> None:
        run, lines = self._run, self._notes + ([f"Written: {', '.join(self._written)}"] if self._written else [])
        # The guard's own failure says all that there is to say of it.
        if run and (run.items or run.problems or run.coverage_ran):
            from pytest_ckptguard.reports.terminal import summary_lines

            lines = [*summary_lines(run, terminal.config.get_terminal_writer().fullwidth), *lines]
        if lines:
            terminal.section("ckptguard")
            for line in lines:
                terminal.line(line)

    def _sum_up(self, entries: list[Entry], is_complete: bool, is_recorded: bool, problems: list[str]) -> Run:
        guard, found = self.ledger.guard, [entry.findings for entry in entries if entry.findings]
        cases = [case for findings in found for case in findings.cases]
        in_source = guard.findings if guard else []
        if is_recorded:
            cases = [case._replace(known=case.gap) for case in cases]
            in_source = [each._replace(known=True) for each in in_source] if guard and guard.is_whole else in_source
        run = run_for_commands(self._state)._replace(
            complete=is_complete,
            items=[entry.result for entry in entries],
            guard=in_source,
            cases=cases,
            problems=[*(guard.problems if guard else ()), *problems],
            guard_ran=guard is not None,
        )
        if not self._state.traces_checks:
            return run
        from pytest_ckptguard.verdicts.checks import boundary_checks

        fired = {place for findings in found for place in findings.fired}
        return run._replace(
            coverage_ran=True,
            checks=[Check(*place, place in fired) for place in boundary_checks(self._state.project)],
            undeclared=sorted({place for findings in found for place in findings.undeclared}),
        )

    def _update_baseline(self, entries: list[Entry], audit: Audit, problems: list[str]) -> bool:
        """Changes only what this run has tested."""
        baseline, guard, path = self._state.baseline, self.ledger.guard, self._state.settings.baseline_path
        stale = audit.stale_scopes()
        if not (guard or stale or any(entry.findings for entry in entries)):
            self._notes.append("Nothing was checked, so the baseline is as it was")
            return False
        if guard and guard.is_whole:
            baseline.replace_findings(guard.findings)
        for scope in stale:
            del baseline.gaps[scope]
        for scope, _, findings in entries:
            if findings:
                kept = {
                    case: verdict
                    for case, verdict in baseline.gaps.get(scope, {}).items()
                    if case not in findings.fixed
                }
                baseline.gaps[scope] = {**kept, **findings.added}
        try:
            baseline.write(path)
        except CkptguardError as error:
            problems.append(str(error))
            return False
        self._written.append(self._shown(path))
        return True

    def _fail(self, session: pytest.Session, problems: list[str]) -> None:
        """As a failed test, so that neither the last line nor a JUnit file is green."""
        settings = self._state.settings
        file = display_path(settings.file, session.config.rootpath) if settings.file else "ckptguard"
        for when, text in (("setup", None), ("call", "\n".join(problems)), ("teardown", None)):
            outcome = "failed" if text else "passed"
            report = pytest.TestReport(f"{file}::settings", (file, 0, "settings"), {}, outcome, text, when)  # type: ignore[arg-type]
            session.config.hook.pytest_runtest_logreport(report=report)
        if session.exitstatus in _ENDED_IN_ORDER:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def _shown(self, path: Path) -> str:
        shown = display_path(path, self._state.config.invocation_params.dir)
        return os.path.normpath(path) if shown.startswith("../") else shown
