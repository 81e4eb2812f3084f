"""The pytest plugin. Every run in the environment loads this module, so it imports the rest only once it is needed."""

import os
import sys
from collections.abc import Generator
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from pytest_ckptguard.support.markers import CHECKPOINT_MARKERS, MALFORMED, OPTIMIZED_MODE, SOURCE_GUARD, VALID

if TYPE_CHECKING:
    from pytest_ckptguard.formats.checkpoint import Checkpoint
    from pytest_ckptguard.settings.run_config import RunConfig

_WORKER = "ckptguard-worker"
_SETTINGS_FILES = ("ckptguard.toml", "pyproject.toml")

_MARKERS = (
    f"{OPTIMIZED_MODE}: run this test a second time, as <id>[-O], in a python -O process.",
    f"{MALFORMED}(*, groups, cases, fixtures, families, errors, optimized=True): call the test with each malformed "
    "`checkpoint` of each `family`; it must raise a refusal.",
    f"{VALID}(*, groups, cases, families, optimized=True): call the test with each valid form of each family's "
    "`checkpoint`; it must load, with an unchanged result.",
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
    file = _find_settings(config)
    config.stash[_STARTER] = starter = _Starter(config, file)
    config.pluginmanager.register(starter, "ckptguard-starter")
    has_flag = any(value for name, value in vars(config.option).items() if name.startswith("ckptguard_"))
    is_xdist_controller = config.pluginmanager.has_plugin("dsession") or config.getoption("tx", None)
    if file or has_flag or starter.worker or is_xdist_controller:  # the last collects nothing, and gets every report
        starter.start()


def _find_settings(config: pytest.Config) -> Path | None:
    here = config.invocation_params.dir
    arguments = config.args if config.args_source == config.ArgsSource.ARGS else ()
    names = (argument if os.path.isfile(argument) else argument.partition("::")[0] for argument in arguments)
    paths = [Path(os.path.abspath(here / name)) for name in names]
    folders = {folder for start in (here, *paths) for folder in (start, *start.parents)}
    if not any(_may_hold_settings(os.path.join(folder, name)) for folder in folders for name in _SETTINGS_FILES):
        return None
    from pytest_ckptguard.errors import CkptguardError
    from pytest_ckptguard.settings.locate import find_settings_file

    try:
        return find_settings_file(paths, here)
    except CkptguardError as error:
        raise pytest.UsageError(str(error)) from None


def _may_hold_settings(file: str) -> bool:
    """Rule out most files at less cost than that of importing the code which reads settings."""
    try:
        return os.path.lexists(file) and (
            not file.endswith("pyproject.toml") or b"ckptguard" in Path(file).read_bytes().replace(b"\0", b"").lower()
        )
    except OSError:
        return True


class _Starter:
    """The hooks that look out for a use of the plugin, and then start the rest of it."""

    def __init__(self, config: pytest.Config, settings_file: Path | None) -> None:
        self.worker = config.pluginmanager.get_plugin(_WORKER)
        self._config = config
        self._settings_file = settings_file
        self._first_path = list(sys.path)  # before collection has added to it
        self._other_settings: set[Path] = set()
        self._run: RunConfig | None = None

    def start(self) -> "RunConfig":
        """Read the settings and register the hooks that this process needs, unless that is done already."""
        if self._run is None:
            from pytest_ckptguard.support.pytest_internals import spare_from_rewriting

            spare_from_rewriting(self._config, "pytest_ckptguard")
            from pytest_ckptguard.errors import CkptguardError
            from pytest_ckptguard.optimized.safeguards import Safeguards
            from pytest_ckptguard.settings.run_config import RunConfig

            try:
                self._run = RunConfig(self._config, self._settings_file, self._other_settings)
                self._config.pluginmanager.register(Safeguards(self._run, bool(self.worker)), "ckptguard-safeguards")
                if not self.worker:
                    from pytest_ckptguard.session.startup import start_parent

                    self._conclusions = start_parent(self._run, self._first_path)
            except CkptguardError as error:
                raise pytest.UsageError(str(error)) from None
        return self._run

    def _add_checkpoint_hooks(self, run: "RunConfig") -> None:
        """Register the hooks of checkpoint items. They run for every test, so a run of twins does without them."""
        plugins = self._config.pluginmanager
        if not self.worker and not plugins.is_registered(self._conclusions):
            plugins.register(self._conclusions, "ckptguard-conclusions")
        if (self.worker or run.has_debugger) and not plugins.has_plugin("ckptguard-runner"):
            from pytest_ckptguard.checkpoints.items.checkpoint_runner import CheckpointItemRunner

            plugins.register(CheckpointItemRunner(run, self.worker or self._conclusions), "ckptguard-runner")

    @pytest.hookimpl(tryfirst=True)
    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if any(mark.name in CHECKPOINT_MARKERS for mark in metafunc.definition.iter_markers()):
            run = self.start()
            self._add_checkpoint_hooks(run)
            from pytest_ckptguard.checkpoints.items.checkpoint_items import parametrize

            parametrize(metafunc, run)

    def pytest_collect_file(self, file_path: Path) -> None:
        """Note the settings files below this run's own, which it must not leave out in silence."""
        if file_path.name not in _SETTINGS_FILES or self.worker or not _may_hold_settings(str(file_path)):
            return
        from pytest_ckptguard.settings.locate import holds_settings

        is_own_or_above = self._settings_file and file_path.parent in self._settings_file.parents
        if not is_own_or_above and holds_settings(file_path):
            self._other_settings.add(file_path)
            self.start()

    # The innermost wrapper, so that --lf and selection by node id see the twins.
    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        if report.skipped and not self.worker and _has_checkpoint_tests(collector):
            self.start()
            from pytest_ckptguard.optimized.safeguards import fail_skipped_tests

            fail_skipped_tests(collector, report)
        if not isinstance(collector, pytest.Session | pytest.Directory) and self._is_used_by(report.result):
            from pytest_ckptguard.optimized.twins import with_twins

            report.result = with_twins(report.result, self.start(), self.worker.mode if self.worker else None)
        return report

    # Registered when it is, this runs after the reordering by fixtures and before --sw looks at the order.
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        if self._is_used_by(items) and not self.worker:
            run = self.start()
            from pytest_ckptguard.optimized.twins import arrange

            arrange(items, run)
            if run.case_patterns:
                from pytest_ckptguard.checkpoints.items.checkpoint_items import deselect_other_groups

                deselect_other_groups(items, run)

    @pytest.hookimpl(wrapper=True, specname="pytest_collection_modifyitems")
    def pytest_collection_modifyitems_again(self, items: list[pytest.Item]) -> Generator[None]:
        yield
        self.pytest_collection_modifyitems(items)  # a conftest may have added markers, or mixed the order

    def _is_used_by(self, nodes: "list[pytest.Item] | list[pytest.Item | pytest.Collector]") -> bool:
        names = (OPTIMIZED_MODE, *CHECKPOINT_MARKERS)
        return self._run is not None or any(
            OPTIMIZED_MODE in getattr(node, "fixturenames", ())
            or any(mark.name in names for mark in node.iter_markers())
            for node in nodes
        )


def _has_checkpoint_tests(collector: pytest.Collector) -> bool:
    """Tell from the source whether a module, or a folder whose conftest.py skipped, uses a checkpoint marker."""
    import re

    marker = re.compile(rf"^[^#\n]*\bmark\.({'|'.join(CHECKPOINT_MARKERS)})\b".encode(), re.MULTILINE)
    files = collector.path.rglob("*.py") if collector.path.is_dir() else [collector.path]
    return any(marker.search(file.read_bytes()) for file in files if file.is_file())


@pytest.fixture
def optimized_mode(request: pytest.FixtureRequest) -> bool:
    """Gives the test a twin under python -O. True in the twin, False in the original."""
    from pytest_ckptguard.checkpoints.items.item_spec import is_twin
    from pytest_ckptguard.optimized.twins import require_twin

    starter = request.config.stash[_STARTER]
    if not starter.worker:
        require_twin(request.node, starter.start())
    return is_twin(request.node)


@pytest.fixture
def valid_checkpoint(request: pytest.FixtureRequest) -> "Path | Checkpoint":
    """The family's valid checkpoint, from the setting `checkpoints`. Override it to return a path or a Checkpoint."""
    from pytest_ckptguard.checkpoints.items.checkpoint_fixtures import configured_checkpoint

    return configured_checkpoint(request, request.config.stash[_STARTER].start())


@pytest.fixture
def draft_checkpoint(valid_checkpoint: "Path | Checkpoint") -> "Checkpoint":
    """A private copy of the family's valid checkpoint, to edit into a fault."""
    from pytest_ckptguard.checkpoints.items.checkpoint_fixtures import draft_of

    return draft_of(valid_checkpoint)
