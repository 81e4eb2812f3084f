"""Reads and writes a Hugging Face index, whose ``weight_map`` names the shard of each tensor."""

import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path

from pytest_ckptguard.errors import CheckpointError
from pytest_ckptguard.formats.base import Config, Edit, Format, Indexed, Rule, Unparsed, added_formats, read_head
from pytest_ckptguard.formats.content import Changes, Entry, Span
from pytest_ckptguard.formats.json_text import dump, is_count, is_index_with
from pytest_ckptguard.formats.pytorch import PyTorch
from pytest_ckptguard.formats.pytorch.container import LegacyPyTorch
from pytest_ckptguard.formats.safetensors import Safetensors
from pytest_ckptguard.formats.tensor import Tensor
from pytest_ckptguard.formats.unknown import describe_unknown
from pytest_ckptguard.validator.files import is_inside_folder
from pytest_ckptguard.validator.json_text import parse_object
from pytest_ckptguard.validator.names import is_globbed
from pytest_ckptguard.validator.sharded import METADATA, WEIGHT_MAP, parse_index

_TOTALS = {"total_size": "nbytes", "total_parameters": "size"}
INDEX_SUFFIX = ".index.json"
_VARIANT = re.compile(r"((?:\w+_)?model)\.([^.]+)\.(safetensors|bin)")


class ShardedContainer(Indexed):
    """An index with its shards, each of which is a file of a ``shardable`` format."""

    name = "Hugging Face shard index"
    suffixes = (f".safetensors{INDEX_SUFFIX}", f".bin{INDEX_SUFFIX}")

    def __init__(self, file: Path) -> None:
        text = file.read_bytes()
        super().__init__(file, parse_object(text, file.name, unique_keys=False))
        listed = self.index.get(WEIGHT_MAP)
        if listed and isinstance(listed, dict) and all(map(_is_list_of_names, listed.values())):
            raise self._unparsed("its `weight_map` holds lists, as Keras writes it", chain(*listed.values()))
        listed = parse_index(text, file.name, unique_keys=False)[WEIGHT_MAP]
        self.shards: dict[str, Format] = {}
        for name in sorted(set(listed.values())):
            try:
                self.shards[name] = self._open_shard(name)
            except Unparsed as error:
                raise self._unparsed(f"its shard {name} is not read: {error}", listed.values()) from None
        for name, shard in self.shards.items():
            self.files[name] = shard.files[shard.file.name]
            # An overlay holds a name twice on purpose; the index says which one counts.
            self.tensors |= {
                key: tensor
                for key, tensor in shard.tensors.items()
                if key not in self.tensors or listed.get(key) == name
            }
        # Published indexes list tensors that were not saved, such as a tied head. A shard with none of its own is lost.
        self.weight_map: dict[str, str] = {name: shard for name, shard in listed.items() if name in self.tensors}
        for name, shard_name in listed.items():
            if name not in self.tensors and shard_name not in self.weight_map.values():
                raise CheckpointError(f"{file.name} lists {name}, which is in no shard")

    @classmethod
    def recognises(cls, file: Path, head: bytes) -> bool:
        # A vocabulary may have the word as a token, with a number.
        return is_index_with(file, head, WEIGHT_MAP, lambda index: isinstance(index.get(WEIGHT_MAP), dict | list))

    def sample_shard(self) -> str:
        return max(reversed(self.shards), key=lambda name: len(self.shards[name].tensors))

    def hidden_shards(self) -> dict[str, str]:
        """New names for the shards that a loader could find without the index, so that damage to it is a fault."""
        found = [name for name in self.shards if is_found_without_index(name)]
        suffixes = (".safetensors" if name.endswith(".safetensors") else ".shard" for name in found)
        return {name: f"ckptguard-{n}{suffix}" for n, (name, suffix) in enumerate(zip(found, suffixes, strict=True), 1)}

    def hiding_shards(self) -> Changes:
        """What gives the shards the names of ``hidden_shards``."""
        hidden = self.hidden_shards()
        return {**dict.fromkeys(hidden), **{new: Span.of(self.folder / old) for old, new in hidden.items()}}

    def encode(self, tensors: Mapping[str, Tensor], config: Config | None) -> Changes:
        last = max(self.shards)
        added = [name for name in tensors if name not in self.tensors]
        weight_map = {name: shard for name, shard in self.weight_map.items() if name in tensors}
        weight_map |= dict.fromkeys(added, last)
        changes: dict[str, Entry] = {}
        for file, shard in self.shards.items():
            names = [name for name in shard.tensors if name in tensors] + (added if file == last else [])
            if names != list(shard.tensors) or any(tensors[name] is not self.tensors[name] for name in names):
                changes[file] = encode_shard(shard, {name: tensors[name] for name in names}) if names else None
            if names and file not in weight_map.values():  # a shard that nothing names would not be read
                weight_map |= dict.fromkeys(names, file)
        index = {**self.index, WEIGHT_MAP: weight_map}
        if isinstance(index.get(METADATA), dict):
            index[METADATA] = dict(index[METADATA])
            for key, measure in _TOTALS.items():
                if is_count(index[METADATA].get(key)):  # by the difference: writers count tied tensors differently
                    index[METADATA][key] += _total(tensors, measure) - _total(self.tensors, measure)
        return changes if index == self.index else {**changes, self.file.name: dump(index)}

    def keep_offsets(self) -> None:
        for shard in self.shards.values():
            shard.keep_offsets()

    def can_store(self, name: str, tensor: Tensor) -> bool:
        return self.shards[self.sample_shard()].can_store(name, tensor)

    def edits(self, group: str) -> Iterator[tuple[Rule, Edit]]:
        """The index's own, then those of one shard's container."""
        yield from super().edits(group)
        shard = self.sample_shard()
        for rule, edit in self.shards[shard].edits(group):
            yield rule, _within(posixpath.dirname(shard), edit)

    def _unparsed(self, why: str, shards: Iterable[str]) -> Unparsed:
        names = sorted(set(shards))
        for name in names:
            self._shard_path(name)
        return Unparsed(why, [self.file.name, *names])

    def _shard_path(self, name: str) -> Path:
        path = self.folder / name
        if not is_inside_folder(name):
            raise CheckpointError(f"{self.file.name} lists {name!r}, which is outside its folder")
        if not path.is_file():
            raise CheckpointError(f"{self.file.name} lists the shard {name!r}, and there is no such file")
        accident = describe_unknown(path)
        if accident:
            raise CheckpointError(f"the shard {name} {accident}")
        return path

    def _open_shard(self, name: str) -> Format:
        path = self._shard_path(name)
        head = read_head(path)
        candidates: tuple[type[Format], ...] = (*added_formats(), Safetensors, PyTorch, LegacyPyTorch)
        found = next((known for known in candidates if known.recognises(path, head)), None)
        if found is None and name.endswith(Safetensors.suffixes):
            raise CheckpointError(f"the shard {name} is not a valid safetensors file")
        shard = found(path) if found and found.shardable else None
        if shard is None or not shard.shardable:
            raise Unparsed("it is not a plain mapping of names to tensors in a format that is read here")
        return shard


