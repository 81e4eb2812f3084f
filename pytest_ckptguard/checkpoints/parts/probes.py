"""Changes to one part that show whether a loader uses it. They are tried, and never judged."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from pytest_ckptguard.checkpoints.parts.part import Kind, Part
from pytest_ckptguard.formats.content import Changes, Span, chunks
from pytest_ckptguard.formats.pytorch.container import TorchSaved
from pytest_ckptguard.formats.tensor import Array, Tensor

# No reader of JSON, YAML or tensors takes this, and none takes its first bytes for the length of a large buffer.
_JUNK = b"\x01" + bytes(7) + b"{ckptguard"


def as_junk(part: Part) -> Changes:
    """The part holds something that cannot be read. Of an index, the shards stay."""
    stored = part.layout.format
    if Kind.FILE in part.kind or part.is_config_file:
        return {part.file: _JUNK}
    if Kind.CONFIG in part.kind:
        return part.layout.with_config({"ckptguard": "junk"})
    if isinstance(stored, TorchSaved) and stored.key:
        return part.layout.placed(stored.at_key(stored.key).with_node("ckptguard"))
    return removed(part)


def with_other_contents(part: Part) -> Changes:
    """The file is well-formed, and holds nothing of what it held."""
    stored = part.layout.format
    if part.is_config_file:
        return part.layout.with_config({"ckptguard": "junk"})
    return part.layout.placed(stored.files_with("ckptguard")) if isinstance(stored, TorchSaved) else as_junk(part)


def with_junk_shards(part: Part) -> Changes:
    """Every file that an index lists holds something that cannot be read."""
    return {name: _JUNK for name in part.listed_names if name != part.file}


def removed(part: Part) -> Changes:
    """The part is absent."""
    stored = part.layout.format
    if Kind.FILE in part.kind or part.is_config_file:
        return {part.file: None}
    if isinstance(stored, TorchSaved) and stored.key:
        return part.layout.placed(stored.at_key(stored.key).without_node())
    return part.layout.with_tensors({})


def without_last_byte(part: Part) -> Changes:
    """The file lacks the last byte of its data."""
    stored = part.layout.format
    return {part.file: Span(stored.file, 0, max(stored.files[stored.file.name].data_end - 1, 0))}


def with_other_integers(part: Part) -> Changes:
    """The config is well-formed, and every integer in it is larger."""
    return part.layout.with_config(_larger(part.layout.config))


def with_other_values(part: Part) -> Changes:
    """The weights are still valid, and every value in them is different."""
    tensors = part.layout.format.tensors
    return part.layout.with_tensors({name: changed_tensor(tensor) for name, tensor in tensors.items()})


def changed_tensor(tensor: Tensor) -> Tensor:
    """The tensor with every value different and finite."""

    def content() -> Iterator[bytes]:
        rest = b""
        for chunk in chunks(tensor.content()):
            data = rest + chunk
            values = np.frombuffer(data, tensor.dtype, len(data) // tensor.dtype.itemsize)
            rest = data[values.nbytes :]
            # In a quantised block, the lowest bit of a byte is never the top of a scale's exponent.
            yield (values ^ 1 if tensor.packing else _other_values(values)).tobytes()

    return replace(tensor, content=content)


def _other_values(values: Array) -> Array:
    """Far enough to survive a cast to a narrower type. What was positive, or an index in range, stays so."""
    if values.dtype == np.bool_:
        return ~values
    with np.errstate(all="ignore"):
        if values.dtype.kind in "iu":
            return np.where(values > 0, values - 1, values + 1).astype(values.dtype)
        wide = values.astype(np.float32) if values.dtype.itemsize < 4 else values
        finite = np.where(np.isfinite(wide), wide, 0)
        return np.where(np.abs(finite) > 1, finite / 2, finite + 1).astype(values.dtype)


def _larger(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _larger(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_larger(item) for item in value]
    return value + 1 if type(value) is int else value
