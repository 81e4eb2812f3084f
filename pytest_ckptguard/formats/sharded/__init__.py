"""The Hugging Face shard index format."""

from pytest_ckptguard.formats.sharded.container import INDEX_SUFFIX, ShardedContainer, index_name, reshard
from pytest_ckptguard.formats.sharded.rules import RULES

__all__ = ["INDEX_SUFFIX", "Sharded", "index_name", "reshard"]


class Sharded(ShardedContainer):
    """The reader and writer, with the rules that the catalogue applies."""

    rules = RULES
