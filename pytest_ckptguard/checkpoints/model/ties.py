"""Finds tied tensors: those that are stored twice, so that a checkpoint with either of them is whole."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Mapping
from functools import cache
from itertools import chain

from pytest_ckptguard.checkpoints.model.tensor_names import EMBEDDING, HEAD
from pytest_ckptguard.formats.base import Config
from pytest_ckptguard.formats.content import chunks, first_bytes, read_all
from pytest_ckptguard.formats.tensor import Shape, Tensor

_FLAGS = ("tie_word_embeddings", "tie_embeddings", "tie_weights", "weight_tying")


def find_ties(tensors: Mapping[str, Tensor], config: Config) -> dict[str, str]:
    """Each tensor that repeats another, with the name of that other. ``tensors`` are those outside the layers."""
    is_tied = _tie_flag(config)
    embeddings = sorted(filter(EMBEDDING.search, tensors), key=lambda name: (len(name), name))
    heads = sorted(filter(HEAD.search, tensors))
    # Under other names, only equal matrices are a tie, and not those that are all zeros or ones.
    others = [
        name
        for name in sorted(tensors.keys() - {*embeddings, *heads})
        if len(tensors[name].shape) == 2 and _varies(tensors[name])
    ]
    ties: dict[str, str] = {}
    # The half that loaders read comes first: an embedding before a head, "shared" before "encoder.embed_tokens".
    alike: dict[tuple[Shape, bytes], list[str]] = defaultdict(list)
    digest = cache(_digest)
    for name in (*embeddings, *others, *(heads if is_tied is not False else ())):
        tensor = tensors[name]
        stated = (other for other in embeddings if other not in ties and tensors[other].shape == tensor.shape)
        earlier = alike[tensor.shape, _first_bytes(tensor)]
        equal = (other for other in earlier if digest(tensors[other]) == digest(tensor))
        first = next(chain(stated, equal) if is_tied and HEAD.search(name) else equal, None)
        if first is None:
            earlier.append(name)
        else:
            ties[name] = first
    for name, tensor in tensors.items():
        # A masked language model keeps its head's bias as "predictions.bias" and "predictions.decoder.bias".
        outer = re.sub(r"\.decoder\.bias$", ".bias", name)
        if outer != name and outer in tensors and tensors[outer].shape == tensor.shape and is_tied is not False:
            ties[name] = outer
    return ties


def _tie_flag(config: Config) -> bool | None:
    """True if any part of the config ties the head, and None if none speaks of it."""
    flags = [config[key] for key in _FLAGS if isinstance(config.get(key), bool)]
    flags += [flag for part in config.values() if isinstance(part, dict) and (flag := _tie_flag(part)) is not None]
    return any(flags) if flags else None


def _varies(tensor: Tensor) -> bool:
    """Whether the tensor holds more than one value."""
    width = tensor.dtype.itemsize
    return any(chunk[width:] != chunk[:-width] for chunk in chunks(tensor.content()))


def _first_bytes(tensor: Tensor) -> bytes:
    return read_all(first_bytes(tensor.content(), 256))


def _digest(tensor: Tensor) -> bytes:
    digest = hashlib.sha256()
    for chunk in chunks(tensor.content()):
        digest.update(chunk)
    return digest.digest()
