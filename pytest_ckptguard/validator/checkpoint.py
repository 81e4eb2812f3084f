"""Reading a whole checkpoint: which files of a folder belong to it, and which faults make it malformed.

A folder often holds more than a loader reads. Its main files are the configs and the weights that a loader prefers,
and any fault in them is refused. Other weights are spares, such as ``pytorch_model.bin`` beside
``model.safetensors``. A spare need not have been downloaded, so a fault in one is only listed as unchecked, unless
it is a damaged file of a parsed format beside the main files. With ``strict``, every fault is refused.
"""

import os
import posixpath
import re
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from . import configs, ftw, names
from .errors import MalformedCheckpoint, shown
from .files import file_size, unreadable
from .info import CheckpointInfo, Unchecked, Weights
from .json_text import parse_json, read_json_bytes
from .names import Preference
from .safetensors import read_safetensors
from .sharded import (
    SHARD_NAME,
    WEIGHT_MAP,
    merged_tensors,
    parse_index,
    read_sharded,
    shard_count,
    shard_files,
    siblings,
)
from .weights import ftw_weights, read_weights, unchecked_in

# Past these, a subfolder is listed as unchecked: a data set beside a model must not hold up its loading.
DEPTH_LIMIT = 8
FILE_LIMIT = 20_000
_TOOL_FOLDERS = {"__pycache__", "__MACOSX", "@eaDir", "lost+found"}
_LOG_FOLDER = re.compile(r"(.*[-_])?(logs?|wandb|tensorboard)")


def read_checkpoint(path: Path, strict: bool) -> CheckpointInfo:
    """Read and check a file or a folder."""
    if os.path.isdir(path):
        return _FolderReader(path, strict).read()
    if not os.path.lexists(path):
        raise MalformedCheckpoint(f"{path} does not exist", is_absent=True)
    info = CheckpointInfo(is_folder=False)
    root, name = path.parent, path.name
    if name in names.CONFIGS:
        info.configs[name] = configs.read_config(root, name, strict)
    elif name.endswith(".json") and not names.is_index(name) and not names.is_parsed(name):
        _read_any_json(info, root, name, strict)
    else:
        _add_weights(info, read_weights(root, name, strict))
    return info


def _add_weights(info: CheckpointInfo, weights: Weights) -> None:
    info.weights[weights.file] = weights
    info.unchecked += unchecked_in(weights)


def _read_any_json(info: CheckpointInfo, root: Path, name: str, strict: bool) -> None:
    """A JSON file that was named by the caller, and whose content must show what it is."""
    document = parse_json(read_json_bytes(root, name, strict), name, unique_keys=strict)
    if not isinstance(document, dict):
        info.unchecked.append(Unchecked(name, "it is JSON, but no config and no index"))
    elif document.get("format") == ftw.TAG:
        _add_weights(info, ftw_weights(root, name, strict))
    elif not isinstance(document.get(WEIGHT_MAP), dict):
        info.configs[name] = document
    elif any(isinstance(shards, list) for shards in document[WEIGHT_MAP].values()):  # Keras's own index
        _add_weights(info, Weights(name, "other", (name,)))
    else:
        _add_weights(info, read_sharded(root, name, strict))


