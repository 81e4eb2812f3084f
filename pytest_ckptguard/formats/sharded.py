"""A Hugging Face index, whose ``weight_map`` names the shard of each tensor. Any ``shardable`` format may be a shard."""

from collections.abc import Mapping
from pathlib import Path

from pytest_ckptguard.formats.base import Config, Format
from pytest_ckptguard.formats.content import Changes
from pytest_ckptguard.formats.tensor import Tensor

WEIGHT_MAP = "weight_map"


class Sharded(Format):
    name = "Hugging Face shard index"
    suffixes = (".safetensors.index.json", ".bin.index.json")
    is_index = True

    @classmethod
    def recognises(cls, file: Path, head: bytes) -> bool:
        return False

    def encode(self, tensors: Mapping[str, Tensor], config: Config | None) -> Changes:
        return {}
