"""Forms that lay the same tensors out in other files, or that leave other weights beside them."""

import hashlib
import json
import posixpath
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

from pytest_ckptguard.checkpoints.faults.case import (
    Change,
    Fault,
    MustMatch,
    Restatement,
)
from pytest_ckptguard.checkpoints.faults.file import spare_weights
from pytest_ckptguard.checkpoints.faults.forms.torch_file import STORAGES, torch_archive, torch_state_dict
from pytest_ckptguard.checkpoints.parts.probes import changed_tensor
from pytest_ckptguard.checkpoints.workspace import CaseWorkspace
from pytest_ckptguard.formats.base import Format
from pytest_ckptguard.formats.content import (
    CHUNK,
    Changes,
    Entry,
    Link,
    Piece,
    Span,
    first_bytes,
    pieces,
    read_all,
    sliced,
)
from pytest_ckptguard.formats.gguf import Gguf
from pytest_ckptguard.formats.gguf.container import SPLIT_KEYS, GgufFile, Pair, Record, u32
from pytest_ckptguard.formats.json_text import Json, dump, with_duplicate
from pytest_ckptguard.formats.safetensors import Safetensors, encode_safetensors
from pytest_ckptguard.formats.sharded import Sharded, index_name
from pytest_ckptguard.formats.sharded.container import (
    assign_shards,
    encode_shard,
    encode_shards,
    is_found_without_index,
    shard_names,
)
from pytest_ckptguard.formats.tensor import Tensor
from pytest_ckptguard.validator.gguf import ALIGNMENT
from pytest_ckptguard.validator.gguf_types import INT32, UINT16

# The names that the libraries give one model's weights in their two containers.
_OTHER_CONTAINER = {
    "model.safetensors": "pytorch_model.bin",
    "diffusion_pytorch_model.safetensors": "diffusion_pytorch_model.bin",
    "adapter_model.safetensors": "adapter_model.bin",
}
_OTHER_CONTAINER |= {other: name for name, other in _OTHER_CONTAINER.items()}
_GHOST = "ckptguard.ghost.weight"
_MANY_SHARDS = 12


class Weights(NamedTuple):
    """Weights in a folder that could be one file or shards, whichever they are now."""

    workspace: CaseWorkspace
    single: str  # the name that they have as one file
    container: Format  # a file that is stored as that one would be
    tensors: Mapping[str, Tensor]

    def replaced_by(self, files: Callable[[], Changes], target: str, detail: str) -> Change:
        """The form that has these files in the place of the present ones."""
        gone: dict[str, Entry] = dict.fromkeys(self.workspace.layout.format.files)
        return self.joined_by(lambda: {**gone, **files()}, target, detail)

    def joined_by(self, files: Callable[[], Changes], target: str, detail: str) -> Change:
        """The form that has these files beside the present ones."""
        return Change(self.workspace.writer(lambda: self.workspace.layout.placed(files())), target, detail)

    @property
    def index_name(self) -> str:
        return index_name(self.single)

    def index_file(self, weight_map: Mapping[str, str], **fields: Json | None) -> dict[str, Entry]:
        total = sum(tensor.nbytes for tensor in self.tensors.values())
        document = {"metadata": {"total_size": total}, **fields, "weight_map": weight_map}
        return {self.index_name: dump({key: value for key, value in document.items() if value is not None})}

    def shards(self, weight_map: Mapping[str, str], **fields: Json | None) -> dict[str, Entry]:
        return {**self.index_file(weight_map, **fields), **encode_shards(self.container, self.tensors, weight_map)}

    def halves(self) -> dict[str, str]:
        return assign_shards(self.tensors, shard_names(self.single, 2))

    def other_model(self) -> Entry:
        """One file with the same names and other values."""
        return encode_shard(self.container, {name: _other_values(tensor) for name, tensor in self.tensors.items()})


def _other_values(tensor: Tensor) -> Tensor:
    """The tensor with other values in its first MiB. To change all of a large one would cost more than the case."""
    if tensor.nbytes <= CHUNK:
        return changed_tensor(tensor)

    def content() -> list[Piece]:
        start = read_all(first_bytes(changed_tensor(tensor).content(), CHUNK))
        return [start, *sliced(pieces(tensor.content()), CHUNK, tensor.nbytes)]

    return replace(tensor, content=content)


