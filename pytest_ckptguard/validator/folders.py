"""Walking a checkpoint's folder: which subfolders a loader reads, and which of the configs it needs.

A main folder is one that a loader reads: the root, a pipeline's component, a module of sentence-transformers, or any
subfolder of a main folder that has no weights of its own. Every other folder holds spares, whose faults are only noted.
"""

import os
import posixpath
import re
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from . import configs, contents, ftw, names
from .choice import Choice
from .errors import MalformedCheckpoint, shown
from .files import HEAD_SIZE, LFS_SIGNATURE, file_size, is_text
from .findings import Findings
from .info import OTHER, Weights
from .names import Preference
from .sets import FolderSets
from .sharded import WeightSet
from .tree import Folder, Tree
from .weights import read_file

# Past this, spare folders are not read: a data set beside a model must not hold up its loading.
FILE_LIMIT = 20_000
_MEDIA = re.compile(rb"\x89PNG|\xff\xd8\xff|GIF8|RIFF|%PDF|OggS|ID3|SQLite format|....ftyp", re.DOTALL)
_SINGLE_FILE_PREFIX = "model.diffusion_model."  # of a whole pipeline in one file
_ABSENT_COMPONENT = f"{names.PIPELINE_INDEX} names it, and it is absent; a caller may supply it"


def read_folder(root: Path, findings: Findings) -> None:
    """Check the folder and its subfolders, and list each file that was not checked."""
    _Walk(root, findings).read()


@dataclass
class _Found:
    """What a main folder and the main folders below it hold."""

    main: list[Weights] = field(default_factory=list)
    unknown: list[str] = field(default_factory=list)  # files that hold the weights if no other file does
    configs_alone: list[str] = field(default_factory=list)  # configs of models that have no weights

    def add(self, other: "_Found") -> None:
        self.main += other.main
        self.unknown += other.unknown
        self.configs_alone += other.configs_alone


