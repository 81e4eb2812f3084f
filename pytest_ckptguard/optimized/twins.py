"""Twins: the copies of tests that run under ``python -O``."""

from collections.abc import Sequence

import pytest

from pytest_ckptguard.checkpoints.items.item_spec import ORIGINAL, is_twin, spec_of
from pytest_ckptguard.settings.run_config import RunConfig
from pytest_ckptguard.support import pytest_internals
from pytest_ckptguard.support.markers import CHECKPOINT_MARKERS, OPTIMIZED_MODE
from pytest_ckptguard.support.results import NORMAL, OPTIMIZED, TWIN_SUFFIX

Node = pytest.Item | pytest.Collector
TWIN = pytest.StashKey[pytest.Item]()  # on an original
NEVER_TWINNED = pytest.StashKey[bool]()


def with_twins(nodes: Sequence[Node], run: RunConfig, worker_mode: str | None) -> list[Node]:
    """Put a twin after each collected test that wants one. In a -O worker, every test becomes its own twin."""
    found: list[Node] = []
    for node in nodes:
        found.append(node)
        if not isinstance(node, pytest.Item) or is_twin(node):
            continue
        if worker_mode == OPTIMIZED:
            _become_twin(node, node)
        elif worker_mode is None and _wants_twin(node, run):
            found.append(_make_twin(node))
    return found


def arrange(items: list[pytest.Item], run: RunConfig) -> None:
    """Add the twins that are missing, drop what this mode leaves out, and put together what runs in one process."""
    present = {id(item) for item in items}
    kept: list[pytest.Item] = []
    dropped: list[pytest.Item] = []
    for item in items:
        needs_twin = not is_twin(item) and (TWIN in item.stash or _wants_twin(item, run))
        is_replaced = needs_twin and NORMAL not in run.modes
        is_left_out = run.chosen_mode == OPTIMIZED and not is_twin(item) and NEVER_TWINNED not in item.stash
        (dropped if is_replaced or is_left_out else kept).append(item)
        if needs_twin and TWIN not in item.stash:  # it was marked after collection
            kept.append(_make_twin(item))
        elif needs_twin and (is_replaced or run.optimize_all) and id(item.stash[TWIN]) not in present:
            kept += [item.stash[TWIN]] if _is_named_on_the_command_line(item) else []
    if dropped:
        run.config.hook.pytest_deselected(items=dropped)
    # Fixtures are finished at each change of process, since one that holds a lock or a port can exist only once.
    items[:] = sorted(kept, key=lambda item: (is_twin(item), spec_of(item) is not None))


def locate_twin(item: pytest.Item) -> None:
    """Give a twin the location of its original."""
    if is_twin(item):
        file, line, name = item.stash[ORIGINAL].location
        pytest_internals.set_location(item, (file, line, name + TWIN_SUFFIX))


def require_twin(item: pytest.Item, run: RunConfig) -> None:
    """Fail a test that asks for the fixture ``optimized_mode`` and has no twin."""
    if not is_twin(item) and TWIN not in item.stash and _is_optimizing(item, run):
        pytest.fail(
            f"{OPTIMIZED_MODE} was asked for while the test ran, which is too late to give it a twin. "
            f"Make it an argument, or add @pytest.mark.{OPTIMIZED_MODE}",
            pytrace=False,
        )


def can_run_optimized(item: pytest.Item) -> bool:
    """Tell whether the item's own checks are known to survive -O. A doctest's `assert False` would pass."""
    return isinstance(item, pytest.Function)


def _is_optimizing(item: pytest.Item, run: RunConfig) -> bool:
    spec = spec_of(item)
    return OPTIMIZED in run.modes and NEVER_TWINNED not in item.stash and (not spec or spec.optimized)


def _wants_twin(item: pytest.Item, run: RunConfig) -> bool:
    if not _is_optimizing(item, run):
        return False
    if run.optimize_all or any(mark.name in (OPTIMIZED_MODE, *CHECKPOINT_MARKERS) for mark in item.iter_markers()):
        return True
    # A project's own fixture or parameter of that name is none of the plugin's business.
    functions = pytest_internals.fixtures_in_use(item, OPTIMIZED_MODE)
    return any(function.__module__ == "pytest_ckptguard.plugin" for function in functions)


def _make_twin(original: pytest.Item) -> pytest.Item:
    twin = pytest_internals.duplicate(original)
    original.stash[TWIN] = twin
    _become_twin(twin, original)
    return twin


def _become_twin(item: pytest.Item, original: pytest.Item) -> None:
    runs_here = item is original  # in a worker
    pytest_internals.append_to_name(item, TWIN_SUFFIX, runs_here and pytest_internals.is_found_by_name(item))
    item.stash[ORIGINAL] = original


def _is_named_on_the_command_line(item: pytest.Item) -> bool:
    return any(argument.endswith(f"::{item.name}") for argument in item.config.args)
