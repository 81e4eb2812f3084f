"""Start the plugin: read the settings, check the flags, and register the parts that this process needs."""

from pathlib import Path

import pytest

from pytest_ckptguard.errors import CkptguardError
from pytest_ckptguard.plugin.checkpoint_setup import CheckpointSafeguards
from pytest_ckptguard.plugin.state import State
from pytest_ckptguard.plugin.twins import TwinSafeguards


def start(config: pytest.Config, settings_file: Path | None, first_path: list[str]) -> State:
    try:
        state = State(config, settings_file, first_path)
        parts = [TwinSafeguards(state), CheckpointSafeguards(), *(() if state.worker else _parents_parts(state))]
    except CkptguardError as error:
        raise pytest.UsageError(str(error)) from None
    _register(config, parts)
    return state


def add_checkpoint_parts(state: State) -> None:
    """Their hooks run for every test, so a run that has only twins does without them."""
    from pytest_ckptguard.plugin.checkpoint_calls import CheckpointCalls
    from pytest_ckptguard.plugin.item_reports import ItemReports

    _register(state.config, [CheckpointCalls(state), *(() if state.worker else [ItemReports(state)])])


def _register(config: pytest.Config, parts: list[object]) -> None:
    for part in parts:
        if not config.pluginmanager.has_plugin(name := f"ckptguard-{type(part).__name__}"):
            config.pluginmanager.register(part, name)


def _parents_parts(state: State) -> list[object]:
    from pytest_ckptguard.plugin.announcements import Announcements
    from pytest_ckptguard.plugin.dispatch import Dispatch
    from pytest_ckptguard.plugin.guard_item import GuardCollection
    from pytest_ckptguard.plugin.recorder import Recorder

    state.check_usage()
    return [Announcements(state), Dispatch(state), GuardCollection(state), Recorder(state)]
