"""What the plugin's parts share in one process: the settings, the flags, and what follows from them."""

import sys
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from pytest_ckptguard.errors import SettingsError
from pytest_ckptguard.plugin import WORKER
from pytest_ckptguard.results import MODES, NORMAL, OPTIMIZED
from pytest_ckptguard.settings.values import Settings

if TYPE_CHECKING:
    from pytest_ckptguard.baseline import Baseline
    from pytest_ckptguard.guard.boundary import Boundary
    from pytest_ckptguard.verdicts.project_code import ProjectCode
    from pytest_ckptguard.worker.child_session import ChildSession

STARTED_OPTIMIZED = "ckptguard_started_optimized"  # in xdist's workerinput: its processes do not inherit -O


class State:
    def __init__(self, config: pytest.Config, settings_file: Path | None, first_path: list[str]) -> None:
        self.config = config
        self.first_path = first_path
        self.settings = Settings(root=config.rootpath)
        if settings_file:
            from pytest_ckptguard.settings.parse import read_settings

            self.settings = read_settings(settings_file)
        self.worker: ChildSession | None = config.pluginmanager.get_plugin(WORKER)
        self.is_xdist_worker = hasattr(config, "workerinput")
        # ckptguard: allow the plugin must know which mode it was started in
        self.started_optimized = bool(sys.flags.optimize or getattr(config, "workerinput", {}).get(STARTED_OPTIMIZED))

        option = config.option
        self.chosen_mode: str = option.ckptguard_mode or "both"
        self.modes: tuple[str, ...] = (self.chosen_mode,) if self.chosen_mode in MODES else MODES
        if self.started_optimized:
            self.modes = (OPTIMIZED,)
        self.optimize_all: bool = option.ckptguard_optimize_all
        self.case_patterns: list[str] = option.ckptguard_case or []
        self.exhaustive: bool = option.ckptguard_exhaustive
        self.updates_baseline: bool = option.ckptguard_update_baseline
        self.traces_checks: bool = option.ckptguard_coverage
        here = config.invocation_params.dir
        self.keep_folder = here / Path(option.ckptguard_keep).expanduser() if option.ckptguard_keep else None
        self.report_files = [here / Path(file).expanduser() for file in option.ckptguard_report or ()]

    @cached_property
    def boundary(self) -> "Boundary":
        from pytest_ckptguard.guard.boundary import Boundary

        return Boundary.resolve(self.settings)

    @cached_property
    def baseline(self) -> "Baseline":
        from pytest_ckptguard.baseline import Baseline

        return Baseline.read(self.settings.baseline_path)

    @cached_property
    def project(self) -> "ProjectCode":
        from pytest_ckptguard.verdicts.project_code import ProjectCode

        return ProjectCode(self.settings.root, self.boundary)

    @cached_property
    def families(self) -> tuple[str, ...] | None:
        """None where the settings do not say."""
        from pytest_ckptguard.settings.families import family_names

        return family_names(self.settings)

    @property
    def covers_folders(self) -> bool:
        """The command line names no single file or test."""
        here = self.config.invocation_params.dir
        is_given = self.config.args_source == self.config.ArgsSource.ARGS
        return not is_given or all(
            _is_folder(here, argument, self.config.option.pyargs) for argument in self.config.args
        )

    @property
    def lists_only(self) -> bool:
        """No test body will run."""
        flags = ("collectonly", "setuponly", "showfixtures", "show_fixtures_per_test", "cacheshow")
        return any(self.config.getoption(flag, False) for flag in flags)

    def check_usage(self) -> None:
        """Raises now what would otherwise come to light after the tests have run."""
        if self.started_optimized and self.chosen_mode == NORMAL:
            raise SettingsError("--ckptguard-mode=normal needs a Python started without -O or PYTHONOPTIMIZE")
        if self.traces_checks and NORMAL not in self.modes:
            raise SettingsError("--ckptguard-coverage needs the normal mode: under python -O no assert runs")
        if self.keep_folder and self.keep_folder.exists() and not self.keep_folder.is_dir():
            raise SettingsError(f"--ckptguard-keep: {self.keep_folder} is not a folder")
        if self.report_files:
            from pytest_ckptguard.reports.write import SUFFIXES

            for file in self.report_files:
                if file.suffix.lower() not in SUFFIXES:
                    raise SettingsError(f"--ckptguard-report: {file.name} must end in one of {', '.join(SUFFIXES)}")
        if self.settings.baseline_path.exists():
            _ = self.baseline


def _is_folder(here: Path, argument: str, may_be_package: bool) -> bool:
    path = here / argument
    if may_be_package and not path.exists() and "::" not in argument:
        return hasattr(sys.modules.get(argument), "__path__")
    return "::" not in argument and path.is_dir()
