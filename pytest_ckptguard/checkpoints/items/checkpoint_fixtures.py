"""The values of the fixtures ``valid_checkpoint`` and ``draft_checkpoint``."""

import copy
import os
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from pytest_ckptguard.checkpoints.items.item_spec import FAMILY, spec_of
from pytest_ckptguard.errors import HOW_TO_SKIP
from pytest_ckptguard.settings.run_config import RunConfig
from pytest_ckptguard.support.files import display_path
from pytest_ckptguard.support.results import DEFAULT_FAMILY

if TYPE_CHECKING:
    from pytest_ckptguard.formats.checkpoint import Checkpoint


def configured_checkpoint(request: pytest.FixtureRequest, run: RunConfig) -> Path:
    """Return the family's path from the setting `checkpoints`, or fail the test."""
    family = _family_of(request, run)
    path = run.settings.checkpoint_path(family)
    if path is None or not os.path.lexists(path):
        shown = path and display_path(path, run.settings.root)
        cause = f"{shown} does not exist" if shown else "the setting `checkpoints` is not given"
        advice = "Add one, or override the fixture valid_checkpoint"
        if family == DEFAULT_FAMILY:
            pytest.fail(f"there is no valid checkpoint: {cause}. {advice}", pytrace=False)
        pytest.fail(f"the family {family!r} has no valid checkpoint: {cause}. {advice}. {HOW_TO_SKIP}", pytrace=False)
    return path


def draft_of(valid: "Path | Checkpoint") -> "Checkpoint":
    """Make a copy of the valid checkpoint that a fixture may edit."""
    from pytest_ckptguard.formats.checkpoint import Checkpoint

    if not isinstance(valid, Checkpoint):
        return Checkpoint.read(valid)
    draft = copy.copy(valid)
    draft.config, draft.tensors = copy.deepcopy(valid.config), copy.deepcopy(valid.tensors)
    return draft


def _family_of(request: pytest.FixtureRequest, run: RunConfig) -> str:
    if spec := spec_of(request.node):
        return spec.family
    if FAMILY in request.fixturenames:
        return str(request.getfixturevalue(FAMILY))
    families = run.families or (DEFAULT_FAMILY,)
    if len(families) > 1:
        pytest.fail(f"which family's checkpoint? Give the test a parameter or fixture `{FAMILY}`", pytrace=False)
    return families[0]
