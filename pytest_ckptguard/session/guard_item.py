"""The source guard as a test: ``<settings file>::source_guard``."""

from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from pytest_ckptguard.errors import CkptguardError
from pytest_ckptguard.guard.project_code import project_code
from pytest_ckptguard.optimized.twins import NEVER_TWINNED
from pytest_ckptguard.session.records import GuardRecord, attach
from pytest_ckptguard.settings.baseline import Baseline
from pytest_ckptguard.settings.run_config import RunConfig
from pytest_ckptguard.support import pytest_internals
from pytest_ckptguard.support.files import display_path
from pytest_ckptguard.support.markers import SOURCE_GUARD
from pytest_ckptguard.support.text import counted, printable

_MAX_LISTED = 15


class GuardItem(pytest.Item):
    """The test that scans the boundary, and fails on a finding that the baseline lacks."""

    def __init__(self, *, run: RunConfig, baseline: Baseline, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._run = run
        self._baseline = baseline
        self.add_marker(SOURCE_GUARD)
        self.stash[NEVER_TWINNED] = True
        self.record: GuardRecord | None = None

    def runtest(self) -> None:
        from pytest_ckptguard.guard.messages import describe_findings
        from pytest_ckptguard.guard.scan import scan_boundary

        scan = scan_boundary(project_code(self._run.settings).boundary)
        # With an entry that matches nothing, the files that it was meant for have not been looked at.
        findings, fixed = self._baseline.compare_findings(scan.findings, lambda _: not scan.problems)
        is_recorded = self._run.updates_baseline and not scan.problems
        problems = [*scan.problems, *(() if is_recorded else fixed)]
        self.record = GuardRecord(findings, problems, is_whole=not scan.problems)
        new = [
            finding for finding in findings if not finding.known and (not is_recorded or finding.rule == "unreadable")
        ]
        if new or problems:
            head = [f"{counted(len(new), 'finding')} in the boundary"] if new else []
            shown = new if self.config.get_verbosity() > 0 else new[:_MAX_LISTED]
            lines = [*head, *map(printable, problems), describe_findings(shown)]
            if len(shown) < len(new):
                lines.append(f"`ckptguard check`, or -v, lists the other {len(new) - len(shown):,} too.")
            raise CkptguardError("\n".join(filter(None, lines)))
        if findings:
            raise pytest.xfail.Exception(counted(len(findings), "known finding"), False)

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException], style: Any = None) -> Any:
        is_message = isinstance(excinfo.value, CkptguardError)
        return str(excinfo.value) if is_message else super().repr_failure(excinfo, style)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.name


class SettingsFile(pytest.File):
    """The settings file as a test file, so that the guard has an id that can be run again."""

    def __init__(self, *, run: RunConfig, baseline: Baseline, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._run = run
        self._baseline = baseline

    def collect(self) -> list[pytest.Item]:
        return [GuardItem.from_parent(self, name=SOURCE_GUARD, run=self._run, baseline=self._baseline)]


class GuardCollection:
    """The hooks that add the guard to a run."""

    def __init__(self, run: RunConfig, baseline: Baseline) -> None:
        self._baseline = baseline
        self._run = run
        self._file = run.settings.file if run.settings.boundary else None

    def pytest_collect_file(self, file_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
        is_ours = self._file and file_path.name == self._file.name and file_path.samefile(self._file)
        return (
            SettingsFile.from_parent(parent, path=file_path, run=self._run, baseline=self._baseline)
            if is_ours
            else None
        )

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self, session: pytest.Session, items: list[pytest.Item]) -> Generator[None]:
        """Add the guard if collection has not come across the settings file, which usually lies outside `testpaths`."""
        if self._file and self._run.names_a_folder and not any(isinstance(item, GuardItem) for item in items):
            nodeid = display_path(self._file, session.config.rootpath)
            file = SettingsFile.from_parent(
                session, path=self._file, nodeid=nodeid, run=self._run, baseline=self._baseline
            )
            items[:0] = list(session.genitems(file)) or file.collect()  # --lf passes over any file above rootdir
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> bool | None:
        """Keep the guard in this process under pytest-forked, which cannot carry its report back."""
        is_forked = isinstance(item, GuardItem) and item.config.getoption("forked", False)
        return pytest_internals.run_here(item, nextitem) if is_forked else None

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if isinstance(item, GuardItem) and report.when == "call" and item.record:
            attach(report, item.record)
        return report