class _FolderReader:
    """One reading of a folder and its subfolders. A file's name is its path from ``root``."""

    def __init__(self, root: Path, strict: bool) -> None:
        self.root = root
        self.strict = strict
        self.info = CheckpointInfo()
        self._done: set[str] = set()  # the files that have been checked, or listed as unchecked
        self._files: list[str] = []
        self._unknown_main: list[str] = []  # files that hold the weights if no other file does
        self._has_weights = False
        self._folder_count = 0
        self._components: set[str] = set()  # the folders that a pipeline names
        self._modules: set[str] = set()  # those that a list of modules names

    def read(self) -> CheckpointInfo:
        """Check every folder, and list each file that was not checked."""
        pending = deque(self._read_folder("", is_main=True))
        while pending:  # shallow folders first
            folder, is_main = pending.popleft()
            if self._may_enter(folder):
                pending += self._read_folder(folder, is_main)
        if not self._has_weights:
            self._read_unknown_files()
        for name in self._files:
            if name not in self._done:
                self._skip(name, "its name is not that of a config or of weights")
        return self.info

    def _skip(self, name: str, reason: str) -> None:
        self._done.add(name)
        self.info.unchecked.append(Unchecked(name, reason))

    @contextmanager
    def _checking(self, name: str, is_main: bool, must_be_sound: bool = False) -> Iterator[None]:
        """Decide on a fault in the file ``name``. One that ``must_be_sound`` may be absent, and may not be damaged."""
        self._done.add(name)
        try:
            yield
        except MalformedCheckpoint as error:
            if is_main or self.strict or (must_be_sound and not error.is_absent):
                raise
            self._skip(name, f"a loader need not read it, and it cannot be read: {error}")

    def _may_enter(self, folder: str) -> bool:
        path = self.root / folder
        if Path(os.path.realpath(path.parent)).is_relative_to(os.path.realpath(path)):
            return False  # a link that leads back up
        if folder.count("/") >= DEPTH_LIMIT or len(self._files) + self._folder_count > FILE_LIMIT:
            self._skip(folder, f"it lies past the limit of {DEPTH_LIMIT} levels of folders or of {FILE_LIMIT:,} files")
            self._has_weights = True  # for all that is known
            return False
        self._folder_count += 1
        return True

    def _list(self, folder: str) -> tuple[list[str], list[str]]:
        """The files and the subfolders. Hidden ones, such as the ._model.safetensors of macOS, are left out."""
        files, folders = [], []
        for entry in sorted(os.listdir(self.root / folder)):
            if entry.startswith(".") or entry in _TOOL_FOLDERS:
                continue
            name = posixpath.join(folder, entry)
            # A container's mount of a file that does not exist leaves an empty folder in its place.
            is_file_name = entry in names.CONFIGS or names.preference(entry) not in (None, Preference.UNKNOWN)
            if os.path.isdir(self.root / name) and not (is_file_name and not os.listdir(self.root / name)):
                folders.append(name)
            else:
                files.append(name)
        return files, folders

    def _read_folder(self, folder: str, is_main: bool) -> list[tuple[str, bool]]:
        """Check the folder's own files. Returns each subfolder, and whether a loader reads it."""
        try:
            files, folders = self._list(folder)
        except OSError as error:
            if not folder:
                raise unreadable(os.fspath(self.root), error) from None
            self._skip(folder, f"it cannot be listed: {error.strerror}")
            return []
        self._files += files
        for name in files:
            self._read_side_file(name, is_main)
        ranks = _preferences(files)
        if is_main:
            self._unknown_main += [name for name in ranks if ranks[name] is Preference.UNKNOWN]
        known = {name: rank for name, rank in ranks.items() if rank is not Preference.UNKNOWN}
        pipeline = self.info.configs.get(posixpath.join(folder, names.PIPELINE_INDEX))
        components = [posixpath.join(folder, key) for key in configs.component_names(pipeline or {})]
        is_pipeline = any(component in folders for component in components)
        # A pipeline's own folder often holds the whole model once more, in one file.
        self._read_all_weights(known, is_main and not is_pipeline)
        if folder in self._components:
            self._check_component(folder, files, folders, bool(ranks))
        elif is_main and not ranks and self._modules.issuperset([folder, *folders]):
            self._refuse_config_alone(folder, names.MODULE_LIST)
        if is_pipeline and is_main:
            self._components.update(components)
            for component in components:
                if component not in folders:
                    self._skip(component, f"{names.PIPELINE_INDEX} names it, and it is absent; a caller may supply it")
        if not known and not is_pipeline:
            return [(name, is_main and not _LOG_FOLDER.fullmatch(posixpath.basename(name))) for name in folders]
        return [(name, is_main and (name in components or name in self._modules)) for name in folders]

    def _check_component(self, folder: str, files: list[str], folders: list[str], has_weights: bool) -> None:
        """A pipeline's component that is a model has both a config and weights."""
        config = posixpath.join(folder, names.MODEL_CONFIG)
        if not files and not folders:
            raise MalformedCheckpoint(f"{folder} is empty, but {names.PIPELINE_INDEX} names it", is_absent=True)
        if any(names.is_usual(posixpath.basename(name)) for name in files):
            file_size(self.root, config)
        elif not has_weights and not folders:
            self._refuse_config_alone(folder, names.PIPELINE_INDEX)

    def _refuse_config_alone(self, folder: str, listed_in: str) -> None:
        """Refuse a folder that has no weights, if its config is that of a model."""
        if configs.describes_model(self.info.configs.get(posixpath.join(folder, names.MODEL_CONFIG), {})):
            raise MalformedCheckpoint(
                f"{folder or self.root} has {names.MODEL_CONFIG} and no file of weights, such as model.safetensors, "
                f"but {listed_in} names it",
                is_absent=True,
            )

    def _read_side_file(self, name: str, is_main: bool) -> None:
        """Check a file that is a config or a vocabulary."""
        base = posixpath.basename(name)
        if base in names.CONFIGS:
            with self._checking(name, is_main):
                self.info.configs[name] = configs.read_config(self.root, name, self.strict)
        elif base in names.VOCABULARIES:
            with self._checking(name, is_main):
                configs.check_vocabulary(self.root, name)
                self._skip(name, "a vocabulary is checked only for signs of a failed download")
        elif base == names.MODULE_LIST:
            with self._checking(name, is_main):
                self._modules.update(configs.module_folders(self.root, name, self.strict))
        elif base.endswith(".json") and "config" in base:
            with suppress(MalformedCheckpoint):  # it may be any program's, with comments for example
                self.info.configs[name] = configs.read_config(self.root, name, strict=False)
                self._done.add(name)

    def _read_all_weights(self, ranks: Mapping[str, Preference], is_main: bool) -> None:
        """Check the files of weights in one folder."""
        if not ranks:
            return
        self._has_weights = True
        lost = [name for name in ranks if names.is_index(name) and self._has_lost_its_shards(name, ranks)]
        ranks = {**ranks, **dict.fromkeys(lost, Preference.UNKNOWN)}
        best = min(ranks.values())
        found: list[Weights] = []
        # An index comes first, since it decides which files are its shards.
        for name in sorted(ranks, key=lambda name: not name.endswith(".json")):
            if name in self._done:
                continue
            must_be_sound = is_main and names.is_parsed(name) and not SHARD_NAME.fullmatch(name)
            with self._checking(name, is_main and ranks[name] == best, must_be_sound):
                found.append(self._read_one(name, list(ranks)))
                self._done.update(found[-1].files)

        def rank(weights: Weights) -> Preference:
            return min(ranks.get(name, Preference.UNKNOWN) for name in weights.files)

        for weights in sorted(found, key=rank):
            weights.is_main = is_main and rank(weights) == best
            _add_weights(self.info, weights)

    def _has_lost_its_shards(self, index: str, beside: Iterable[str]) -> bool:
        """Whether only other weights came with the index, as a download of ``*.json`` brings every index."""
        weights = [name for name in beside if not name.endswith(".json")]
        if not weights or any(names.is_shard_of(name, index) for name in weights):
            return False
        try:
            listed = shard_files(parse_index(read_json_bytes(self.root, index), index), index)
        except MalformedCheckpoint:
            return False
        return not any(os.path.lexists(self.root / file) for file in listed.values())

    def _read_one(self, name: str, beside: list[str]) -> Weights:
        """Check a file that no index has listed."""
        if names.needs_index(posixpath.basename(name)) and not self._has_unknown_index(name):
            index = _index_for(name)
            raise MalformedCheckpoint(f"{name} is a shard, but {index} is absent or does not list it", is_absent=True)
        weights = read_weights(self.root, name, self.strict)
        series = siblings(name, beside) if name.endswith(".safetensors") else []
        if len(series) < 2:  # one file may have kept the name that it had among others
            return weights
        count = shard_count(name)
        if len(series) < count:
            raise MalformedCheckpoint(
                f"{name} is a shard, and only {len(series)} of the {count} that its name counts are there",
                is_absent=True,
            )
        held = {file: read_safetensors(self.root, file).tensors for file in series}
        return Weights(name, weights.format, tuple(series), merged_tensors({}, held), weights.metadata)

    def _has_unknown_index(self, shard: str) -> bool:
        folder = posixpath.dirname(shard)
        beside = (name for name in self._files if posixpath.dirname(name) == folder and name not in self._done)
        return any(name.endswith(".json") and "index" in posixpath.basename(name) for name in beside)

    def _read_unknown_files(self) -> None:
        """With no file that is known to hold weights, any unknown one may."""
        if not self._unknown_main:
            usual = f"model.safetensors, pytorch_model.bin, model.gguf or {ftw.INDEX_NAME}"
            held = shown(self._files) if self._files else "no file"
            raise MalformedCheckpoint(
                f"{self.root} has no file of weights, such as {usual}; it holds {held}",
                is_absent=True,
            )
        for name in self._unknown_main:
            # Among several files, an empty one is a marker, and a link to nothing is a pointer such as `latest`.
            if len(self._unknown_main) == 1 or (os.path.isfile(self.root / name) and file_size(self.root, name)):
                with self._checking(name, is_main=True):
                    _add_weights(self.info, read_weights(self.root, name, self.strict))


def _preferences(files: list[str]) -> dict[str, Preference]:
    ranks = {name: names.preference(posixpath.basename(name)) for name in files}
    return {name: rank for name, rank in ranks.items() if rank is not None}


def _index_for(shard: str) -> str:
    match = SHARD_NAME.fullmatch(posixpath.basename(shard))
    return f"{match['stem']}{match['suffix']}.index.json" if match else ftw.INDEX_NAME
