"""Tells whether two results are of the same model, where one checkpoint states it differently.

A loader may rightly return what it read as it was stored. So each number and array of a result is reduced to a
summary, and names, order, dtypes and text are left out.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from pytest_ckptguard.checkpoints.faults.case import (
    Restated,
    Restatement,
)
from pytest_ckptguard.formats.tensor import is_float

Sums = tuple[float, float, float]

_LONGEST_HASH = 64  # in bytes
_BLOCK = 1 << 20
# A loader may sum in another order, or compute in the dtype that is stored.
_TOLERANCES = {"config": 1e-12, "metadata": 1e-5, "names": 1e-4, "tensors": 1e-4, "heads": 0.01, "dtypes": 0.25}
_ROUNDING_OF_A_CAST = 0.01  # a loader may return a stored buffer in 16 bits


class Summary(NamedTuple):
    """Three sums over a number or an array. They do not depend on its shape, or on zeros that pad it."""

    magnitude: float
    total: float
    norm: float
    is_array: bool  # else it may be a count, a shape or a checksum of what is stored
    is_float: bool
    member: str = ""  # its name in the result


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
    # Lists of integers are usually shapes.
    is_array = array.ndim > 1 and is_float(array.dtype) if isinstance(value, list | tuple) else array.ndim > 0
    return Summary(magnitude, total, math.sqrt(squares), is_array, is_float(array.dtype))


def unshared_members(control: Sequence[Summary], form: Sequence[Summary], restatement: Restatement) -> list[str] | None:
    """Name the members of either result whose numbers the other lacks. None if the control's cannot be compared."""
    first, second = (_comparable(summaries, restatement.of) for summaries in (control, form))
    if not first:
        return None
    if restatement.of == "dtypes" and len(first) != len(second):
        return sorted({each.member for each in control} ^ {each.member for each in form}) or [control[0].member]
    unshared = [summary[:3] for summary in map(summarise, _with_bytes(restatement.unshared())) if summary]
    tolerance = _TOLERANCES[restatement.of]
    unmatched = _unmatched(first, second, tolerance) + _unmatched(second, first, tolerance)
    if restatement.of == "heads":  # a loader may repeat an array for each head
        shared = list(map(_per_copy, first)), list(map(_per_copy, second))
        unmatched = [sums for sums in unmatched if any(_unmatched([_per_copy(sums)], side, 1e-6) for side in shared)]
    unmatched = _unmatched(unmatched, unshared, _ROUNDING_OF_A_CAST if restatement.of == "tensors" else 1e-6)
    return list(dict.fromkeys(summary.member for summary in (*control, *form) if summary[:3] in unmatched))


def member_with(summaries: Sequence[Summary], number: float) -> str:
    """Name a member of a result that is this number itself, and no array. Empty if there is none."""
    is_it = (each for each in summaries if not each.is_array and not _unmatched([(number,) * 3], [each[:3]], 1e-6))
    return next((summary.member for summary in is_it), "")


def _per_copy(sums: Sums) -> Sums:
    """Sums that stay the same however often an array is repeated."""
    magnitude, total, norm = sums
    scale = (norm / magnitude) ** 2 if magnitude else 0.0
    return magnitude * scale, total * scale, magnitude * scale


def _with_bytes(values: Iterable[Any]) -> Iterator[Any]:
    """Each value, and the bytes of each array, since a reader may return those undecoded."""
    for value in values:
        yield value
        if isinstance(value, np.ndarray):
            yield np.frombuffer(value.tobytes(), np.uint8)


def _holds_numbers(items: Sequence[Any]) -> bool:
    """Whether it begins as a flat sequence of numbers does, or as the nested lists of ``tolist``."""
    first = items[0] if items else None
    while isinstance(first, list) and first:
        first = first[0]
    return isinstance(first, int | float)


def _comparable(summaries: Iterable[Summary], restated: Restated) -> list[Sums]:
    """The summaries that cannot be counts, checksums or bytes of what is restated."""

    def counts(summary: Summary) -> bool:
        return {
            "config": True,
            "names": summary.is_array or summary.is_float,
            "tensors": summary.is_array,
            "metadata": summary.is_array and summary.is_float,
            "heads": summary.is_array and summary.is_float,
            "dtypes": summary.is_array and summary.is_float,
        }[restated]

    return [summary[:3] for summary in summaries if counts(summary)]


def _unmatched(wanted: Sequence[Sums], found: Sequence[Sums], tolerance: float) -> list[Sums]:
    table, unmatched = np.array(found).reshape(-1, 3), []
    for sums in set(wanted) - set(found):
        # The signed total may be near zero, so it is measured against the magnitude.
        sizes = np.maximum(table[:, [0, 0, 2]], (sums[0], sums[0], sums[2]))
        if not (np.abs(table - sums) <= tolerance * sizes).all(axis=1).any():
            unmatched.append(sums)
    return unmatched
