"""Writing a small checkpoint. The whole stream is held in memory."""

import json
from pathlib import Path

from ftw.index import ALIGN, HEADER, INDEX_NAME, padded


def write(folder, tensors, *, shard_limit=2 * ALIGN, kinds=None, metadata=None):
    """``tensors`` maps names to numpy arrays, and ``kinds`` names to a kind other than "weight"."""
    if type(shard_limit) is not int or shard_limit <= 0 or shard_limit % ALIGN:
        raise ValueError(f"shard_limit must be a positive multiple of {ALIGN}, not {shard_limit!r}")
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)

    stream, entries = bytearray(), []
    for name, array in tensors.items():
        kind = (kinds or {}).get(name, "weight")
        place = {"global_off": len(stream), "nbytes": array.nbytes}
        entries.append({"name": name, "kind": kind, "dtype": array.dtype.name, "shape": array.shape, **place})
        stream += array.tobytes().ljust(padded(array.nbytes), b"\0")

    shards = []
    # Tensors that are all empty still get one shard.
    for start in range(0, len(stream) or len(entries[:1]), shard_limit):
        name = f"freetoken-{len(shards):05d}.ftw"
        size = (folder / name).write_bytes(stream[start : start + shard_limit])
        shards.append({"file": name, "global_off": start, "nbytes": size})

    layout = {"shard_limit": shard_limit, "total_bytes": len(stream), "tensors": entries, "shards": shards}
    (folder / INDEX_NAME).write_text(json.dumps({**(metadata or {}), **HEADER, **layout}, allow_nan=False))
    return folder
