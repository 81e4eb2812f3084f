"""GGUF v2 and v3, in one file or split into parts. Its metadata is the config."""

import copy
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from pytest_ckptguard.errors import CheckpointError
from pytest_ckptguard.formats.base import Config, Format, cannot_hold
from pytest_ckptguard.formats.content import Changes
from pytest_ckptguard.formats.gguf.part import (
    ALIGNMENT,
    MAGIC,
    SPLIT_COUNT,
    SPLIT_KEYS,
    SPLIT_NO,
    SPLIT_TENSORS,
    Part,
    Record,
    alignment_of,
    read_part,
)
from pytest_ckptguard.formats.gguf.rules import RULES
from pytest_ckptguard.formats.gguf.tensor_types import MAX_NAME, MAX_RANK, code_of, has_whole_blocks
from pytest_ckptguard.formats.gguf.values import Pair, pair
from pytest_ckptguard.formats.json_text import without
from pytest_ckptguard.formats.tensor import Tensor

_PART_NAME = re.compile(r"(.*)-\d{5}-of-(\d{5})(\.gguf)")


class Gguf(Format):
    name = "GGUF"
    suffixes = (".gguf",)
    rules = RULES

    def __init__(self, file: Path) -> None:
        names = _part_names(file)
        super().__init__(file.with_name(names[0]))
        self.parts: dict[str, Part] = {}
        metadata = []
        for name in names:
            if not (self.folder / name).is_file() or not (self.folder / name).stat().st_size:
                raise CheckpointError(f"the part {name} is absent or empty")
            self.parts[name], values, self.files[name] = read_part(self.folder / name)
            metadata.append(values)
            for record in self.parts[name].records:
                if self.tensors.setdefault(record.name, record.tensor) is not record.tensor:
                    raise CheckpointError(f"{name}: the tensor {record.name} is there twice")
        self.metadata = without(metadata[0], *SPLIT_KEYS)
        self.config = copy.deepcopy(self.metadata)
        self._check_split(metadata)

    @classmethod
    def recognises(cls, file: Path, head: bytes) -> bool:
        return head.startswith(MAGIC)

    def encode(self, tensors: Mapping[str, Tensor], config: Config | None) -> Changes:
        homes = {record.name: file for file, part in self.parts.items() for record in part.records}
        last = list(self.parts)[-1]
        changes = {}
        for file, old in self.parts.items():
            held = (name for name in tensors if homes.get(name, last) == file)
            part = replace(old, records=tuple(self._record(name, tensors[name]) for name in held))
            if file == self.file.name and config is not None:
                part = replace(part, pairs=self._pairs(config))
                part = replace(part, alignment=alignment_of(part.find(ALIGNMENT)))
            if part.find(SPLIT_TENSORS):
                part = part.with_value(SPLIT_TENSORS, len(tensors))
            if part != old:
                changes[file] = part.content()
        return changes

    def can_store(self, name: str, tensor: Tensor) -> bool:
        # ggml gives every tensor four dimensions, so a leading 1 more or less is the same tensor, and no fault.
        old = self.tensors.get(name, tensor)
        return _fits(name, tensor) and (old.shape == tensor.shape or _four_sizes(old) != _four_sizes(tensor))

    def _record(self, name: str, tensor: Tensor) -> Record:
        code = code_of(tensor)
        if code is None or not (tensor is self.tensors.get(name) or _fits(name, tensor)):
            raise cannot_hold(self.name, name, tensor)
        return Record(name, tensor.shape, code, tensor)

    def _pairs(self, config: Config) -> tuple[Pair, ...]:
        old = {each.key: each for each in self.parts[self.file.name].pairs}
        # repr tells True from 1, and finds NaN equal to itself.
        pairs = (
            old[key]
            if key in self.metadata and repr(value) == repr(self.metadata[key])
            else pair(key, value, old.get(key))
            for key, value in config.items()
        )
        return (*pairs, *(each for key, each in old.items() if key in SPLIT_KEYS and key not in config))

    def _check_split(self, metadata: list[Config]) -> None:
        count = metadata[0].get(SPLIT_COUNT, 0)
        if len(metadata) == 1 and count in (0, 1):  # llama.cpp's merge leaves a count of 0
            return
        for number, (name, values) in enumerate(zip(self.parts, metadata, strict=True)):
            for key, found in {SPLIT_NO: number, SPLIT_COUNT: len(metadata), SPLIT_TENSORS: len(self.tensors)}.items():
                if values.get(key) != found:
                    raise CheckpointError(
                        f"{name}: {key} is {values.get(key)}, not {found}; "
                        "every part must be in this folder, with a name such as model-00001-of-00003.gguf"
                    )


def _part_names(file: Path) -> list[str]:
    """As llama.cpp finds them: by name, where the metadata says that there are several."""
    match = _PART_NAME.fullmatch(file.name)
    if not (match and int(match[2]) > 1 and read_part(file)[1].get(SPLIT_COUNT)):
        return [file.name]
    return [f"{match[1]}-{number:05d}-of-{match[2]}{match[3]}" for number in range(1, int(match[2]) + 1)]


def _fits(name: str, tensor: Tensor) -> bool:
    is_short = len(name.encode(errors="surrogateescape")) <= MAX_NAME
    return is_short and len(tensor.shape) <= MAX_RANK and has_whole_blocks(tensor) and code_of(tensor) is not None


def _four_sizes(tensor: Tensor) -> tuple[int, ...]:
    return (1,) * (MAX_RANK - len(tensor.shape)) + tensor.shape
