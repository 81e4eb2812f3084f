"""The project's families, and the valid checkpoint of each."""

import copy
import os
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from pytest_ckptguard.errors import HOW_TO_SKIP
from pytest_ckptguard.files import display_path
from pytest_ckptguard.plugin.assignment import FAMILY, assignment_of
from pytest_ckptguard.plugin.state import State
from pytest_ckptguard.results import DEFAULT_FAMILY

if TYPE_CHECKING:
    from pytest_ckptguard.formats.checkpoint import Checkpoint


def configured_checkpoint(request: pytest.FixtureRequest, state: State) -> Path:
    family = _family_of(request, state)
    path = state.settings.checkpoint_path(family)
    if path is None or not os.path.lexists(path):
        shown = path and display_path(path, state.settings.root)
        cause = f"{shown} does not exist" if shown else "the setting `checkpoints` is not given"
        advice = "Add one, or override the fixture valid_checkpoint"
        if family == DEFAULT_FAMILY:
            pytest.fail(f"there is no valid checkpoint: {cause}. {advice}", pytrace=False)
        pytest.fail(f"the family {family!r} has no valid checkpoint: {cause}. {advice}. {HOW_TO_SKIP}", pytrace=False)
    return path


def draft_of(valid: "Path | Checkpoint") -> "Checkpoint":
    from pytest_ckptguard.formats.checkpoint import Checkpoint

    if not isinstance(valid, Checkpoint):
        return Checkpoint.read(valid)
    draft = copy.copy(valid)
    draft.config, draft.tensors = copy.deepcopy(valid.config), copy.deepcopy(valid.tensors)
    return draft


def _family_of(request: pytest.FixtureRequest, state: State) -> str:
    if assignment := assignment_of(request.node):
        return assignment.family
    if FAMILY in request.fixturenames:
        return str(request.getfixturevalue(FAMILY))
    families = state.families or (DEFAULT_FAMILY,)
    if len(families) > 1:
        pytest.fail(f"which family's checkpoint? Give the test a parameter or fixture `{FAMILY}`", pytrace=False)
    return families[0]