def is_found_without_index(name: str) -> bool:
    """Whether a common loader takes a file so named and reads no index, as mlx-lm and, for PyTorch files, vLLM do."""
    return is_globbed(name) or name.endswith((".bin", ".pt"))


def reshard(stored: Format) -> Changes | None:
    """What turns a single file into an index and two shards; None where that cannot be done. Write it once."""
    if not stored.shardable or len(stored.tensors) < 2:
        return None
    weight_map = assign_shards(stored.tensors, shard_names(stored.file.name, 2))
    index = {METADATA: {"total_size": _total(stored.tensors, "nbytes")}, WEIGHT_MAP: weight_map}
    shards = encode_shards(stored, stored.tensors, weight_map)
    return {stored.file.name: None, index_name(stored.file.name): dump(index), **shards}


def _total(tensors: Mapping[str, Tensor], measure: str) -> int:
    return sum(getattr(tensor, measure) for tensor in tensors.values())


def _within(folder: str, edit: Edit) -> Edit:
    def build(root: Path) -> Changes:
        return {posixpath.join(folder, name): entry for name, entry in edit.build(root / folder).items()}

    return edit._replace(build=build)


def _is_list_of_names(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)


def index_name(single: str) -> str:
    """The name of the index that stands for a single file. That of a variant, such as fp16, has it near the end."""
    variant = _VARIANT.fullmatch(single)
    return f"{variant[1]}.{variant[3]}.index.{variant[2]}.json" if variant else single + INDEX_SUFFIX


def shard_names(like: str, count: int) -> list[str]:
    """The usual names of ``count`` shards; ``like`` is the name of the single file, or of a shard."""
    stem, dot, suffix = like.rpartition(".") if "." in like else (like, "", "")
    stem = re.sub(r"-\d+-of-\d+$", "", stem)
    return [f"{stem}-{number:05d}-of-{count:05d}{dot}{suffix}" for number in range(1, count + 1)]


def assign_shards(tensors: Mapping[str, Tensor], shards: list[str]) -> dict[str, str]:
    """A weight map that gives each shard about as many tensors as the next."""
    return {name: shards[position * len(shards) // len(tensors)] for position, name in enumerate(tensors)}


def encode_shard(like: Format, tensors: Mapping[str, Tensor]) -> Entry:
    """A file in the format of ``like``, with these tensors."""
    return like.encode(tensors, None)[like.file.name]


def encode_shards(like: Format, tensors: Mapping[str, Tensor], weight_map: Mapping[str, str]) -> dict[str, Entry]:
    """The shards that ``weight_map`` names, each in the format of ``like``."""
    held: dict[str, dict[str, Tensor]] = {}
    for name, shard in weight_map.items():
        held.setdefault(shard, {})[name] = tensors[name]
    return {shard: encode_shard(like, part) for shard, part in held.items()}