def _form(name: str, summary: str, changes: Callable[[Weights], Iterator[Change]], published_by: str) -> Fault:
    def how(workspace: CaseWorkspace) -> Iterator[Change]:
        layout = workspace.layout
        stored = layout.format
        # With a second copy in the folder, a loader could turn to that one and show nothing.
        if not layout.is_folder or len(stored.tensors) < 2 or spare_weights(layout):
            return
        if isinstance(stored, Sharded) and ".index.json" in stored.file.name:
            single, container = stored.file.name.removesuffix(".index.json"), stored.shards[stored.sample_shard()]
            if container.shardable:
                yield from changes(Weights(workspace, single, container, stored.tensors))
        elif stored.shardable:
            yield from changes(Weights(workspace, stored.file.name, stored, stored.tensors))

    return Fault(name, summary, how, published_by)


def _single_file(weights: Weights) -> Iterator[Change]:
    if weights.workspace.layout.format.is_index:
        detail = f"it is {weights.single}, and there is no index"
        yield weights.replaced_by(
            lambda: {weights.single: encode_shard(weights.container, weights.tensors)}, "", detail
        )


def _sharded(weights: Weights) -> Iterator[Change]:
    stem, _, suffix = weights.single.rpartition(".")
    many = shard_names(weights.single, min(len(weights.tensors), _MANY_SHARDS))
    maps = {
        "two": weights.halves(),
        "many": dict(zip(sorted(weights.tensors), cycle(many))),  # no layer is in one shard
        "one": assign_shards(weights.tensors, shard_names(weights.single, 1)),
        "other-names": assign_shards(weights.tensors, [f"{stem}-layers.{suffix}", f"outside.{suffix}"]),
        "subfolder": {name: f"shards/{shard}" for name, shard in weights.halves().items()},
    }
    for target, weight_map in maps.items():
        yield weights.replaced_by(partial(weights.shards, weight_map), target, _listing(weights, weight_map))
    detail = f"{weights.index_name} and its two shards are links into ../blobs"
    yield weights.replaced_by(lambda: _linked(weights.shards(weights.halves())), "linked", detail)


def _listing(weights: Weights, weight_map: Mapping[str, str]) -> str:
    first, *others = sorted(set(weight_map.values()))
    return f"{weights.index_name} lists {first}" + (f" and {len(others)} more" if others else " alone")


def _linked(files: Changes) -> Changes:
    """The files as links to blobs outside their folder, as in the Hugging Face cache."""
    blobs = {name: f"../blobs/{hashlib.sha256(name.encode()).hexdigest()}" for name in files}
    return {**{name: Link(blob) for name, blob in blobs.items()}, **{blobs[name]: files[name] for name in files}}


def _index_metadata(weights: Weights) -> Iterator[Change]:
    # Some writers count the files' bytes, or a tied tensor twice.
    forms: dict[str, Json | None] = {"absent": None, "empty": {}, "other-total": {"total_size": 1}}
    for target, metadata in forms.items():
        detail = f"in {weights.index_name}, it is {'left out' if metadata is None else json.dumps(metadata)}"
        yield weights.replaced_by(partial(weights.shards, weights.halves(), metadata=metadata), target, detail)


def _indexed_file(weights: Weights) -> Iterator[Change]:
    weight_map = dict.fromkeys(weights.tensors, weights.single)
    yield weights.replaced_by(partial(weights.shards, weight_map), "", _listing(weights, weight_map))


def _stale_index(weights: Weights) -> Iterator[Change]:
    if weights.single in _OTHER_CONTAINER and weights.single in weights.workspace.layout.format.files:
        detail = f"{_listing(weights, weights.halves())}, and the weights are in {weights.single}"
        yield weights.joined_by(lambda: weights.index_file(weights.halves()), "", detail)
    if is_found_without_index(weights.single):
        stale = assign_shards(weights.tensors, shard_names(weights.single, 3))
        detail = f"{_listing(weights, stale)}, and the weights are in two shards"
        files = partial(weights.shards, weights.halves())
        yield weights.replaced_by(lambda: files() | weights.index_file(stale), "shards", detail)


def _no_index(weights: Weights) -> Iterator[Change]:
    detail = f"there are only {' and '.join(shard_names(weights.single, 2))}"
    yield weights.replaced_by(lambda: weights.shards(weights.halves()) | {weights.index_name: None}, "", detail)


def _ghost_entry(weights: Weights) -> Iterator[Change]:
    halves = weights.halves()
    index = partial(weights.index_file, {**halves, _GHOST: max(halves.values())})
    yield weights.replaced_by(lambda: weights.shards(halves) | index(), "", f"{weights.index_name} has {_GHOST}")


def _repeated_entry(weights: Weights) -> Iterator[Change]:
    halves, name = weights.halves(), max(weights.tensors)
    index = partial(weights.index_file, with_duplicate(halves, name, halves[name]))
    yield weights.replaced_by(lambda: weights.shards(halves) | index(), "", f"{weights.index_name} has {name} twice")


