"""What one checkpoint item is to test. It is the value of the item's parameter ``checkpoint``."""

from typing import NamedTuple

import pytest

from pytest_ckptguard.files import display_path
from pytest_ckptguard.results import TWIN_SUFFIX
from pytest_ckptguard.settings.values import Settings

CHECKPOINT = "checkpoint"
FAMILY = "family"
ErrorName = str | type[BaseException]


class Assignment(NamedTuple):
    family: str
    group: str
    is_fixture: bool  # the group is one of the project's fault fixtures
    errors: tuple[ErrorName, ...]
    optimized: bool
    other_groups: tuple[str, ...]  # of the same marker
    other_fixtures: tuple[str, ...]
    skip: str | None


def assignment_of(item: pytest.Item) -> Assignment | None:
    callspec = getattr(item, "callspec", None)
    value = callspec.params.get(CHECKPOINT) if callspec else None
    return value if isinstance(value, Assignment) else None


def scope_of(item: pytest.Item, assignment: Assignment, settings: Settings, mode: str) -> tuple[str, str, str, str]:
    """The fields of the baseline's ``BaselineKey``."""
    return _function_of(item, assignment, settings), assignment.family, assignment.group, mode


def _function_of(item: pytest.Item, assignment: Assignment, settings: Settings) -> str:
    """The test as the baseline knows it: with the project's own parameters, and without the plugin's."""
    name, _, parameters = item.name.removesuffix(TWIN_SUFFIX).partition("[")
    rest = f"-{parameters[:-1]}-".replace(f"-{id_of(assignment)}-", "-", 1)[1:-1]
    classes = (node.name for node in item.listchain() if isinstance(node, pytest.Class))
    return "::".join([display_path(item.path, settings.root), *classes, f"{name}[{rest}]" if rest else name])


def id_of(assignment: Assignment) -> str:
    return f"{assignment.family}-{assignment.group}".encode("unicode_escape").decode()
