"""The source guard as a test: ``<settings file>::source_guard``."""

import json
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from pytest_ckptguard.errors import CkptguardError
from pytest_ckptguard.files import display_path
from pytest_ckptguard.plugin import SOURCE_GUARD, state_of
from pytest_ckptguard.plugin.state import State
from pytest_ckptguard.plugin.twins import NEVER_TWINNED

GUARD_ATTRIBUTE = "ckptguard_guard"  # of the call report


class GuardFailure(Exception):
    pass


class GuardItem(pytest.Item):
    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.add_marker(SOURCE_GUARD)
        self.stash[NEVER_TWINNED] = True
        self.result: str | None = None

    def runtest(self) -> None:
        from pytest_ckptguard.guard.messages import describe_findings
        from pytest_ckptguard.guard.scan import scan_boundary
        from pytest_ckptguard.reports.text import counted

        state = state_of(self.config)
        scan = scan_boundary(state.boundary)
        # With an entry that matches nothing, the files that it was meant for have not been looked at.
        findings, fixed = state.baseline.compare_findings(scan.findings, lambda _: not scan.problems)
        is_recorded = state.updates_baseline and not scan.problems
        problems = [*scan.problems, *(() if is_recorded else fixed)]
        self.result = json.dumps([findings, problems, not scan.problems])
        new = [finding for finding in findings if not finding.known and not is_recorded]
        if new or problems:
            head = [f"{counted(len(new), 'finding')} in the boundary"] if new else []
            raise GuardFailure("\n".join(filter(None, [*head, *problems, describe_findings(new)])))
        if findings:
            raise pytest.xfail.Exception(counted(len(findings), "known finding"), False)

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException], style: Any = None) -> Any:
        is_message = isinstance(excinfo.value, GuardFailure | CkptguardError)
        return str(excinfo.value) if is_message else super().repr_failure(excinfo, style)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.name


class SettingsFile(pytest.File):
    def collect(self) -> list[pytest.Item]:
        return [GuardItem.from_parent(self, name=SOURCE_GUARD)]


class GuardCollection:
    def __init__(self, state: State) -> None:
        self._state = state
        self._file = state.settings.file if state.settings.boundary else None

    def pytest_collect_file(self, file_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
        is_ours = self._file and file_path.name == self._file.name and file_path.samefile(self._file)
        return SettingsFile.from_parent(parent, path=file_path) if is_ours else None

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self, session: pytest.Session, items: list[pytest.Item]) -> Generator[None]:
        """The settings file usually lies outside `testpaths`, so collection has not come across it."""
        if self._file and self._state.covers_folders and not any(isinstance(item, GuardItem) for item in items):
            nodeid = display_path(self._file, session.config.rootpath)
            file = SettingsFile.from_parent(session, path=self._file, nodeid=nodeid)
            items[:0] = list(session.genitems(file)) or file.collect()  # --lf passes over any file above rootdir
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if isinstance(item, GuardItem) and report.when == "call" and item.result:
            setattr(report, GUARD_ATTRIBUTE, item.result)
        return report
