"""Finds the weights and the config among the files of a checkpoint."""

import contextlib
import json
import os
import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pytest_ckptguard.errors import CheckpointError
from pytest_ckptguard.formats.base import Config, Format, added_formats
from pytest_ckptguard.formats.content import Changes, Entry
from pytest_ckptguard.formats.json_text import dump, parse_config
from pytest_ckptguard.formats.registry import describe_unknown, format_of, known_formats, open_format, read_head
from pytest_ckptguard.formats.tensor import Tensor
from pytest_ckptguard.validator.names import (
    MODEL_CONFIG,
    Preference,
    holds_weights,
    is_ignored,
    is_index,
    model_key,
    preference,
)

YAML_SUFFIXES = (".yaml", ".yml")
CONFIG_SUFFIXES = (".json", *YAML_SUFFIXES)
_CONTROL_BYTE = re.compile(rb"[\x00-\x08\x0e-\x1f]")


@dataclass(frozen=True)
class Layout:
    """The files of a checkpoint, with the weights and the config that cases damage."""

    path: Path  # what a loader takes
    names: tuple[str, ...]  # every file, relative to ``root``, with forward slashes
    format: Format
    config: Config | None
    config_file: str | None  # None where the format holds the config, or there is none
    is_folder: bool
    # The models whose shapes the config's integers are matched against. With none, only known names are sizes.
    described: tuple[Format, ...] = ()
    empty_folders: tuple[str, ...] = ()  # sentence-transformers writes one for a module that has no weights

    @classmethod
    def read(cls, path: Path) -> "Layout":
        """Open the checkpoint at ``path``. A CheckpointError gives only the cause; the caller names the checkpoint."""
        try:
            if not path.is_dir():
                stored = _open_weights(path.parent, [path.name])
                return cls(path, tuple(stored.files), stored, stored.config, None, is_folder=False)
            names, empty = list_folder(path)
            stored = _open_weights(path, names)
            beside = (stored.folder / MODEL_CONFIG).relative_to(path).as_posix()
            config_file = next((name for name in (beside, MODEL_CONFIG) if name in names), None)
            if stored.config is not None or config_file is None:
                config, config_file = stored.config, None
            else:
                config = parse_config((path / config_file).read_bytes(), config_file)
            return cls(path, tuple(names), stored, config, config_file, is_folder=True, empty_folders=tuple(empty))
        except OSError as error:
            raise CheckpointError(f"{error.filename or path.name} cannot be read: {error.strerror or error}") from None

    @property
    def root(self) -> Path:
        """The folder that holds the files."""
        return self.path if self.is_folder else self.path.parent

    @property
    def has_yaml_config(self) -> bool:
        """Whether ``config_file`` is YAML, and not JSON."""
        return (self.config_file or "").lower().endswith(YAML_SUFFIXES)

    def placed(self, changes: Changes) -> dict[str, Entry]:
        """The format's ``changes``, by name within ``root``."""
        return {self.name_of(name): entry for name, entry in changes.items()}

    def name_of(self, format_file: str) -> str:
        """The name within ``root`` of one of the format's files."""
        if self.format.folder == self.root:
            return format_file
        return f"{self.format.folder.relative_to(self.root).as_posix()}/{format_file}"

    def with_tensors(self, tensors: Mapping[str, Tensor]) -> dict[str, Entry]:
        """The files that change if the checkpoint holds ``tensors`` instead of its own."""
        return self.placed(self.format.encode(tensors, self.format.config))

    def with_config(self, config: Config, tensors: Mapping[str, Tensor] | None = None) -> dict[str, Entry]:
        """The files that change if the checkpoint has ``config``, and ``tensors`` if they are given."""
        if self.config_file:
            text = _dump_yaml(config) if self.has_yaml_config else dump(config)
            return {**(self.with_tensors(tensors) if tensors else {}), self.config_file: text}
        return self.placed(self.format.encode(tensors or self.format.tensors, config))


def list_files(folder: Path) -> list[str]:
    """Every file below ``folder``, through links."""
    return list_folder(folder)[0]


def list_folder(folder: Path) -> tuple[list[str], list[str]]:
    """Every file below ``folder``, and every folder there that holds nothing to copy."""
    names = list(_entries(folder, ()))
    return [name for name in names if not name.endswith("/")], [name[:-1] for name in names if name.endswith("/")]