def _unlisted_shard(weights: Weights) -> Iterator[Change]:
    # With a single leftover, a loader that merges every file would often pass by the order of the folder's listing.
    others = {name: _other_values(weights.tensors[name]) for name in reversed(list(weights.tensors))}
    earlier = assign_shards(others, shard_names(weights.single, _MANY_SHARDS))
    leftovers = partial(encode_shards, weights.container, others, earlier)
    detail = f"{min(earlier.values())} and others of its series lie beside two listed shards"
    yield weights.replaced_by(lambda: {**weights.shards(weights.halves()), **leftovers()}, "", detail)


def _overlay(weights: Weights) -> Iterator[Change]:
    def files() -> Changes:
        weight_map = weights.halves()
        first = min(weight_map.values())
        held = {name: t if weight_map[name] == first else _other_values(t) for name, t in weights.tensors.items()}
        return {**weights.shards(weight_map), first: encode_shard(weights.container, held)}

    yield weights.replaced_by(files, "", f"{min(weights.halves().values())} has every name")


def _other_weights_beside(weights: Weights) -> Iterator[Change]:
    def beside(target: str, file: str, content: Callable[[], Entry]) -> Change:
        return weights.joined_by(lambda: {file: content()}, target, f"{file} is added")

    if weights.single in _OTHER_CONTAINER:
        stem, _, suffix = weights.single.rpartition(".")
        yield beside("variant", f"{stem}.non_ema.{suffix}", weights.other_model)
        yield beside("subfolder", f"original/{weights.single}", weights.other_model)
        yield beside("training_args.bin", "training_args.bin", partial(torch_archive, {"ckptguard": 1}))
        name, tensor = next(iter(weights.tensors.items()))
        native = partial(encode_shard, weights.container, {f"native.{name}": tensor})
        change = beside("consolidated", f"consolidated.{suffix}", native)
        yield change._replace(expected=MustMatch(Restatement("tensors")))


def _other_container(weights: Weights) -> Iterator[Change]:
    name = _OTHER_CONTAINER.get(weights.single)
    types = {tensor.type_name for tensor in weights.tensors.values()}
    # Other metadata than the framework's tag may be something that the model needs.
    if (
        name is None
        or not types <= STORAGES.keys()
        or set(getattr(weights.container, "metadata", None) or ()) - {"format"}
    ):
        return

    def encode(tensors: Mapping[str, Tensor]) -> Entry:
        if isinstance(weights.container, Safetensors):
            return torch_state_dict(tensors)
        return encode_safetensors(tensors, {"format": "pt"})

    def shards() -> Changes:
        other = weights._replace(single=name)
        listed = other.halves()
        held = {file: {n: t for n, t in weights.tensors.items() if listed[n] == file} for file in set(listed.values())}
        return {**other.index_file(listed), **{file: encode(held[file]) for file in sorted(held)}}

    yield weights.replaced_by(lambda: {name: encode(weights.tensors)}, name, f"the weights are in {name}")
    yield weights.replaced_by(shards, index_name(name), f"{index_name(name)} lists two shards")


def _moved(
    workspace: CaseWorkspace, files: Mapping[str, Callable[[], Entry]], target: str, as_links: bool = False
) -> Change:
    """The form in which these files replace the format's own. A loader that takes a file is given the first."""
    layout = workspace.layout

    def write(folder: Path) -> Path:
        entries = {name: content() for name, content in files.items()}
        path = workspace.write(
            folder, layout.placed({**dict.fromkeys(layout.format.files), **(_linked(entries) if as_links else entries)})
        )
        return path if layout.is_folder else path.with_name(next(iter(files)))

    held = f"the weights are in {' and '.join(files)}"
    return Change(write, target, f"{held}, as links into ../blobs" if as_links else held)


def _other_name(workspace: CaseWorkspace) -> Iterator[Change]:
    layout = workspace.layout
    stored = layout.format
    if len(stored.files) > 1 or spare_weights(layout) or stored.holds_graph or stored.why_unparsed:
        return
    stem, suffix = posixpath.splitext(stored.file.name)
    # In a folder, only the suffix can tell a loader that a file of another name holds the weights.
    names = {"stem": f"weights-v1.5{suffix}", **({} if layout.is_folder else {"no-suffix": f"{stem}-blob"})}
    is_alone = sum(name.endswith(suffix) for name in layout.names) == 1
    for target, name in names.items() if is_alone else ():
        yield _moved(workspace, {name: partial(Span.of, stored.file)}, target)


