"""The settings, as frozen typed values."""

import glob
from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

from pytest_ckptguard.errors import SettingsError
from pytest_ckptguard.support.verdicts import BAD_VERDICTS


class FamilySettings(NamedTuple):
    """One table under ``per-family``."""

    errors: tuple[str, ...] | None = None
    ignore: Mapping[str, str] = MappingProxyType({})
    checkpoints: str | None = None
    skip: str | None = None
    parts: tuple[str, ...] | None = None
    references: tuple[str, ...] | None = None
    builder: str | None = None


class Settings(NamedTuple):
    """The project's settings, each with its default."""

    root: Path  # the settings file's folder; with no file, the working folder
    file: Path | None = None
    boundary: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    families: tuple[str, ...] | str | None = None  # names, or a glob
    checkpoints: str | None = None
    errors: tuple[str, ...] = ("ValueError",)
    fail_on: tuple[str, ...] = BAD_VERDICTS
    ignore: Mapping[str, str] = MappingProxyType({})
    timeout: float = 60
    memory_limit: float = 4096
    size_limit: float = 1024
    baseline: str = "ckptguard-baseline.json"
    per_family: Mapping[str, FamilySettings] = MappingProxyType({})
    edition: object = None  # stored settings may have this key, which has no effect
    extend_fail_on: tuple[str, ...] = ()
    strict_errors: bool = False
    keep_asserts: tuple[str, ...] = ()
    parts: tuple[str, ...] = ()
    references: tuple[str, ...] = ()
    contracts: str = "contracts/{family}.json"
    builder: str | None = None

    @property
    def failing_verdicts(self) -> tuple[str, ...]:
        return (*self.fail_on, *self.extend_fail_on)

    @property
    def baseline_path(self) -> Path:
        return self.root / self.baseline

    def family(self, name: str) -> FamilySettings:
        return self.per_family.get(name, FamilySettings())

    def checkpoint_path(self, family: str) -> Path | None:
        template = self.family(family).checkpoints or self.checkpoints
        return self.root / template.replace("{family}", family) if template else None

    def errors_for(self, family: str) -> tuple[str, ...]:
        return self.family(family).errors or self.errors

    def ignore_for(self, family: str) -> Mapping[str, str]:
        return {**self.ignore, **self.family(family).ignore}

    def parts_for(self, family: str) -> tuple[str, ...]:
        return self.family(family).parts or self.parts

    def builder_for(self, family: str) -> str | None:
        return self.family(family).builder or self.builder

    def contract_path(self, family: str) -> Path:
        return self.root / self.contracts.replace("{family}", family)

    def references_for(self, family: str) -> dict[str, Path]:
        """Find the family's references. Each is named by its file or folder, without the ``.json`` of a snapshot."""
        paths = {
            self.root / match
            for pattern in self.family(family).references or self.references
            for match in glob.glob(pattern.replace("{family}", glob.escape(family)), root_dir=self.root, recursive=True)
        }
        found: dict[str, Path] = {}
        for path in sorted(paths):
            if is_note(path):
                continue
            name = path.name.removesuffix(".json")
            if name in found:
                raise SettingsError(f"the references {found[name]} and {path} are both called {name!r}; rename one")
            found[name] = path
        return found


def is_note(path: Path) -> bool:
    """Tell whether this is a text for people, such as a README among checkpoints."""
    return path.is_file() and path.suffix.lower() in (".md", ".rst", ".txt")
