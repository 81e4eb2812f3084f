"""Listing the folders of a checkpoint, each once, and reading their JSON files."""

import os
import posixpath
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from . import configs, names
from .errors import MalformedCheckpoint
from .files import unreadable
from .findings import Findings

DEPTH_LIMIT = 8


@dataclass
class Folder:
    """The entries of one folder, by their paths from the root."""

    name: str
    files: list[str] = field(default_factory=list)
    folders: list[str] = field(default_factory=list)
    faults: dict[str, MalformedCheckpoint] = field(default_factory=dict)  # of its configs and vocabularies
    modules: dict[str, bool] = field(default_factory=dict)  # by listed folder, whether the module has weights
    config: dict[str, Any] = field(default_factory=dict)  # its config.json, if that could be read

    def path(self, entry: str) -> str:
        return posixpath.join(self.name, entry)


class Tree:
    """The folders below ``root`` that have been listed so far."""

    def __init__(self, root: Path, findings: Findings) -> None:
        self.root = root
        self.findings = findings
        self.files: list[str] = []
        self.main_folders: set[str] = set()
        self.has_unread_part = False  # a main folder, which may hold the weights
        self._entered = {os.path.realpath(root)}

    def __len__(self) -> int:
        return len(self.files) + len(self._entered)

    def enter(self, name: str, is_main: bool, is_named: bool = False) -> Folder | None:
        """List a subfolder. None if it cannot be read, or is a link to one that has been and no index names it."""
        if is_main:
            self.main_folders.add(name)
        real = os.path.realpath(self.root / name)
        leads_up = Path(os.path.realpath((self.root / name).parent)).is_relative_to(real)
        if leads_up or (real in self._entered and not is_named):
            return None
        if name.count("/") >= DEPTH_LIMIT:
            self.skip(name, f"it lies past the limit of {DEPTH_LIMIT} levels of folders", is_main)
            return None
        self._entered.add(real)
        try:
            return self.listed(name)
        except MalformedCheckpoint as error:
            self.skip(name, str(error), is_main)
            return None

    def skip(self, folder: str, reason: str, is_main: bool) -> None:
        """List a whole folder as unchecked."""
        self.findings.note(folder, reason, is_main=is_main)
        self.has_unread_part |= is_main

    def listed(self, name: str) -> Folder:
        """List a folder, and read its configs and vocabularies."""
        folder = Folder(name)
        try:
            entries = sorted(os.listdir(self.root / name))
            for entry in entries:
                if not names.is_ignored(entry):
                    path = folder.path(entry)
                    (folder.folders if self._is_folder(path, entry) else folder.files).append(path)
        except OSError as error:
            raise unreadable(name or os.fspath(self.root), error) from None
        self.files += folder.files
        for file in folder.files:
            if file.endswith(".json"):
                try:
                    self._read_json(folder, file)
                except MalformedCheckpoint as error:
                    folder.faults[file] = error
        folder.config = self.findings.info.configs.get(folder.path(names.MODEL_CONFIG), {})
        return folder

    def _is_folder(self, path: str, entry: str) -> bool:
        if not os.path.isdir(os.path.join(self.root, path)):
            return False
        # A container's mount of a file that does not exist leaves an empty folder in its place.
        is_file_name = (
            entry in names.CONFIGS | names.VOCABULARIES or names.holds_weights(entry) or names.header_of(entry)
        )
        return not is_file_name or bool(os.listdir(self.root / path))

    def _read_json(self, folder: Folder, name: str) -> None:
        base, findings = posixpath.basename(name), self.findings
        if base in names.CONFIGS:
            findings.info.configs[name] = configs.read_config(self.root, name, findings.strict)
        elif base in names.VOCABULARIES:
            configs.check_vocabulary(self.root, name)
            findings.note(name, "a vocabulary is checked only for signs of a failed download")
        elif base == names.MODULE_LIST:
            folder.modules = configs.module_folders(self.root, name, findings.strict)
            findings.explained.add(name)
        elif "config" in base:
            with suppress(MalformedCheckpoint):  # it may be any program's, with comments for example
                findings.info.configs[name] = configs.read_config(self.root, name, strict=False)
        if name in findings.info.configs:
            findings.explained.add(name)
