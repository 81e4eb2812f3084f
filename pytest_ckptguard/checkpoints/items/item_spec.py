"""What one checkpoint item is to test, and in which mode."""

from pathlib import Path
from typing import NamedTuple

import pytest

from pytest_ckptguard.support.files import display_path
from pytest_ckptguard.support.pytest_internals import parameters_of
from pytest_ckptguard.support.results import NORMAL, OPTIMIZED, TWIN_SUFFIX

CHECKPOINT = "checkpoint"
FAMILY = "family"
TOKEN_IDS = "token_ids"
UNJUDGED = pytest.StashKey[bool]()  # on an item that has begun, until its cases have their verdicts
ORIGINAL = pytest.StashKey[pytest.Item]()  # on a twin; in a worker, the twin itself
ErrorName = str | type[BaseException]


class CheckpointItemSpec(NamedTuple):
    """One family and group of a marked test. It is the item's parameter ``checkpoint`` until the cases replace it."""

    family: str
    group: str
    is_fixture: bool  # the group is one of the project's fault fixtures
    errors: tuple[ErrorName, ...]
    optimized: bool
    other_groups: tuple[str, ...]  # of the same marker
    other_fixtures: tuple[str, ...]
    skip: str | None
    cases: tuple[str, ...] = ()  # the marker's patterns; empty for every case
    has_token_ids: bool = False  # the test takes them, and returns the model's output
    has_reference: bool = False  # one of the test's groups compares that output with what transformers computes

    @property
    def id(self) -> str:
        return f"{self.family}-{self.group}".replace("##[", "#_[").replace(" ::", " _:")  # CI logs obey these


def spec_of(item: pytest.Item) -> CheckpointItemSpec | None:
    """Return the item's spec, or None if it is no checkpoint item."""
    value = parameters_of(item).get(CHECKPOINT)
    return value if isinstance(value, CheckpointItemSpec) else None


def is_twin(item: pytest.Item) -> bool:
    return ORIGINAL in item.stash


def mode_of(item: pytest.Item) -> str:
    return OPTIMIZED if is_twin(item) else NORMAL


def function_of(item: pytest.Item, spec: CheckpointItemSpec, root: Path) -> str:
    """Name the test as the baseline does: with the project's own parameters, and without the plugin's."""
    name, _, parameters = item.name.removesuffix(TWIN_SUFFIX).partition("[")
    own_id = spec.id.encode("unicode_escape").decode()
    rest = f"-{parameters[:-1]}-".replace(f"-{own_id}-", "-", 1)[1:-1]
    classes = (node.name for node in item.listchain() if isinstance(node, pytest.Class))
    return "::".join([display_path(item.path, root), *classes, f"{name}[{rest}]" if rest else name])