def _gguf_parts(workspace: CaseWorkspace) -> Iterator[Change]:
    stored = workspace.layout.format
    if not isinstance(stored, Gguf) or len(stored.tensors) < 2:
        return
    first = stored.parts[stored.file.name]
    whole = replace(first, pairs=tuple(pair for pair in first.pairs if pair.key not in SPLIT_KEYS))
    records = tuple(record for part in stored.parts.values() for record in part.records)
    stem = re.sub(r"(-\d{5}-of-\d{5})?\.gguf$", "", stored.file.name)
    middle = len(records) // 2
    layouts = {"two": [records[:middle], records[middle:]], "metadata-first": [(), records]}
    layouts["linked"] = layouts["two"]
    if len(stored.parts) > 1:
        layouts["merged"] = [records]
    for target, groups in layouts.items():
        files = {name: part.content for name, part in _split(whole, groups, stem).items()}
        yield _moved(workspace, files, target, target == "linked")._replace(expected=MustMatch(Restatement("metadata")))


def _split(whole: GgufFile, groups: list[tuple[Record, ...]], stem: str) -> dict[str, GgufFile]:
    """A file for each group of tensors, as llama.cpp's gguf-split writes them."""
    if len(groups) == 1:
        return {f"{stem}.gguf": replace(whole, records=groups[0])}
    parts = {}
    for number, records in enumerate(groups):
        numbers = ((UINT16, number, 2), (UINT16, len(groups), 2), (INT32, sum(map(len, groups)), 4))
        split = [
            Pair(key, u32(kind) + n.to_bytes(size, "little"))
            for key, (kind, n, size) in zip(SPLIT_KEYS, numbers, strict=True)
        ]
        kept = [pair for pair in whole.pairs if number == 0 or pair.key == ALIGNMENT]
        parts[f"{stem}-{number + 1:05d}-of-{len(groups):05d}.gguf"] = replace(
            whole, pairs=(*kept, *split), records=records
        )
    return parts


FORMS = (
    _form(
        "single-file", "the shards are one file", _single_file, "`save_pretrained`, for a model below its shard size"
    ),
    _form(
        "sharded",
        "the weights are shards, with an index",
        _sharded,
        "`save_pretrained` for large models, other converters, and the Hugging Face cache",
    ),
    _form(
        "index-metadata",
        "an index has no metadata, empty metadata, or another `total_size`",
        _index_metadata,
        "converters and merging tools that write the index themselves",
    ),
    _form(
        "indexed-file",
        "an index lists the single file",
        _indexed_file,
        "mlx-lm, which writes an index even for one file",
    ),
    _form(
        "stale-index",
        "the index is that of an earlier sharding, whose files are gone",
        _stale_index,
        "converters that copy the JSON files of their source, as some MLX converters do",
    ),
    _form(
        "no-index",
        "the shards are a whole numbered series, and have no index",
        _no_index,
        "ExLlamaV2's converter, and downloads of the weights and the config alone",
    ),
    _form(
        "index-ghost-entry",
        "the index lists a tensor that no shard has and no model needs",
        _ghost_entry,
        "fine-tunes and quantisers that drop a tensor and keep the index",
    ),
    _form(
        "index-duplicate-key",
        "the index lists a tensor twice, in the same shard",
        _repeated_entry,
        "no known writer, but Python's `json` reads it",
    ),
    _form(
        "unlisted-shard",
        "the shards of an earlier save, with other values, are not in the index",
        _unlisted_shard,
        "repositories to which a model was uploaded twice, with another count of shards",
    ),
    _form(
        "overlay",
        "the first shard also holds old values of tensors that the index finds in the second",
        _overlay,
        "repositories that replace some tensors by adding a shard and changing the index",
    ),
    _form(
        "other-weights",
        "a file that is not this model lies beside it, or in a subfolder",
        _other_weights_beside,
        "Mistral's `consolidated` files, Llama's `original/`, Stable Diffusion's variants, and the Trainer",
    ),
    _form(
        "other-container",
        "safetensors are one or two PyTorch files, or the reverse",
        _other_container,
        "transformers, which saved PyTorch files until 4.35 and safetensors since",
    ),
    Fault(
        "other-name",
        "the file has another name",
        _other_name,
        "single-file models, which are named by their authors, and caches that name files by hash",
    ),
    Fault(
        "gguf-parts",
        "a GGUF file is two parts, which may be links or hold no tensor, or its parts are one",
        _gguf_parts,
        "llama.cpp's `gguf-split`, for models that are too large for one file",
    ),
)
