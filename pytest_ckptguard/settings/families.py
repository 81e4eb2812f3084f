"""Find the names of the project's model families."""

import glob
import os
import re
from pathlib import Path

from pytest_ckptguard.errors import SettingsError
from pytest_ckptguard.settings.values import Settings, is_note

_PLACEHOLDER = "{family}"


def family_names(settings: Settings) -> tuple[str, ...] | None:
    """Return the families that the settings name or match, or None if they say nothing about families."""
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
    """Return the names that the first star of ``pattern`` matches."""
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
            is_stray_file = not after and rest == glob.escape(path) and is_note(root / path)
            names.update(() if is_stray_file else [match[1]])
    if not names:
        raise SettingsError(f"`{key}` = {written!r} matches nothing under {root}, so there is no family to test")
    return tuple(sorted(names))


def _as_regex(pattern: str) -> str:
    tokens = re.findall(r"\[.[^\]]*\]|.", pattern, re.DOTALL)
    return "".join(
        ".*" if token == "*" else "." if token == "?" or len(token) > 1 else re.escape(token) for token in tokens
    )
