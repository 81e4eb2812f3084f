"""The settings, as frozen typed values."""

from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

from pytest_ckptguard.results import BAD_VERDICTS


class FamilySettings(NamedTuple):
    """One table under ``per-family``."""

    errors: tuple[str, ...] | None = None
    ignore: Mapping[str, str] = MappingProxyType({})
    checkpoints: str | None = None
    skip: str | None = None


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
