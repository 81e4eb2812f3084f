"""The project's families, and the valid checkpoint of each."""

import copy
import glob
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from pytest_ckptguard.errors import HOW_TO_SKIP, SettingsError
from pytest_ckptguard.files import display_path
from pytest_ckptguard.plugin.assignment import FAMILY, assignment_of
from pytest_ckptguard.plugin.state import State
from pytest_ckptguard.results import DEFAULT_FAMILY
from pytest_ckptguard.settings.values import Settings

if TYPE_CHECKING:
    from pytest_ckptguard.formats.checkpoint import Checkpoint

_PLACEHOLDER = "{family}"


def families_in(settings: Settings) -> tuple[str, ...] | None:
    if isinstance(settings.families, tuple):
        return settings.families
    if settings.families:
        return _matches(settings.root, "families", settings.families, settings.families)
    if settings.checkpoints and _PLACEHOLDER in settings.checkpoints:
        pattern = "*".join(map(glob.escape, settings.checkpoints.split(_PLACEHOLDER)))
        own = (name for name, family in settings.per_family.items() if family.checkpoints)
        return tuple(sorted({*_matches(settings.root, "checkpoints", settings.checkpoints, pattern), *own}))
    return None


def _matches(root: Path, key: str, written: str, pattern: str) -> tuple[str, ...]:
    """What the first star of ``pattern`` matches."""
    parts = pattern.split("/")
    position = next((index for index, part in enumerate(parts) if re.search(r"(?<!\[)\*", part) and part != "**"), None)
    if position is None:
        raise SettingsError(f"`{key}` = {written!r} has no single * to match a family's name")
    before, _, after = parts[position].partition("*")
    name_in_part = re.compile(f"{_as_regex(before)}(.+?){_as_regex(after)}", re.DOTALL)
    names: set[str] = set()
    for path in glob.glob("/".join(parts[: position + 1]), root_dir=root, recursive=True):
        rest = "/".join([glob.escape(path), *parts[position + 1 :]])
        match = name_in_part.fullmatch(os.path.basename(path))
        if match and not match[1].startswith("__") and glob.glob(rest, root_dir=root, recursive=True):
            is_stray_file = not after and rest == glob.escape(path) and _is_side_file(root / path)
            names.update(() if is_stray_file else [match[1]])
    if not names:
        raise SettingsError(f"`{key}` = {written!r} matches nothing under {root}, so there is no family to test")
    return tuple(sorted(names))


def _as_regex(pattern: str) -> str:
    tokens = re.findall(r"\[.[^\]]*\]|.", pattern, re.DOTALL)
    return "".join(
        ".*" if token == "*" else "." if token == "?" or len(token) > 1 else re.escape(token) for token in tokens
    )


def _is_side_file(path: Path) -> bool:
    return path.is_file() and path.suffix.lower() in (".md", ".rst", ".txt")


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
