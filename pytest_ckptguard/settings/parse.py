"""Turn the raw TOML table into ``Settings``, or name the key that is wrong."""

import builtins
import posixpath
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any

from pytest_ckptguard.errors import SettingsError
from pytest_ckptguard.settings.locate import find_settings_file, read_table
from pytest_ckptguard.settings.values import FamilySettings, Settings
from pytest_ckptguard.support.verdicts import BAD_VERDICTS, OPTIONAL_VERDICTS

Parser = Callable[[str, Any], Any]


def load_settings(paths: Iterable[Path], working_folder: Path) -> Settings:
    """Read the settings that govern ``paths``, or give the defaults where there is no file."""
    file = find_settings_file(paths, working_folder)
    return read_settings(file) if file else Settings(root=working_folder)


def read_settings(file: Path) -> Settings:
    table = read_table(file)
    try:
        if isinstance(table, dict) and "tool" in table:
            raise SettingsError("unknown key 'tool': here the keys go at the top level, with no [tool.ckptguard]")
        settings = Settings(root=file.parent, file=file, **_fields("", table, KEYS))
        if settings.exclude and not settings.boundary:
            raise SettingsError("'exclude' is set, but there is no 'boundary' to take it from")
    except SettingsError as error:
        raise SettingsError(f"{file}: {error}") from None
    return settings


def closest(word: str, choices: Iterable[str]) -> str:
    """Return the end of a message about an unknown name, which suggests a known one."""
    import difflib

    matches = difflib.get_close_matches(word, list(choices), n=1, cutoff=0)
    return f"; did you mean {matches[0]!r}?" if matches else ""


def _fields(where: str, table: Any, parsers: Mapping[str, Parser]) -> dict[str, Any]:
    prefix = f"{where}." if where else ""
    fields: dict[str, Any] = {}
    for written, value in _table(where or "tool.ckptguard", table).items():
        key = written.replace("_", "-")
        if key not in parsers:
            raise SettingsError(f"unknown key {prefix + written!r}{closest(key.lower(), parsers)}")
        field = key.replace("-", "_")
        if field in fields:
            raise SettingsError(f"{prefix + key!r} is given twice, once as {field!r}")
        fields[field] = parsers[key](prefix + written, value)
    return fields


def _wrong(key: str, expected: str, value: Any) -> SettingsError:
    return SettingsError(f"{key!r} must be {expected}, not {value!r}")


def _table(key: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise _wrong(key, "a table", value)
    return value


def _text(key: str, value: Any) -> str:
    if not isinstance(value, str) or not value.strip() or "\0" in value:
        raise _wrong(key, "a string that is not empty", value)
    return value.strip()


def _texts(key: str, value: Any) -> tuple[str, ...]:
    values = [value] if isinstance(value, str) else value
    if not isinstance(values, list) or not all(isinstance(entry, str) for entry in values):
        raise _wrong(key, "a string or a list of strings", value)
    return tuple(dict.fromkeys(_text(key, entry) for entry in values))


def _some_texts(key: str, value: Any) -> tuple[str, ...]:
    if value == []:
        raise _wrong(key, "a list with at least one entry", value)
    return _texts(key, value)


def _path(key: str, value: Any) -> str:
    text = _text(key, value)
    if any(character in text for character in "\b\t\n\f\r"):
        raise SettingsError(f"{key!r} has a control character in {text!r}; in a path, write / or use 'single quotes'")
    return text.replace("\\", "/")


def _paths(key: str, value: Any) -> tuple[str, ...]:
    return tuple(_path(key, entry) for entry in _texts(key, value))


def _some_paths(key: str, value: Any) -> tuple[str, ...]:
    return _paths(key, list(_some_texts(key, value)))


def _template(key: str, value: Any) -> str:
    path = posixpath.normpath(_path(key, value))
    if "{" in path.replace("{family}", ""):
        raise _wrong(key, "a path whose only placeholder is {family}", value)
    return path


def _templates(key: str, value: Any) -> tuple[str, ...]:
    return tuple(_template(key, entry) for entry in _some_texts(key, value))


def _switch(key: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise _wrong(key, "true or false, without quotes", value)
    return value


def _families(key: str, value: Any) -> tuple[str, ...] | str:
    names = _some_texts(key, value)
    if not any("*" in name for name in names):
        return names
    if len(names) > 1:
        raise _wrong(key, "a list of names or one glob", value)
    return posixpath.normpath(_path(key, names[0]))


def _errors(key: str, value: Any) -> tuple[str, ...]:
    names = _some_texts(key, value)
    for name in names:
        builtin = getattr(builtins, name, None)
        is_builtin = isinstance(builtin, type) and issubclass(builtin, BaseException)
        if not is_builtin and not ("." in name and all(part.isidentifier() for part in name.split("."))):
            raise _wrong(key, "built-in exceptions or dotted names such as 'zoo.errors.BadCheckpoint'", name)
    return names


def _function(key: str, value: Any) -> str:
    module, _, function = (part.strip() for part in _text(key, value).partition(":"))
    if module.endswith(".py") or not all(name.isidentifier() for name in f"{module}.{function}".split(".")):
        raise _wrong(key, "MODULE:FUNCTION, such as 'zoo.models:build'", value)
    return f"{module}:{function}"


def _verdicts(key: str, value: Any) -> tuple[str, ...]:
    verdicts = _texts(key, value)
    allowed = (*BAD_VERDICTS, *OPTIONAL_VERDICTS)
    for verdict in verdicts:
        if verdict not in allowed:
            raise SettingsError(
                f"{key!r} has {verdict!r}, which is no verdict that can fail{closest(verdict, allowed)}"
            )
    return verdicts


def _reason(key: str, value: Any) -> str:
    if not isinstance(value, str) or not value.strip():
        raise _wrong(key, "a reason in words", value)
    return value.strip()


def _ignore(key: str, value: Any) -> Mapping[str, str]:
    return MappingProxyType({case: _reason(f"{key}.{case}", reason) for case, reason in _table(key, value).items()})


def _positive(key: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < float("inf"):
        raise _wrong(key, "a number above zero", value)
    return value


def _per_family(key: str, value: Any) -> Mapping[str, FamilySettings]:
    tables = _table(key, value).items()
    return MappingProxyType(
        {name: FamilySettings(**_fields(f"{key}.{name}", table, FAMILY_KEYS)) for name, table in tables}
    )


FAMILY_KEYS: Mapping[str, Parser] = {
    "errors": _errors,
    "ignore": _ignore,
    "checkpoints": _template,
    "skip": _reason,
    "parts": _some_paths,
    "references": _templates,
    "builder": _function,
}
KEYS: Mapping[str, Parser] = {
    "boundary": _some_paths,
    "exclude": _paths,
    "families": _families,
    "checkpoints": _template,
    "errors": _errors,
    "fail-on": _verdicts,
    "ignore": _ignore,
    "timeout": _positive,
    "memory-limit": _positive,
    "size-limit": _positive,
    "baseline": _path,
    "per-family": _per_family,
    "edition": lambda key, value: value,
    "extend-fail-on": _verdicts,
    "strict-errors": _switch,
    "keep-asserts": _paths,
    "parts": _some_paths,
    "references": _templates,
    "contracts": _template,
    "builder": _function,
}
