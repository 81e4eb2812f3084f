"""The words of a Hugging Face index, and the names of its shards."""

import re

WEIGHT_MAP = "weight_map"
METADATA = "metadata"
INDEX_SUFFIX = ".index.json"


def shard_names(like: str, count: int) -> list[str]:
    """The usual names of ``count`` shards; ``like`` is the name of the single file, or of a shard."""
    stem, dot, suffix = like.rpartition(".") if "." in like else (like, "", "")
    stem = re.sub(r"-\d+-of-\d+$", "", stem)
    return [f"{stem}-{number:05d}-of-{count:05d}{dot}{suffix}" for number in range(1, count + 1)]