def make_folders(root: Path, names: Iterable[str]) -> None:
    """Make these folders below ``root``, where nothing has taken their place."""
    for name in names:
        with contextlib.suppress(FileExistsError, NotADirectoryError):
            (root / name).mkdir(parents=True)


def _entries(folder: Path, above: tuple[str, ...]) -> Iterator[str]:
    """An empty folder ends in a slash. ``above`` has the real paths on the way here, to end a loop."""
    above = (*above, os.path.realpath(folder))
    for path in sorted(folder.iterdir(), key=lambda path: path.name):
        if path.is_file():
            yield path.name
        elif not path.exists():
            raise CheckpointError(f"{path.name} is a link to {os.readlink(path)}, which does not exist")
        elif path.is_dir() and not is_ignored(path.name) and os.path.realpath(path) not in above:
            yield from [f"{path.name}/{name}" for name in _entries(path, above)] or [f"{path.name}/"]


def read_config(file: Path) -> Any:
    """What a JSON or YAML file holds. Raises CheckpointError if it is malformed, or needs tags of its own."""
    import yaml  # few checkpoints have YAML

    try:
        if not file.name.lower().endswith(YAML_SUFFIXES):
            return json.loads(file.read_bytes())
        document = yaml.safe_load(file.read_bytes())
        json.dumps(document, default=str, skipkeys=True)  # refuses an alias that leads back to itself
        return document
    except (ValueError, RecursionError, yaml.YAMLError) as error:
        raise CheckpointError(f"{file.name} cannot be parsed: {error}") from None


def is_side_file(name: str) -> bool:
    """Whether a file so named usually holds something other than weights, such as a tokenizer or a run's state."""
    file = name.rpartition("/")[2]
    return is_ignored(file) or preference(file) is None


def is_text(file: Path) -> bool:
    """Whether the file begins with text."""
    return not _CONTROL_BYTE.search(read_head(file))


def _dump_yaml(config: Config) -> bytes:
    import yaml

    return yaml.safe_dump(config, sort_keys=False, allow_unicode=True).encode()


def _open_weights(root: Path, names: list[str]) -> Format:
    """Open the file among ``names`` that is most likely to hold the weights."""
    formats = {name: format_of(root / name) for name in names}
    order = known_formats()

    def rank(name: str) -> tuple[int, ...]:
        found, path = formats[name], root / name
        size = path.stat().st_size
        lists_shards = bool(found and found.is_index)
        is_marker = size == 0 and not path.suffix  # such as _SUCCESS
        by_name = preference(path.name)
        return (
            name == MODEL_CONFIG,
            not lists_shards and (is_side_file(name) or is_marker),
            not found and not describe_unknown(path) and is_text(path),
            name.count("/"),
            found not in added_formats(),
            Preference.PARSED_FORMAT if by_name is None else min(by_name, Preference.PARSED_FORMAT),
            not lists_shards,
            order.index(found) if found else len(order),
            -size,
        )

    for name, found in formats.items():
        claimed = next((known for known in order if name.endswith(known.suffixes)), None)
        if claimed and not found and "/" not in name and not name.startswith("."):
            raise CheckpointError(f"{name} {describe_unknown(root / name) or f'is not a valid {claimed.name} file'}")
    if set(names) <= {MODEL_CONFIG}:
        raise CheckpointError("it holds no file of weights")
    main = min(names, key=rank)
    accident = describe_unknown(root / main)
    if accident and not formats[main]:
        raise CheckpointError(f"{main} {accident}")
    if formats.get(main + ".index.json"):  # MLX writes an index even for one file
        with contextlib.suppress(CheckpointError):
            indexed = open_format(root / f"{main}.index.json")
            if posixpath.basename(main) in indexed.files:
                return indexed
    try:
        return open_format(root / main)
    except CheckpointError:
        if not _is_stale_index(root, main, names):
            raise
    return _open_weights(root, [name for name in names if name != main])


def _is_stale_index(root: Path, name: str, names: list[str]) -> bool:
    """Tell whether the model was saved again under other names, which removes its old shards and leaves their index."""
    folder, index = posixpath.split(name)
    beside = [file for parent, file in map(posixpath.split, names) if parent == folder and not is_index(file)]
    copies = [file for file in beside if holds_weights(file) and model_key(file) == model_key(index)]
    if not (is_index(index) and copies):
        return False
    text = (root / name).read_text("utf-8", "replace")
    return not any(f'"{file}"' in text for file in copies)
