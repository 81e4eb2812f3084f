"""The settings and flags of one pytest run."""

import os
import sys
from functools import cached_property
from pathlib import Path

import pytest

from pytest_ckptguard.settings.values import Settings
from pytest_ckptguard.support import pytest_internals
from pytest_ckptguard.support.results import MODES, OPTIMIZED

HOW_STARTED = "ckptguard_how_started"  # told to xdist's workers, which are started in another way


class RunConfig:
    """The project's settings and the command line's flags."""

    def __init__(self, config: pytest.Config, settings_file: Path | None, other_settings_files: set[Path]) -> None:
        self.config = config
        self.other_settings_files = other_settings_files  # below the run's own; collection adds to them
        self.settings = Settings(root=config.rootpath)
        if settings_file:
            from pytest_ckptguard.settings.parse import read_settings

            self.settings = read_settings(settings_file)
        xdist_input = pytest_internals.xdist_input(config)
        self.is_xdist_worker = xdist_input is not None
        as_module = getattr(getattr(sys.modules["__main__"], "__spec__", None), "name", "") == "pytest.__main__"
        seed = os.environ.get("PYTHONHASHSEED", "")
        seed = seed if seed.isdigit() else str(int.from_bytes(os.urandom(3), "big") + 1)
        # ckptguard: allow the plugin must know which mode it was started in
        own = (sys.flags.optimize, as_module, seed)
        self.started_optimized, self.started_as_module, self.hash_seed = (xdist_input or {}).get(HOW_STARTED, own)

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
        self.has_debugger = bool(config.getoption("usepdb", False) or config.getoption("trace", False))
        # How many workers may load at once. Only `ckptguard run` sets it, whose test has no fixture of the user's.
        self.jobs = int(os.environ.get("CKPTGUARD_RUN_JOBS", 0))
        here = config.invocation_params.dir
        self.keep_folder = here / Path(option.ckptguard_keep).expanduser() if option.ckptguard_keep else None
        self.report_files = [here / Path(file).expanduser() for file in option.ckptguard_report or ()]

    @cached_property
    def families(self) -> tuple[str, ...] | None:
        from pytest_ckptguard.settings.families import family_names

        return family_names(self.settings)

    @property
    def names_a_folder(self) -> bool:
        """Whether the run is of the whole suite, or some argument is a folder."""
        is_given = self.config.args_source == self.config.ArgsSource.ARGS
        return not is_given or any(map(self._is_folder, self.config.args))

    @property
    def lists_only(self) -> bool:
        """Whether no test body will run."""
        flags = ("collectonly", "setuponly", "showfixtures", "show_fixtures_per_test", "cacheshow")
        return any(self.config.getoption(flag, False) for flag in flags)

    def _is_folder(self, argument: str) -> bool:
        path = self.config.invocation_params.dir / argument
        if self.config.option.pyargs and not path.exists():
            return hasattr(sys.modules.get(argument), "__path__")
        return "::" not in argument and path.is_dir()
