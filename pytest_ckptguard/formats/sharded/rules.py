"""The faults and valid variants of a Hugging Face index."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any

from pytest_ckptguard.formats import index_rules
from pytest_ckptguard.formats.base import Edit, Rule
from pytest_ckptguard.formats.common_rules import CONTENTS_RULES
from pytest_ckptguard.formats.content import Changes, Span
from pytest_ckptguard.formats.index_rules import text_rule
from pytest_ckptguard.formats.json_text import Json, dump, without
from pytest_ckptguard.formats.sharded.container import (
    ShardedContainer,
    assign_shards,
    encode_shard,
    encode_shards,
    shard_names,
)
from pytest_ckptguard.validator.sharded import METADATA, WEIGHT_MAP


def _with_map(stored: ShardedContainer, weight_map: Any) -> Changes:
    return {stored.file.name: dump({**stored.index, WEIGHT_MAP: weight_map})}


def _map_rule(name: str, summary: str, change: Callable[[Json], Any]) -> Rule:
    return text_rule(name, summary, lambda index: dump({**index, WEIGHT_MAP: change(index[WEIGHT_MAP])}), WEIGHT_MAP)


def _entry_rule(name: str, summary: str, change: Callable[[Json, str], Json], *names: str) -> Rule:
    def edits(stored: ShardedContainer) -> Iterator[Edit]:
        tensor = max(stored.weight_map)
        yield Edit(lambda _: _with_map(stored, change(stored.weight_map, tensor)), tensor, names=(tensor, *names))

    return Rule(name, summary, edits)


def _with_hidden_shards(rule: Rule) -> Rule:
    """A fault of the index alone. Its shards get names under which no loader finds a whole model without it."""

    def edits(stored: ShardedContainer) -> Iterator[Edit]:
        hidden, view = stored.hidden_shards(), copy.copy(stored)
        view.weight_map = {name: hidden.get(shard, shard) for name, shard in stored.weight_map.items()}
        view.index = {**stored.index, WEIGHT_MAP: view.weight_map}
        for edit in rule.edits(view):
            yield edit._replace(build=partial(build, stored, edit))

    def build(stored: ShardedContainer, edit: Edit, folder: Path) -> Changes:
        return {**stored.hiding_shards(), **edit.build(folder)}

    return rule._replace(edits=edits)


def _listed_in(stored: ShardedContainer, shard: str) -> list[str]:
    """The tensors that the index lists and that only this shard holds."""
    others = [other.tensors for name, other in stored.shards.items() if name != shard]
    return [
        name
        for name in stored.shards[shard].tensors
        if name in stored.weight_map and not any(name in held for held in others)
    ]


def _sample_first(stored: ShardedContainer) -> list[str]:
    sample = stored.sample_shard()
    return sorted(stored.shards, key=lambda file: file != sample)


def _tensor_gone(stored: ShardedContainer) -> Iterator[Edit]:
    def edit(file: str, name: str) -> Edit:
        shard = stored.shards[file]
        return Edit(
            lambda _: {file: encode_shard(shard, without(shard.tensors, name))}, name, names=(name,), loses=(name,)
        )

    for file in _sample_first(stored):
        if len(stored.shards[file].tensors) > 1:
            yield from (edit(file, name) for name in reversed(_listed_in(stored, file)))


def _shard_copy(stored: ShardedContainer) -> Iterator[Edit]:
    file = stored.sample_shard()
    other = next((name for name in stored.shards if name != file), None)
    if other and (lost := _listed_in(stored, file)):
        detail = f"{file} is a copy of {other}"
        names = (file, other, *lost, *stored.shards[other].tensors)
        yield Edit(lambda _: {file: Span.of(stored.folder / other)}, file, detail, names)


def _shard_unlisted(stored: ShardedContainer) -> Iterator[Edit]:
    def edit(file: str, lost: tuple[str, ...]) -> Edit:
        rest = {name: hidden.get(shard, shard) for name, shard in stored.weight_map.items() if shard != file}
        unlisted = hidden.get(file, file)
        names = (unlisted, *lost, "total_size")
        changes = {**stored.hiding_shards(), **_with_map(stored, rest)}
        return Edit(lambda _: changes, file, f"no entry names {unlisted}", names, loses=lost)

    hidden = stored.hidden_shards()
    for file in _sample_first(stored):
        if len(stored.shards) > 1 and (lost := _listed_in(stored, file)):
            yield edit(file, tuple(lost))


def _other_sharding(stored: ShardedContainer) -> dict[str, str]:
    """A weight map with another count of shards, none of which exists. Empty where there is no such map."""
    count = len(stored.shards) + (1 if len(stored.tensors) > len(stored.shards) else -1)
    shards = shard_names(stored.sample_shard(), count)
    is_new = shards and not any((stored.folder / shard).exists() for shard in shards)
    return assign_shards(stored.tensors, shards) if is_new else {}


def _sharding_rule(name: str, summary: str, assign: Callable[[ShardedContainer], dict[str, str]]) -> Rule:
    def edits(stored: ShardedContainer) -> Iterator[Edit]:
        def build(_: object) -> Changes:
            shards = encode_shards(stored.shards[stored.sample_shard()], stored.tensors, weight_map)
            return {**dict.fromkeys(stored.shards), **shards, **_with_map(stored, weight_map)}

        weight_map = assign(stored)
        if weight_map.keys() == stored.weight_map.keys() and weight_map != stored.weight_map:
            yield Edit(build, stored.file.name)

    return Rule(name, summary, edits)


def _interleaved(stored: ShardedContainer) -> dict[str, str]:
    """Neighbours by name, such as a weight and its scale, are in different shards."""
    return dict(zip(sorted(stored.tensors), cycle(stored.shards)))


def _with_more_metadata(index: Json) -> bytes:
    return dump({**index, METADATA: {**(index.get(METADATA) or {}), "ckptguard": "caf\u00e9"}})


_TEXT_RULES = (
    *index_rules.SYNTAX_RULES,
    text_rule("map-absent", "the index has no `weight_map`", lambda i: dump(without(i, WEIGHT_MAP)), WEIGHT_MAP),
    _map_rule("map-empty", "`weight_map` is empty", lambda _: {}),
    _map_rule("map-list", "`weight_map` is a list of pairs", lambda weight_map: list(weight_map.items())),
    _entry_rule("entry-number", "a shard's name is a number", lambda listed, name: {**listed, name: 1}, WEIGHT_MAP),
)
_SHARD_RULES = (
    *index_rules.SHARD_RULES,
    Rule("tensor-gone", "a listed tensor is gone from its shard", _tensor_gone),
    Rule("shard-copy", "a shard is a copy of another", _shard_copy),
)
FAULTS_OF_SHARDS = {rule.name for rule in _SHARD_RULES}  # the others damage the index alone
INDEX_RULES = (
    *map(_with_hidden_shards, _TEXT_RULES),
    *_SHARD_RULES,
    Rule("shard-unlisted", "a needed shard is never listed", _shard_unlisted),
)
VALID_RULES = (
    *index_rules.VALID_RULES,
    text_rule("index-metadata", "the index's metadata has one more entry", _with_more_metadata),
    _sharding_rule("resharded", "the tensors are in another count of shards", _other_sharding),
    _sharding_rule("interleaved", "every layer is spread over the shards", _interleaved),
)
RULES = {"index": INDEX_RULES, "valid": VALID_RULES, "contents": CONTENTS_RULES}
