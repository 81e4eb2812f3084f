"""Find the file that pytest takes its options from, and add the plugin to ``required_plugins`` there.

A change is one insertion into the text. Each possible place is tried, and the one is kept after which the file
parses to the same values but for the new name.
"""

import re
import shlex
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import iniconfig

from pytest_ckptguard.errors import SettingsError
from pytest_ckptguard.settings.locate import PYPROJECT, parse_toml

PLUGIN = "pytest-ckptguard"
KEY = "required_plugins"
_INI_OPTIONS = ("tool", "pytest", "ini_options")
_SECTIONS = {  # in pytest's order
    "pytest.toml": ("pytest",),
    ".pytest.toml": ("pytest",),
    "pytest.ini": ("pytest",),
    ".pytest.ini": ("pytest",),
    PYPROJECT: _INI_OPTIONS,
    "tox.ini": ("pytest",),
    "setup.cfg": ("tool:pytest",),
}


class PytestConfig(NamedTuple):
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
        """The new text; None where no insertion does the job."""
        wanted = [*self.values(KEY), PLUGIN]
        for position, addition in self._insertions():
            changed = self._replace(text=inserted(self.text, position, addition))
            try:
                if sorted(changed.values(KEY)) == sorted(wanted) and changed._other_values() == self._other_values():
                    return changed.text
            except (SettingsError, ValueError):
                continue
        return None

    def _other_values(self) -> dict[str, Any]:
        document = table = _parse(self.path, self.text)
        for name in self.section:
            table = table.setdefault(name, {})
        table.pop(KEY, None)
        return document

    def _insertions(self) -> Iterator[tuple[int, str]]:
        is_toml = self.path.suffix == ".toml"
        for match in re.finditer(rf"""{KEY}["']?[ \t]*[=:][ \t]*""", self.text):
            rest = self.text[match.end() :]
            if not is_toml and (margin := re.match(r"\r?\n([ \t]+)\S", rest)):
                yield match.end(), f"\n{margin[1]}{PLUGIN}"
            elif not is_toml:
                yield match.end(), f"{PLUGIN} "
            elif margin := re.match(r"\[\r?\n([ \t]*)[\"']", rest):
                yield match.end() + 1, f'\n{margin[1]}"{PLUGIN}",'
            elif rest.startswith("["):
                yield match.end() + 1, f'"{PLUGIN}"' + ("" if rest.startswith("[]") else ", ")
            elif quote := re.match("\"\"\"|'''|\"|'", rest):
                yield match.end() + quote.end(), f"{PLUGIN} "
        value = f'["{PLUGIN}"]' if is_toml else PLUGIN
        keys = [".".join((*self.section[start:], KEY)) for start in range(len(self.section), -1, -1)]
        for header in re.finditer(r"\[[^\r\n]*pytest[^\r\n]*", self.text):
            if re.sub(r"""[\s"']""", "", header[0]).startswith(f"[{'.'.join(self.section)}]"):
                yield header.end(), f"\n{KEY} = {value}"
        yield len(self.text), separator(self.text) + f"[{'.'.join(self.section)}]\n{KEY} = {value}\n"
        if is_toml:  # dotted keys, or an inline table
            for line in re.finditer(r"(?m)^(?=[^\r\n]*(?:pytest|ini_options))", self.text):
                yield from ((line.end(), f"{key} = {value}\n") for key in keys)
            yield from ((brace.end(), f" {KEY} = {value},") for brace in re.finditer(r"=[ \t]*\{", self.text))


def find_pytest_config(start: Path) -> PytestConfig | None:
    """As pytest does: the nearest file with pytest's options, else the nearest pyproject.toml."""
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
    """With its own line ends and byte order mark, so that writing it back changes nothing."""
    try:
        return path.read_bytes().decode()
    except (OSError, UnicodeError) as error:
        raise SettingsError(f"{path}: cannot be read as UTF-8 text: {error}") from None


def inserted(text: str, position: int, addition: str) -> str:
    return text[:position] + addition.replace("\n", "\r\n" if "\r\n" in text else "\n") + text[position:]


def separator(text: str) -> str:
    """What must follow ``text`` before a new table."""
    return "" if not text else "\n" if text.endswith("\n") else "\n\n"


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
