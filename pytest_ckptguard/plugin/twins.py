"""Twins: the copies of tests that run under ``python -O``."""

from collections.abc import Sequence

import pytest

from pytest_ckptguard import pytest_internals
from pytest_ckptguard.plugin import CHECKPOINT_MARKERS, OPTIMIZED_MODE, optimized_mode
from pytest_ckptguard.plugin.assignment import assignment_of
from pytest_ckptguard.plugin.state import State
from pytest_ckptguard.results import NORMAL, OPTIMIZED, TWIN_SUFFIX

Node = pytest.Item | pytest.Collector
TWIN = pytest.StashKey[pytest.Item]()  # on an original
ORIGINAL = pytest.StashKey[pytest.Item]()  # on a twin; in a worker, the twin itself
NEVER_TWINNED = pytest.StashKey[bool]()


def is_twin(item: pytest.Item) -> bool:
    return ORIGINAL in item.stash


def mode_of(item: pytest.Item) -> str:
    return OPTIMIZED if is_twin(item) else NORMAL


def with_twins(nodes: Sequence[Node], state: State) -> list[Node]:
    """What a collector found, with each twin after its original. In a -O worker, every test becomes its twin."""
    found: list[Node] = []
    for node in nodes:
        found.append(node)
        if not isinstance(node, pytest.Item) or is_twin(node):
            continue
        if state.worker and state.worker.mode == OPTIMIZED:
            _become_twin(node, node)
        elif not state.worker and _wants_twin(node, state):
            found.append(_make_twin(node))
    return found


def arrange(items: list[pytest.Item], state: State) -> None:
    """Add the twins that are missing, drop what this mode leaves out, and put together what runs in one process."""
    if state.worker:
        return
    present = {id(item) for item in items}
    kept: list[pytest.Item] = []
    dropped: list[pytest.Item] = []
    for item in items:
        needs_twin = not is_twin(item) and (TWIN in item.stash or _wants_twin(item, state))
        is_replaced = needs_twin and NORMAL not in state.modes
        is_left_out = state.chosen_mode == OPTIMIZED and not is_twin(item) and NEVER_TWINNED not in item.stash
        (dropped if is_replaced or is_left_out else kept).append(item)
        if needs_twin and TWIN not in item.stash:  # it was marked after collection
            kept.append(_make_twin(item))
        elif needs_twin and (is_replaced or state.optimize_all) and id(item.stash[TWIN]) not in present:
            kept += [item.stash[TWIN]] if _is_named_on_the_command_line(item) else []
    if dropped:
        state.config.hook.pytest_deselected(items=dropped)
    # Fixtures are finished at each change of process, since one that holds a lock or a port can exist only once.
    items[:] = sorted(kept, key=lambda item: (is_twin(item), assignment_of(item) is not None))


def locate_twin(item: pytest.Item) -> None:
    if is_twin(item):
        file, line, name = item.stash[ORIGINAL].location
        pytest_internals.set_location(item, (file, line, name + TWIN_SUFFIX))


def fixture_value(item: pytest.Item, state: State) -> bool:
    if not is_twin(item) and TWIN not in item.stash and not state.worker and _is_optimizing(item, state):
        pytest.fail(
            f"{OPTIMIZED_MODE} was asked for while the test ran, which is too late to give it a twin. "
            f"Make it an argument, or add @pytest.mark.{OPTIMIZED_MODE}",
            pytrace=False,
        )
    return is_twin(item)


def can_run_optimized(item: pytest.Item) -> bool:
    """Only in Python tests are the asserts known to be kept: a doctest's `assert False` passes under -O."""
    return isinstance(item, pytest.Function)


class TwinSafeguards:
    def __init__(self, state: State) -> None:
        self._state = state

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        if not is_twin(item) or self._state.worker or item.config.getoption("setuponly", False):
            return
        if not can_run_optimized(item):
            pytest.skip(f"not run under python -O, where the checks of a {type(item).__name__} could be removed")
        if not (assignment := assignment_of(item)) or not assignment.skip:
            pytest.fail("another plugin has taken over this twin, so it would not run under python -O", pytrace=False)


def _is_optimizing(item: pytest.Item, state: State) -> bool:
    assignment = assignment_of(item)
    return OPTIMIZED in state.modes and NEVER_TWINNED not in item.stash and (not assignment or assignment.optimized)


def _wants_twin(item: pytest.Item, state: State) -> bool:
    if not _is_optimizing(item, state):
        return False
    if state.optimize_all or any(mark.name in (OPTIMIZED_MODE, *CHECKPOINT_MARKERS) for mark in item.iter_markers()):
        return True
    # A project's own fixture or parameter of that name is none of the plugin's business.
    functions = pytest_internals.fixtures_in_use(item, OPTIMIZED_MODE)
    return optimized_mode.__wrapped__ in functions  # type: ignore[attr-defined]


def _make_twin(original: pytest.Item) -> pytest.Item:
    twin = pytest_internals.duplicate(original)
    original.stash[TWIN] = twin
    _become_twin(twin, original)
    return twin


def _become_twin(item: pytest.Item, original: pytest.Item) -> None:
    pytest_internals.append_to_name(item, TWIN_SUFFIX)
    item.stash[ORIGINAL] = original


def _is_named_on_the_command_line(item: pytest.Item) -> bool:
    return any(argument.endswith(f"::{item.name}") for argument in item.config.args)
