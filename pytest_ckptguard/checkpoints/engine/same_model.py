"""Tells whether two results are of the same model, also where one checkpoint states it differently.

A loader may rightly return what it read as it was stored, under other names and in other dtypes. So each number and
array of one result is looked for anywhere in the other. A difference that a right loader could show too is neither
the same model nor another: the comparison then says why it cannot tell.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from pytest_ckptguard.checkpoints.engine.comparison import Comparison
from pytest_ckptguard.checkpoints.engine.digest import Digest
from pytest_ckptguard.checkpoints.engine.members import difference
from pytest_ckptguard.checkpoints.engine.summary import Summary, summarise
from pytest_ckptguard.checkpoints.faults.case import Restated, Restatement


class Tolerance(NamedTuple):
    """Relative differences. A loader may sum in another order, or compute in the dtype that is stored."""

    same: float  # up to this, two arrays are the same
    other: float  # past this, they are not


_TOLERANCES = {
    "config": Tolerance(1e-12, 1e-12),
    "metadata": Tolerance(1e-5, 1e-5),
    "names": Tolerance(1e-4, 1e-4),
    "convention": Tolerance(1e-4, 1e-4),
    "tensors": Tolerance(1e-4, 1e-4),
    "heads": Tolerance(1e-4, 0.01),
    "dtypes": Tolerance(0.02, 0.25),
}
_ROUNDING_OF_A_CAST = 0.01  # a loader may return a stored buffer in 16 bits
_KEEP_THE_ORDER = ("config", "dtypes")  # the tensors keep their names and their files
_POSITION = re.compile(r"\[\d+\]")
_NO_NUMBERS = "the result holds no numbers by which this form could be compared with the control"
_UNSURE = "the result differs from the control's in a way that a right loader's might too"


class _Match(IntEnum):
    """How well a number or an array is found in the other result."""

    SAME = 0
    UNSURE = 1
    MOVED = 2  # it has such values, in other places
    OTHER = 3


def compare(expected: Digest, found: Digest, restatement: Restatement | None) -> Comparison:
    """Compare the result of a case with that of its control. Without a restatement, they must be equal."""
    if found.value == expected.value:
        return Comparison(True)
    if restatement is None or found.is_none:
        return Comparison(False, difference=found.why_unread or difference(expected.members, found.members))
    if not found.value or not any(_is_proof(summary, restatement.of) for summary in expected.summaries):
        return Comparison(why_unknown=found.why_unread or _NO_NUMBERS)
    unshared = list(restatement.unshared())
    wrong, unsure = _differing_numbers(expected.summaries, found.summaries, restatement.of, unshared)
    if wrong and restatement.of != "convention":
        return Comparison(False, difference=difference(expected.members, found.members, wrong))
    unsure = wrong or unsure or _differing_texts(expected, found, unshared)
    if unsure:
        return Comparison(why_unknown=_UNSURE, difference=difference(expected.members, found.members, unsure))
    return Comparison(True)


def member_with(summaries: Sequence[Summary], number: float) -> str:
    """Name a member of a result that is this number itself, and no array. Empty if there is none."""
    numbers = [summary for summary in summaries if not summary.is_array]
    wanted = Summary((number,) * 3, is_array=False, is_float=True)
    return next((summary.member for summary in _Table(numbers).near(wanted, 1e-6)), "")


class _Table:
    """Summaries, in which those with about the same sums can be looked up."""

    def __init__(self, summaries: Iterable[Summary]) -> None:
        self._summaries = list(summaries)
        self._sums = np.array([summary.sums for summary in self._summaries]).reshape(-1, 3)
        self._exact = {(summary.sums, summary.sketches) for summary in self._summaries}

    def near(self, wanted: Summary, tolerance: float) -> list[Summary]:
        magnitude, _, norm = wanted.sums
        # The signed total may be near zero, so it is measured against the magnitude.
        sizes = np.maximum(self._sums[:, [0, 0, 2]], (magnitude, magnitude, norm))
        is_near = (np.abs(self._sums - wanted.sums) <= tolerance * sizes).all(axis=1)
        return [self._summaries[row] for row in np.flatnonzero(is_near)]

    def match(self, wanted: Summary, restated: Restated) -> _Match:
        if (wanted.sums, wanted.sketches) in self._exact:
            return _Match.SAME
        # With other counts of heads, an array may hold the same values more often, however its loader joins them.
        if restated == "heads" and any(_repeats(wanted, other) for other in self._summaries):
            return _Match.SAME
        same, other = _TOLERANCES[restated]
        if any(wanted.distance(near) <= same for near in self.near(wanted, same)):
            return _Match.SAME
        distances = [wanted.distance(near) for near in self.near(wanted, other)]
        if not distances:
            return _Match.OTHER
        return _Match.MOVED if min(distances) > max(2 * other, 0.01) else _Match.UNSURE


def _differing_numbers(
    control: Sequence[Summary], form: Sequence[Summary], restated: Restated, unshared: Iterable[Any]
) -> tuple[list[str], list[str]]:
    """Name the members that prove another model, and those whose difference proves nothing."""
    # The integers of a result may count what is restated, such as tensors, heads or bytes.
    sides = [
        [each for each in side if restated == "config" or each.is_array or each.is_float] for side in (control, form)
    ]
    stored_once = _Table(filter(None, map(summarise, _with_bytes(unshared))))
    rounding = _ROUNDING_OF_A_CAST if restated == "tensors" else 1e-6
    wrong: list[str] = []
    unsure: list[str] = []
    for side, others in (sides, sides[::-1]):
        table, namesakes = _Table(others), {other.member: other for other in others}
        for summary in side:
            match = _match_beside(summary, namesakes.get(summary.member), table, restated)
            has_moved = match is _Match.MOVED and summary.member in namesakes
            if match is _Match.SAME or (not has_moved and stored_once.near(summary, rounding)):
                continue
            is_other = match is _Match.OTHER or (has_moved and _has_fixed_place(summary.member, restated))
            (wrong if is_other and _is_proof(summary, restated) else unsure).append(summary.member)
    return list(dict.fromkeys(wrong)), list(dict.fromkeys(unsure))


def _match_beside(summary: Summary, namesake: Summary | None, table: _Table, restated: Restated) -> _Match:
    """Look for a member in the other result. An array that both have under one name must be found under that."""
    anywhere = table.match(summary, restated)
    if anywhere is not _Match.SAME or namesake is None or not summary.is_array or summary.size < 2:
        return anywhere
    in_place = _Table([namesake]).match(summary, restated)
    # In a list of another length, the members have only shifted.
    has_shifted = in_place is _Match.OTHER and summary.size != namesake.size
    return _Match.SAME if has_shifted else min(in_place, _Match.MOVED)


def _has_fixed_place(member: str, restated: Restated) -> bool:
    """A list, or an array that joins several tensors, may follow the order of their names or of their storage."""
    return restated in _KEEP_THE_ORDER or (member.endswith("']") and not _POSITION.search(member))


def _repeats(one: Summary, other: Summary) -> bool:
    return one.is_array and one.size != other.size and one.distinct == other.distinct


def _is_proof(summary: Summary, restated: Restated) -> bool:
    """Whether it cannot be a count, a checksum or the bytes of what is restated."""
    if restated == "config":
        return True
    if restated in ("names", "convention"):
        return summary.is_array or summary.is_float
    return summary.is_array and (summary.is_float or restated == "tensors")


def _differing_texts(control: Digest, form: Digest, unshared: Iterable[Any]) -> list[str]:
    """Name the texts and hashes that only one result has, unless only one checkpoint stores them."""
    stored_once = {repr(value) for value in unshared if isinstance(value, str)}
    first, second = ({name: m for name, m in each.members.items() if m.is_text} for each in (control, form))
    shared = {member.digest for member in first.values()} & {member.digest for member in second.values()}
    texts = (*first.items(), *second.items())
    return list(dict.fromkeys(name for name, m in texts if m.digest not in shared and m.shown not in stored_once))


def _with_bytes(values: Iterable[Any]) -> Iterator[Any]:
    """Each value, and the bytes of each array, since a reader may return those undecoded."""
    for value in values:
        yield value
        if isinstance(value, np.ndarray):
            yield np.frombuffer(value.tobytes(), np.uint8)
