"""Say at the start of a run which mode it leaves untested."""

from typing import Any

import pytest

from pytest_ckptguard.files import display_path
from pytest_ckptguard.plugin.state import STARTED_OPTIMIZED, State
from pytest_ckptguard.results import MODES, NORMAL


class Announcements:
    def __init__(self, state: State) -> None:
        self._state = state
        self._has_warned = False

    def pytest_report_header(self, config: pytest.Config) -> list[str]:
        file = self._state.settings.file
        lines = [f"ckptguard: settings in {display_path(file, config.rootpath)}"] if file else []
        return lines + self._warning()

    def pytest_report_collectionfinish(self) -> list[str]:
        """For a quiet run, and for one in which only collection showed that the plugin is used."""
        return self._warning()

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput[STARTED_OPTIMIZED] = self._state.started_optimized

    def _warning(self) -> list[str]:
        state = self._state
        if self._has_warned or state.modes == MODES:
            return []
        self._has_warned = True
        if state.started_optimized:
            return ["ckptguard: under python -O marked tests run once, as twins; the normal mode is untested"]
        return [f"ckptguard: the {'optimized' if state.modes == (NORMAL,) else 'normal'} mode is untested in this run"]
