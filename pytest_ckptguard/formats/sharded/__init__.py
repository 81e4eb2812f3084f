"""The Hugging Face shard index format."""

from collections.abc import Iterator

from pytest_ckptguard.formats.base import Edit, Format, Rule
from pytest_ckptguard.formats.sharded.container import ShardedContainer, index_name, reshard
from pytest_ckptguard.formats.sharded.rules import RULES

__all__ = ["Sharded", "index_name", "reshard"]


class Sharded(ShardedContainer):
    """The reader and writer, with the rules that the catalogue applies."""

    rules = RULES

    def edits(self, group: str) -> Iterator[tuple[Rule, Edit]]:
        """Other contents need another index, so a shard's own rules for them do not apply."""
        return Format.edits(self, group) if group == "contents" else super().edits(group)
