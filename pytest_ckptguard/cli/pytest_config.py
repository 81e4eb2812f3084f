"""Find the file that pytest takes its options from, and add the plugin to ``required_plugins`` there."""

import re
import shlex
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import iniconfig
import tomlkit
from tomlkit.exceptions import TOMLKitError

from pytest_ckptguard.errors import SettingsError
from pytest_ckptguard.settings.locate import PYPROJECT, parse_toml

PLUGIN = "pytest-ckptguard"
KEY = "required_plugins"
_SECTIONS = {  # in pytest's order
    "pytest.toml": ("pytest",),
    ".pytest.toml": ("pytest",),
    "pytest.ini": ("pytest",),
    ".pytest.ini": ("pytest",),
    PYPROJECT: ("tool", "pytest", "ini_options"),
    "tox.ini": ("pytest",),
    "setup.cfg": ("tool:pytest",),
}


class PytestConfig(NamedTuple):
    """A file with pytest's options, and the section that holds them."""

    path: Path
    text: str
    section: tuple[str, ...]

    def values(self, key: str) -> list[str]:
        value = (_section_of(_parse(self.path, self.text), self.section) or {}).get(key, [])
        return [str(entry) for entry in value] if isinstance(value, list) else shlex.split(str(value))

    @property
    def requires_plugin(self) -> bool:
        return any(re.match(rf"{PLUGIN}(?![\w.-])", name) for name in self.values(KEY))

    def with_plugin(self) -> str | None:
        """Return the text with the plugin required, or None where that cannot be done safely."""
        body = self.text.removeprefix("\ufeff")
        try:
            changed = self._in_toml(body) if self.path.suffix == ".toml" else self._in_ini(body)
            changed = re.sub(r"\r?\n", "\r\n", changed) if "\r\n" in body else changed
            result = self._replace(text=self.text.removesuffix(body) + changed)
            return result.text if result.requires_plugin else None  # which also parses it
        except (SettingsError, ValueError, TOMLKitError):
            return None

    def _in_toml(self, text: str) -> str:
        table: Any = tomlkit.parse(text)
        document = table
        for name in self.section:
            table = table.setdefault(name, tomlkit.table(is_super_table=name != self.section[-1]))
        if isinstance(table.get(KEY), str):
            table[KEY] = f"{table[KEY]} {PLUGIN}"
        else:
            table.setdefault(KEY, []).append(PLUGIN)
        return tomlkit.dumps(document)

    def _in_ini(self, text: str) -> str:
        config, section, lines = iniconfig.IniConfig(self.path, data=text), self.section[0], text.split("\n")
        key_line, header_line = config.lineof(section, KEY), config.lineof(section)
        if key_line:
            lines[key_line - 1] = re.sub(r"(?<=[=:])[ \t]*", f" {PLUGIN} ", lines[key_line - 1], count=1).rstrip()
        elif header_line:
            lines.insert(header_line, f"{KEY} = {PLUGIN}")
        else:
            return with_section(text, f"[{section}]\n{KEY} = {PLUGIN}\n")
        return "\n".join(lines)


def find_pytest_config(start: Path) -> PytestConfig | None:
    """Find, as pytest does, the nearest file with pytest's options, else the nearest pyproject.toml."""
    reads_toml = int(version("pytest").partition(".")[0]) >= 9
    fallback = None
    for folder in (start, *start.parents):
        for name, section in _SECTIONS.items():
            path = folder / name
            if not path.is_file() or (name.endswith("pytest.toml") and not reads_toml):
                continue
            text = read_text(path)
            document = _parse(path, text)
            if name == PYPROJECT and reads_toml and set(_section_of(document, section[:2]) or ()) - {section[2]}:
                section = section[:2]
            if "pytest" in name or _section_of(document, section) is not None:
                return PytestConfig(path, text, section)
            if name == PYPROJECT:
                fallback = fallback or PytestConfig(path, text, section)
    return fallback


def read_text(path: Path) -> str:
    """Read a file with its own line ends and byte order mark, so that writing it back changes nothing."""
    try:
        return path.read_bytes().decode()
    except (OSError, UnicodeError) as error:
        raise SettingsError(f"{path}: cannot be read as UTF-8 text: {error}") from None


def with_section(text: str, section: str) -> str:
    """Append a section after a blank line, with the line ends that the text has."""
    gap = "" if not text else "\n" if text.endswith("\n") else "\n\n"
    return text + (gap + section).replace("\n", "\r\n" if "\r\n" in text else "\n")


def _parse(path: Path, text: str) -> dict[str, Any]:
    text = text.removeprefix("\ufeff")
    if path.suffix == ".toml":
        return parse_toml(path, text)
    try:
        return {name: dict(values) for name, values in iniconfig.IniConfig(path, data=text).sections.items()}
    except iniconfig.ParseError as error:
        raise SettingsError(f"pytest cannot read {error}") from None


def _section_of(document: Any, section: tuple[str, ...]) -> dict[str, Any] | None:
    for name in section:
        document = document.get(name) if isinstance(document, dict) else None
    return document if isinstance(document, dict) else None
