"""Reading one set of weights, in whichever format it is."""

from pathlib import Path

from . import ftw, names
from .gguf import read_gguf
from .gguf_types import TENSOR_TYPES
from .info import Unchecked, Weights
from .other_formats import check_other_file
from .safetensors import read_safetensors
from .sharded import read_sharded

_NOT_PARSED = "its format is not parsed, so it was checked only for signs of a failed download"


def read_weights(root: Path, name: str, strict: bool) -> Weights:
    """Read and check the file ``name`` in ``root``, and the files that it lists or is split into."""
    if name.endswith(ftw.INDEX_NAME):
        return ftw_weights(root, name, strict)
    if names.is_index(name):
        return read_sharded(root, name, strict)
    found = (
        name.rpartition(".")[2] if name.endswith((".safetensors", ".gguf")) else check_other_file(root, name, strict)
    )
    if found == "safetensors":
        header = read_safetensors(root, name)
        return Weights(name, found, (name,), header.tensors, header.metadata or {})
    if found == "gguf":
        parts = read_gguf(root, name, strict)
        first = next(iter(parts))
        tensors = {key: tensor for part in parts.values() for key, tensor in part.tensors.items()}
        return Weights(first, found, tuple(parts), tensors, parts[first].metadata)
    return Weights(name, "other", (name,))


def ftw_weights(root: Path, name: str, strict: bool) -> Weights:
    """Read and check an FTW index, whatever its name."""
    index = ftw.read_ftw(root, name, strict)
    shards = [ftw.shard_path(name, shard) for shard in ftw.in_stream_order(index["shards"])]
    metadata = {key: value for key, value in index.items() if key not in ftw.HEADER and key not in ftw.TOP_FIELDS}
    return Weights(name, "ftw", (name, *shards), ftw.ftw_tensors(index, name), metadata)


def unchecked_in(weights: Weights) -> list[Unchecked]:
    """What could not be checked of weights that were read."""
    if weights.format == "other":
        return [Unchecked(file, _NOT_PARSED) for file in weights.files[1:] or weights.files]
    if weights.format != "gguf":
        return []
    known = {kind.dtype for kind in TENSOR_TYPES.values()}
    return [
        Unchecked(tensor.file, f"the size of its {tensor.dtype} is not known to this version", name)
        for name, tensor in weights.tensors.items()
        if tensor.dtype not in known
    ]
