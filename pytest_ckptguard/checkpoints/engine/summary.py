"""Reduces a number or an array to a few numbers, so that results can be compared without being kept."""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from pytest_ckptguard.formats.tensor import Array, is_float

LONGEST_HASH = 64  # in bytes
_BLOCK = 1 << 16
_BUCKETS = 61  # it has no factor in common with the block, so that no shift leaves a sketch as it was
_KEPT_VALUES = 64
_MIXER = np.uint64(0x9E3779B97F4A7C15)


class Summary(NamedTuple):
    """What is kept of a number or an array. None of it depends on the dtype or on the shape."""

    sums: tuple[float, float, float]  # of the magnitudes and of the values, and the norm
    is_array: bool  # else it may be a count, a shape or a checksum of what is stored
    is_float: bool
    size: int = 1
    # Two count sketches, whose distance estimates that of the arrays. The second leaves out zeros, which may pad it.
    sketches: bytes = b""
    distinct: bytes = b""  # a sample of the values that stays the same however often each is repeated
    member: str = ""  # where it is in its result

    def distance(self, other: "Summary") -> float:
        """Estimate the distance between two arrays, relative to the larger. It shows values that change places."""
        if not (self.sketches and other.sketches):
            return 0.0
        mine, theirs = (np.frombuffer(each.sketches).reshape(2, _BUCKETS) for each in (self, other))
        return float(np.linalg.norm(mine - theirs, axis=1).min()) / (max(self.sums[2], other.sums[2]) or 1.0)


def summarise(value: Any) -> Summary | None:
    """Summarise a number, nested lists of numbers, an array, a torch tensor or bytes. None for anything else."""
    if isinstance(value, bytes | bytearray | memoryview):
        data = bytes(value)
        return summarise(np.frombuffer(data, np.uint8)) if len(data) > LONGEST_HASH else None
    if isinstance(value, list | tuple) and not _holds_numbers(value):
        return None
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        if value.is_floating_point() and value.element_size() < 4:  # numpy cannot take torch's narrow floats
            value = value.float()
    try:
        array = np.asarray(value)
    except (ValueError, TypeError):  # lists of several lengths, or an array that numpy cannot read
        return None
    if array.dtype.kind not in "biuf" and not is_float(array.dtype):
        return None
    # Lists of integers are usually shapes.
    is_array = array.ndim > 1 and is_float(array.dtype) if isinstance(value, list | tuple) else array.ndim > 0
    with np.errstate(all="ignore"):
        return _summary_of(array.reshape(-1), is_array)


def _summary_of(flat: Array, is_array: bool) -> Summary:
    magnitude = total = squares = 0.0
    sketches, smallest, nonzero = np.zeros((2, _BUCKETS)), np.empty(0, np.uint64), 0
    for start in range(0, flat.size, _BLOCK):
        block = flat[start : start + _BLOCK].astype(np.float64)
        if not np.abs(block).max() <= 1e30:
            block = np.clip(np.nan_to_num(block, nan=1e30), -1e30, 1e30)
        magnitude += float(np.abs(block).sum())
        total += float(block.sum())
        squares += float(np.square(block).sum())
        if is_array or flat.size > 1:
            packed = block if block.all() else block[block != 0]
            sketch = _sketch(block, start)
            sketches[0] += sketch
            sketches[1] += sketch if packed is block and nonzero == start else _sketch(packed, nonzero)
            nonzero += packed.size
            smallest = _smallest_hashes(smallest, packed)
    sums = (magnitude, total, math.sqrt(squares))
    kept = sketches.tobytes() if is_array or flat.size > 1 else b""
    return Summary(sums, is_array, is_float(flat.dtype), flat.size, kept, smallest.tobytes())


@cache
def _signs() -> Array:
    return np.tile(np.random.default_rng(0).choice((-1.0, 1.0), _BLOCK), 2)


def _sketch(values: Array, position: int) -> Array:
    """Add each value to a bucket, with a sign. Its position decides both."""
    first = position % _BUCKETS
    signed = np.zeros(-(-(first + values.size) // _BUCKETS) * _BUCKETS)
    signed[first : first + values.size] = values * _signs()[position % _BLOCK :][: values.size]
    buckets: Array = signed.reshape(-1, _BUCKETS).sum(axis=0)
    return buckets


def _smallest_hashes(so_far: Array, values: Array) -> Array:
    hashes = values.view(np.uint64) * _MIXER
    if so_far.size == _KEPT_VALUES:
        hashes = hashes[hashes < so_far[-1]]
    return np.union1d(so_far, hashes)[:_KEPT_VALUES]


def _holds_numbers(items: Sequence[Any]) -> bool:
    """Whether it begins as a flat sequence of numbers does, or as the nested lists of ``tolist``."""
    first = items[0] if items else None
    while isinstance(first, list) and first:
        first = first[0]
    return isinstance(first, int | float)
