"""The pytest plugin. Every run in the environment loads this module, so it imports the rest only once it is needed."""

import sys
from collections.abc import Generator
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from pytest_ckptguard.errors import CkptguardError
from pytest_ckptguard.settings.locate import find_settings_file

if TYPE_CHECKING:
    from pytest_ckptguard.formats.checkpoint import Checkpoint
    from pytest_ckptguard.plugin.state import State

MALFORMED = "malformed_checkpoints"
VALID = "valid_variants"
OPTIMIZED_MODE = "optimized_mode"
SOURCE_GUARD = "source_guard"
CHECKPOINT_MARKERS = (MALFORMED, VALID)
WORKER = "ckptguard-worker"

_MARKERS = (
    f"{OPTIMIZED_MODE}: run this test a second time, as <id>[-O], in a python -O process.",
    f"{MALFORMED}(*, groups, fixtures, families, errors, optimized=True): call the test with each malformed "
    "`checkpoint` of each `family`; it must raise a refusal.",
    f"{VALID}(*, families, optimized=True): call the test with each valid form of each family's `checkpoint`; "
    "it must load, with an unchanged result.",
    f"{SOURCE_GUARD}: the test that rejects asserts in ckptguard's boundary.",
)
_SWITCHES = {
    "optimize-all": "give every selected test a twin under python -O",
    "exhaustive": "damage every tensor, not one for each role",
    "update-baseline": "record today's gaps as known",
    "coverage": "report the boundary's checks that no case set off, and asserts that ran during a load outside it",
}
_STARTER = pytest.StashKey["_Starter"]()


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("ckptguard", "checkpoint validation (ckptguard)").addoption
    add(
        "--ckptguard-mode",
        choices=("both", "normal", "optimized"),
        help="both (default): everything; normal: no twins; optimized: only twins and the source guard",
    )
    add("--ckptguard-case", action="append", metavar="PATTERN", help="run only the cases that match; may be repeated")
    add("--ckptguard-keep", metavar="DIR", help="keep each bad case's files under DIR")
    add(
        "--ckptguard-report",
        action="append",
        metavar="FILE",
        help="write a .json, .md or .html report; may be repeated",
    )
    for name, purpose in _SWITCHES.items():
        add(f"--ckptguard-{name}", action="store_true", help=purpose)


@pytest.hookimpl(trylast=True)
def pytest_configure(config: pytest.Config) -> None:
    for marker in _MARKERS:
        config.addinivalue_line("markers", marker)
    if config.getoption("help", False) or config.getoption("version", 0):
        return
    paths = config.args if config.args_source == config.ArgsSource.ARGS else ()
    try:
        file = find_settings_file((Path(path.partition("::")[0]) for path in paths), config.invocation_params.dir)
    except CkptguardError as error:
        raise pytest.UsageError(str(error)) from None
    config.stash[_STARTER] = starter = _Starter(config, file)
    config.pluginmanager.register(starter, "ckptguard-starter")
    has_flag = any(value for name, value in vars(config.option).items() if name.startswith("ckptguard_"))
    is_xdist_controller = config.pluginmanager.has_plugin("dsession") or config.getoption("tx", None)
    if is_xdist_controller:  # it collects nothing, and may get the reports of any kind of test
        starter.start_with_checkpoints()
    elif file or has_flag or config.pluginmanager.has_plugin(WORKER):
        starter.start()


def state_of(config: pytest.Config) -> "State":
    return config.stash[_STARTER].start()


class _Starter:
    """The hooks that look out for a use of the plugin."""

    def __init__(self, config: pytest.Config, settings_file: Path | None) -> None:
        self._config = config
        self._settings_file = settings_file
        self._first_path = list(sys.path)  # before collection has added to it
        self._state: State | None = None

    def start(self) -> "State":
        if self._state is None:
            from pytest_ckptguard.pytest_internals import spare_from_rewriting

            spare_from_rewriting(self._config, "pytest_ckptguard")
            from pytest_ckptguard.plugin.parts import start

            self._state = start(self._config, self._settings_file, self._first_path)
        return self._state

    def start_with_checkpoints(self) -> "State":
        state = self.start()
        from pytest_ckptguard.plugin.parts import add_checkpoint_parts

        add_checkpoint_parts(state)
        return state

    @pytest.hookimpl(tryfirst=True)
    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if any(mark.name in CHECKPOINT_MARKERS for mark in metafunc.definition.iter_markers()):
            from pytest_ckptguard.plugin.checkpoint_items import parametrize

            parametrize(metafunc, self.start_with_checkpoints())

    # The innermost wrapper, so that --lf and selection by node id see the twins.
    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        if not isinstance(collector, pytest.Session | pytest.Directory) and self._is_used_by(report.result):
            from pytest_ckptguard.plugin.twins import with_twins

            report.result = with_twins(report.result, self.start())
        return report

    # Registered when it is, this runs after the reordering by fixtures and before --sw looks at the order.
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        if self._is_used_by(items):
            from pytest_ckptguard.plugin.twins import arrange

            arrange(items, self.start())

    @pytest.hookimpl(wrapper=True, specname="pytest_collection_modifyitems")
    def pytest_collection_modifyitems_again(self, items: list[pytest.Item]) -> Generator[None]:
        yield
        self.pytest_collection_modifyitems(items)  # a conftest may have added markers, or mixed the order

    def _is_used_by(self, nodes: "list[pytest.Item] | list[pytest.Item | pytest.Collector]") -> bool:
        names = (OPTIMIZED_MODE, *CHECKPOINT_MARKERS)
        return self._state is not None or any(
            OPTIMIZED_MODE in getattr(node, "fixturenames", ())
            or any(mark.name in names for mark in node.iter_markers())
            for node in nodes
        )


@pytest.fixture
def optimized_mode(request: pytest.FixtureRequest) -> bool:
    """Gives the test a twin under python -O. True in the twin, False in the original."""
    from pytest_ckptguard.plugin.twins import fixture_value

    return fixture_value(request.node, state_of(request.config))


@pytest.fixture
def valid_checkpoint(request: pytest.FixtureRequest) -> "Path | Checkpoint":
    """The family's valid checkpoint, from the setting `checkpoints`. Override it to return a path or a Checkpoint."""
    from pytest_ckptguard.plugin.families import configured_checkpoint

    return configured_checkpoint(request, state_of(request.config))


@pytest.fixture
def draft_checkpoint(valid_checkpoint: "Path | Checkpoint") -> "Checkpoint":
    """A private copy of the family's valid checkpoint, to edit into a fault."""
    from pytest_ckptguard.plugin.families import draft_of

    return draft_of(valid_checkpoint)
