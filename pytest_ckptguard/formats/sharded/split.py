"""Dealing tensors out to new shards."""

from collections.abc import Mapping

from pytest_ckptguard.formats.base import Format
from pytest_ckptguard.formats.content import Entry
from pytest_ckptguard.formats.tensor import Tensor


def deal(tensors: Mapping[str, Tensor], shards: list[str]) -> dict[str, str]:
    """A weight map that gives each shard about as many tensors as the next."""
    return {name: shards[position * len(shards) // len(tensors)] for position, name in enumerate(tensors)}


def encode_shard(like: Format, tensors: Mapping[str, Tensor]) -> Entry:
    """A file in the format of ``like``, with these tensors."""
    return like.encode(tensors, None)[like.file.name]


def encode_shards(like: Format, tensors: Mapping[str, Tensor], weight_map: Mapping[str, str]) -> dict[str, Entry]:
    held: dict[str, dict[str, Tensor]] = {}
    for name, shard in weight_map.items():
        held.setdefault(shard, {})[name] = tensors[name]
    return {shard: encode_shard(like, part) for shard, part in held.items()}
