"""Tells whether two results are of the same model, where one checkpoint states it differently.

A loader may rightly return what it read as it was stored. So each number and array of a result is reduced to a
summary, and names, order, dtypes and text are left out.
"""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from pytest_ckptguard.faults.case import Restatement
from pytest_ckptguard.formats.tensor import is_float

Sums = tuple[float, float, float]

_LONGEST_HASH = 64  # in bytes
_BLOCK = 1 << 20
_MOST_UNEQUAL = 1000  # matching them takes the square of this
_EXACT = 1e-12
# A loader may sum in another order, or compute in the dtype that is stored.
_TOLERANCES = {"config": _EXACT, "names": 1e-6, "tensors": 1e-5, "dtypes": 0.05}


class Summary(NamedTuple):
    """Three sums over a number or an array. They do not depend on its shape, or on zeros that pad it."""

    magnitude: float
    total: float
    norm: float
    is_array: bool  # else it is a number or a flat list, and may be a count or a checksum of what is stored
    is_float: bool


def summarise(value: Any) -> Summary | None:
    """Summarise a number, nested lists of numbers, an array, a torch tensor or bytes. None for anything else."""
    if isinstance(value, bytes | bytearray | memoryview):
        data = bytes(value)
        return summarise(np.frombuffer(data, np.uint8)) if len(data) > _LONGEST_HASH else None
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
    magnitude = total = squares = 0.0
    flat = array.reshape(-1)
    with np.errstate(all="ignore"):
        for start in range(0, flat.size, _BLOCK):
            block = np.clip(np.nan_to_num(flat[start : start + _BLOCK].astype(np.float64), nan=1e30), -1e30, 1e30)
            magnitude += float(np.abs(block).sum())
            total += float(block.sum())
            squares += float(np.square(block).sum())
    is_array = array.ndim > (1 if isinstance(value, list | tuple) else 0)
    return Summary(magnitude, total, math.sqrt(squares), is_array, is_float(array.dtype))


def is_same_model(control: Sequence[Summary], form: Sequence[Summary], restatement: Restatement) -> bool | None:
    """Compare the summaries of two results. None if they cannot tell."""
    first, second = (_comparable(summaries, restatement.of) for summaries in (control, form))
    if not first:
        return None
    unshared = [summary[:3] for summary in map(summarise, restatement.unshared()) if summary]
    lost, gained = _without(first - second, unshared), _without(second - first, unshared)
    if len(lost) != len(gained):
        return False
    if len(lost) > _MOST_UNEQUAL:
        return None
    for sums in gained:
        distances = [_distance(sums, other) for other in lost]
        if min(distances) > _TOLERANCES[restatement.of]:
            return False
        del lost[distances.index(min(distances))]
    return True


def _holds_numbers(value: Any) -> bool:
    while isinstance(value, list | tuple) and value:
        value = value[0]
    return isinstance(value, int | float)


def _comparable(summaries: Iterable[Summary], restated: str) -> Counter[Sums]:
    def counts(summary: Summary) -> bool:
        if restated == "dtypes":  # integers may be the bytes of a tensor, or their count
            return summary.is_float
        if restated == "names":
            return summary.is_float or summary.is_array
        return restated == "config" or summary.is_array

    return Counter(summary[:3] for summary in summaries if counts(summary))


def _without(found: Counter[Sums], unshared: Sequence[Sums]) -> list[Sums]:
    return [sums for sums in found.elements() if all(_distance(sums, other) > 1e-6 for other in unshared)]


def _distance(first: Sums, second: Sums) -> float:
    """The largest difference of their sums, as a share of their size."""
    magnitude, norm = max(first[0], second[0]), max(first[2], second[2])
    if not magnitude or not norm:
        return 0.0
    linear = max(abs(first[0] - second[0]), abs(first[1] - second[1])) / magnitude
    return max(linear, abs(first[2] - second[2]) / norm)
