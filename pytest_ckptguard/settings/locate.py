"""Find the settings file, and read its table."""

import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pytest_ckptguard.errors import SettingsError
from pytest_ckptguard.support.files import decode_text

OWN_FILE = "ckptguard.toml"
PYPROJECT = "pyproject.toml"


def find_settings_file(paths: Iterable[Path], working_folder: Path) -> Path | None:
    """Return the nearest file with settings above ``paths``, else above the working folder."""
    starts = {Path(os.path.abspath(working_folder / path)) for path in paths}
    folders = {start if os.path.isdir(start) else start.parent for start in starts}
    found = sorted({file for folder in folders if (file := _nearest(folder))})
    if len(found) > 1:
        raise SettingsError(
            f"the paths belong to different ckptguard settings ({found[0]} and {found[1]}); run them one at a time"
        )
    return found[0] if found else _nearest(working_folder)


def holds_settings(file: Path) -> bool:
    """Tell whether a ckptguard.toml or pyproject.toml has settings, or seems meant to."""
    try:
        return read_table(file) is not None
    except SettingsError:
        return True


def read_table(file: Path) -> Any:
    """Return the raw settings in ``file``, or None for a pyproject.toml that has none."""
    try:
        data = file.read_bytes()
        if file.name == PYPROJECT and b"ckptguard" not in data.replace(b"\0", b"").lower():
            return None
        document = parse_toml(file, decode_text(data))
    except OSError as error:
        raise SettingsError(f"{file}: cannot be read: {error.strerror}") from None
    except UnicodeError as error:
        raise SettingsError(f"{file}: is not UTF-8 text ({error}); save it as UTF-8") from None
    if file.name != PYPROJECT:
        return document
    tools = document.get("tool")
    tools = tools if isinstance(tools, dict) else {}
    if "ckptguard" not in tools:  # settings under a near miss would be ignored in silence
        near = [f"tool.{name}" for name in tools if "ckptguard" in name.lower()]
        near += [f"{name}.ckptguard" for name in ("tools", "Tool") if "ckptguard" in _keys(document.get(name))]
        if near := near + [name for name in document if "ckptguard" in name.lower()]:
            raise SettingsError(f"{file}: unknown table [{near[0]}]; did you mean [tool.ckptguard]?")
    return tools.get("ckptguard")


def parse_toml(file: Path, text: str) -> dict[str, Any]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib
    try:
        document: dict[str, Any] = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        hint = " (in a path, write / or use 'single quotes')" if "\\" in text else ""
        raise SettingsError(f"{file}: is not valid TOML: {error}{hint}") from None
    return document


def _keys(table: object) -> Iterable[str]:
    return table if isinstance(table, dict) else ()


def _nearest(start: Path) -> Path | None:
    for folder in (start, *start.parents):
        own, pyproject = folder / OWN_FILE, folder / PYPROJECT
        in_pyproject = os.path.isfile(pyproject) and read_table(pyproject) is not None
        if os.path.lexists(own):
            if in_pyproject:
                raise SettingsError(f"{own} and [tool.ckptguard] in {pyproject} both hold settings; keep one")
            return own
        if in_pyproject:
            return pyproject
    return None