class _Walk:
    """One reading of a folder and its subfolders."""

    def __init__(self, root: Path, findings: Findings) -> None:
        self.root = root
        self.findings = findings
        self.tree = Tree(root, findings)
        self._spares: deque[str] = deque()

    def read(self) -> None:
        top = self.tree.listed("")
        found = self._read_main(top)
        if not self._has_weights(found, top.config) and not self.tree.has_unread_part:
            usual = f"model.safetensors, pytorch_model.bin, model.gguf or {ftw.INDEX_NAME}"
            held = shown(self.tree.files[:20]) if self.tree.files else "no file"
            raise MalformedCheckpoint(
                f"{self.root} has no file of weights that is a model, such as {usual}; it holds {held}", is_absent=True
            )
        limit = len(self.tree) + FILE_LIMIT
        while self._spares:  # shallow folders first
            name = self._spares.popleft()
            if len(self.tree) > limit:
                self.findings.note(name, f"it is a spare folder past the limit of {FILE_LIMIT:,} files")
            elif folder := self.tree.enter(name, is_main=False):
                self._read_spare(folder)
        for name in self.tree.files:
            if name not in self.findings.explained:
                self.findings.note(name, "its name is not that of a config or of weights")
        info = self.findings.info
        info.weights = dict(sorted(info.weights.items(), key=lambda item: not item[1].is_main))

    def _sets_in(self, folder: Folder) -> FolderSets:
        sets = FolderSets(self.root, self.findings)
        sets.read(folder.files)
        return sets

    def _read_spare(self, folder: Folder) -> None:
        self._sets_in(folder).report(main=[])
        for name, error in folder.faults.items():
            self.findings.tolerate(name, error, "a loader need not read it")
        self._spares += folder.folders

    def _read_main(self, folder: Folder, outer: dict[str, Any] | None = None) -> _Found:
        """Read a main folder. ``outer`` is the config of the folder above it, if that has no weights."""
        sets, config = self._sets_in(folder), folder.config or outer or {}
        choice = Choice(sets, config, folder.path(names.ADAPTER_CONFIG) in folder.files)
        classes = configs.component_classes(self.findings.info.configs.get(folder.path(names.PIPELINE_INDEX), {}))
        components = {folder.path(key): name for key, name in classes.items()}
        if any(component in folder.folders for component in components):
            own, found = self._read_pipeline(folder, components, sets)
            if not own and not found.main:
                own = choice.main()
        else:
            own, found = self._read_model(folder, choice, config)
            if own and not configs.describes_model(folder.config):  # such a file may be only a part of the pipeline
                for name in components:
                    self.findings.note(name, _ABSENT_COMPONENT, is_main=True)
        self._judge_configs(folder, [each.weights for each in own], found.main)
        self._match_adapter(folder, sets, own)
        sets.report(own)
        found.main[:0] = [each.weights for each in own]
        self._read_modules(folder, found)
        self._spares += [name for name in folder.folders if name not in self.tree.main_folders]
        return found

    def _match_adapter(self, folder: Folder, sets: FolderSets, own: list[WeightSet]) -> None:
        """Note an adapter's config without its weights, and its weights without the config."""
        config = folder.path(names.ADAPTER_CONFIG)
        if config in folder.files:
            has_adapter = any(contents.is_adapter(each.weights) for each in sets.whole) or (own and not folder.config)
            if not has_adapter:
                self.findings.note(config, "the adapter that it describes is absent", is_main=not own)
        elif own and all(contents.is_named_adapter(each.weights) for each in own):
            own[0].doubts.append(f"it is named as an adapter, and {names.ADAPTER_CONFIG} is absent")

    def _read_model(self, folder: Folder, choice: Choice, config: dict[str, Any]) -> tuple[list[WeightSet], _Found]:
        """The folder's own main weights, or else what its subfolders hold."""
        others = [name for name in folder.folders if name not in folder.modules]
        try:
            own = choice.main(is_config_broken=folder.path(names.MODEL_CONFIG) in folder.faults)
        except MalformedCheckpoint as error:
            exports = [name for name in others if names.holds_copy(posixpath.basename(name))]
            with suppress(MalformedCheckpoint):
                found = self._read_subfolders(exports, config)
                if found.main:
                    file = found.main[0].file
                    self.findings.tolerate(file, error, f"{file} was read in its place", is_main=True)
                    return [], found
            raise
        if own:
            return own, _Found()
        others = [name for name in others if not names.RUN_FOLDER.fullmatch(posixpath.basename(name))]
        found = self._read_subfolders(others, config)
        found.unknown += [
            name for name in folder.files if names.preference(posixpath.basename(name)) is Preference.UNKNOWN
        ]
        if configs.describes_model(folder.config):
            self._match_config(folder, found)
        return [], found

    def _read_modules(self, folder: Folder, found: _Found) -> None:
        """Read the modules of sentence-transformers, one of which is often the folder itself."""
        config = folder.config
        for name, has_weights in folder.modules.items():
            if name == folder.name:
                if (has_weights or configs.describes_model(config)) and not self._has_weights(found, config):
                    raise _no_weights(name or os.fspath(self.root), names.MODULE_LIST)
            elif name in folder.folders and name not in self.tree.main_folders:
                found.add(self._read_named(name, names.MODULE_LIST, has_weights or None))
            elif has_weights and not os.path.isdir(self.root / name):
                self.findings.note(name, f"{names.MODULE_LIST} names it, and it is absent", is_main=True)

    def _read_subfolders(self, folders: list[str], outer: dict[str, Any]) -> _Found:
        """Read each as a main folder. A broken one is refused, unless it only is another precision of a whole one."""
        found, whole, faults = _Found(), set(), {}
        for name in folders:
            folder = self.tree.enter(name, is_main=True)
            if folder is None:
                continue
            try:
                inner = self._read_main(folder, outer)
            except MalformedCheckpoint as error:
                faults[name] = error
                continue
            found.add(inner)
            if inner.main:
                whole.add(names.without_variant(posixpath.basename(name)))
        for name, fault in faults.items():
            if names.without_variant(posixpath.basename(name)) not in whole:
                raise fault
            self.findings.tolerate(name, fault, "another precision of it is whole", is_main=True)
        return found

    def _match_config(self, folder: Folder, found: _Found) -> None:
        """Look in the subfolders' weights for the model whose config lies above them."""
        config, known = folder.config, self.findings.info.configs
        fits: list[bool | None] = []
        for weights in found.main:
            own = known.get(posixpath.join(posixpath.dirname(weights.file), names.MODEL_CONFIG), {})
            if contents.states_sizes(config) and contents.have_other_sizes(config, own):
                fits.append(False)
                continue
            if weights.format in ("gguf", OTHER) or (own and own.get("model_type") == config.get("model_type")):
                return
            is_comparable = contents.states_sizes(config) and not contents.is_adapter(weights)
            fits.append(contents.could_be_model([weights], config) if is_comparable else None)
        if all(fit is False for fit in fits):
            found.main = []
        if not any(fits):
            found.configs_alone.append(folder.path(names.MODEL_CONFIG))

    def _read_pipeline(
        self, folder: Folder, components: dict[str, str], sets: FolderSets
    ) -> tuple[list[WeightSet], _Found]:
        """Read each component. For a broken one, a file in the pipeline's own folder that has them all stands in."""
        own, found = [], _Found()
        for name, component_class in components.items():
            is_weightless = configs.is_weightless(component_class)
            if (
                name not in folder.folders
                or (is_weightless and self._is_unfinished(name))
                or not os.listdir(self.root / name)
            ):
                self.tree.skip(name, _ABSENT_COMPONENT, is_main=True)
                continue
            if "Scheduler" in component_class and not os.path.lexists(self.root / name / names.SCHEDULER_CONFIG):
                self.findings.note(name, f"it has no {names.SCHEDULER_CONFIG}; a caller may supply one", is_main=True)
            try:
                found.add(self._read_named(name, names.PIPELINE_INDEX, has_weights=False if is_weightless else None))
            except MalformedCheckpoint as error:
                own = [each for each in sets.whole if any(_SINGLE_FILE_PREFIX in key for key in each.weights.tensors)]
                if not own:
                    raise
                self.findings.tolerate(name, error, f"{own[0].weights.file} was read in its place", is_main=True)
        return own, found

    def _read_named(self, name: str, listed_in: str, has_weights: bool | None) -> _Found:
        """Read a component or a module. Where ``has_weights`` is None, its config shows whether it needs any."""
        folder = self.tree.enter(name, is_main=True, is_named=True)
        if folder is None:
            return _Found()
        if folder.faults:
            raise next(iter(folder.faults.values()))
        found, config = self._read_main(folder), folder.config
        if listed_in == names.PIPELINE_INDEX and any(names.needs_config(posixpath.basename(n)) for n in folder.files):
            file_size(self.root, folder.path(names.MODEL_CONFIG))
        needs_weights = configs.describes_model(config) if has_weights is None else has_weights
        if needs_weights and not self._has_weights(found, config):
            raise _no_weights(name, listed_in)
        if "_class_name" in config and found.main and not any(names.DIFFUSERS_STEM in each.file for each in found.main):
            self.findings.note(found.main[0].file, f"diffusers looks only for {names.DIFFUSERS_STEM}.*", is_main=True)
        other_configs = names.CONFIGS.difference(names.MODEL_CONFIGS).intersection(
            map(posixpath.basename, folder.files)
        )
        if listed_in == names.PIPELINE_INDEX and has_weights is None and not found.main and not other_configs:
            self.tree.skip(name, f"{listed_in} names it, and it has no weights that are known", is_main=True)
        return _Found(found.main)

    def _judge_configs(self, folder: Folder, own: list[Weights], below: list[Weights]) -> None:
        """Refuse a broken config from which the model is built. A contract needs every file that libraries read."""
        files = [posixpath.basename(weights.file) for weights in own]
        needed = {
            names.MODEL_CONFIG: any(map(names.needs_config, files)),
            names.ADAPTER_CONFIG: any(names.model_key(file) == names.ADAPTER for file in files),
            names.PIPELINE_INDEX: not own,
        }
        is_gguf = {weights.format for weights in own or below} == {"gguf"}
        for name, error in folder.faults.items():
            base = posixpath.basename(name)
            # Uploaders add an empty config.json, so that the Hub counts downloads.
            is_marker = base == names.MODEL_CONFIG and os.path.isfile(self.root / name) and not self._size(name)
            is_unread = is_gguf or (is_marker and not own)
            if needed.get(base) or (self.findings.has_contract and not is_unread):
                raise error
            self.findings.tolerate(name, error, "the weights load without it", is_main=not (is_unread or is_marker))

    def _has_weights(self, found: _Found, config: dict[str, Any]) -> bool:
        """Whether there are weights, or may be. With no file that is known to hold them, any unknown one may."""
        if found.main:
            for name in found.configs_alone:
                self.findings.note(name, "it describes a model whose weights were not found", is_main=True)
            return True
        # Among several files, an empty one is a marker, and a link to nothing is a pointer such as `latest`.
        unknown = [name for name in found.unknown if len(found.unknown) == 1 or self._size(name)]
        if configs.describes_model(config):
            unknown = [name for name in unknown if not self._is_note(name)]
        found.main = [read_file(self.root, name, self.findings.strict) for name in unknown]
        if sum(map(self._size, unknown)) < contents.least_bytes(config):
            found.main = []
        for weights in found.main:
            is_misnamed = configs.describes_model(config) and weights.format not in ("gguf", OTHER)
            doubts = ["no common loader looks for weights of this name"] if is_misnamed else []
            self.findings.add(WeightSet(weights, doubts=doubts), is_main=True)
        return bool(found.main)

    def _is_unfinished(self, folder: str) -> bool:
        return all(map(names.UNFINISHED_NAME.fullmatch, os.listdir(self.root / folder)))

    def _size(self, name: str) -> int:
        return os.path.getsize(self.root / name) if os.path.isfile(self.root / name) else 0

    def _is_note(self, name: str) -> bool:
        """Whether a file of an unknown kind is text, a picture or the like. A pointer may stand for weights."""
        if not self._size(name) or names.is_json_weights(posixpath.basename(name)):
            return False
        with open(self.root / name, "rb") as stream:
            head = stream.read(HEAD_SIZE)
        return bool(_MEDIA.match(head)) or (is_text(head) and not head.startswith(LFS_SIGNATURE))


def _no_weights(folder: str, listed_in: str) -> MalformedCheckpoint:
    return MalformedCheckpoint(
        f"{folder} has no file of weights, such as model.safetensors, but {listed_in} names it", is_absent=True
    )
