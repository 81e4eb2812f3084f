"""The numbers, texts and arrays in a result, by name, so that a report can say how two results differ."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from pytest_ckptguard.support.text import counted, shortened

ROOT = "result"
_SAMPLE_SIZE = 4096  # values that are kept of an array, since a result may be a whole model
_MAX_SHOWN = 60
_ROUNDING = 0.02  # of 16 bits, relative to the norm


class Member(NamedTuple):
    """One value of a result."""

    digest: bytes
    shown: str  # the value, or an array's dtype and shape
    sample: Any = None  # evenly spaced values of an array
    is_text: bool = False  # it is a text or a hash, of which no summary is made
    is_partial: bool = False  # the sample leaves out some values

    @classmethod
    def of_array(cls, digest: bytes, dtype: str, array: Any) -> "Member":
        """Describe an array of numpy or torch."""
        flat = array.reshape(-1)
        sample = flat[:: len(flat) // _SAMPLE_SIZE + 1]
        kept = sample.clone() if hasattr(sample, "clone") else sample.copy()
        return cls(digest, f"{dtype} of shape {tuple(array.shape)}", kept, is_partial=len(kept) < len(flat))


def difference(expected: Mapping[str, Member], found: Mapping[str, Member], suspects: Sequence[str] = ()) -> str:
    """Say in a sentence how ``found`` differs. Only the members that ``suspects`` names count, if it names any."""
    names = list(suspects or {**expected, **found})
    differing = [name for name in names if name not in expected or name not in found or _differs(name, expected, found)]
    if not differing:
        return f"{names[0] if suspects else 'the result'} is not the same as for the valid checkpoint"
    # A member that both have shows the most.
    name = min(differing, key=lambda name: (name not in expected or name not in found, name not in expected))
    others = f", and {counted(len(differing) - 1, 'more member differs', 'more members differ')}"
    return _in_words(name, expected.get(name), found.get(name)) + (others if len(differing) > 1 else "")


def far_apart(expected: Mapping[str, Member], found: Mapping[str, Member]) -> list[str]:
    """Name the arrays of both results that differ by more than rounding."""
    shared = (name for name in expected if name in found and _differs(name, expected, found))
    return [name for name in shared if _is_far(expected[name].sample, found[name].sample)]


def _is_far(first: Any, second: Any) -> bool:
    if first is None or second is None or len(first) < 2:  # a single number may be a count of the loads
        return False
    try:
        first, second = _as_numbers(first), _as_numbers(second)
    except (TypeError, ValueError):
        return False
    with np.errstate(all="ignore"):
        return len(first) != len(second) or bool(np.linalg.norm(first - second) > _ROUNDING * np.linalg.norm(first))


def _differs(name: str, expected: Mapping[str, Member], found: Mapping[str, Member]) -> bool:
    return expected[name].digest != found[name].digest


def _in_words(name: str, expected: Member | None, found: Member | None) -> str:
    right, wrong = (shortened(member.shown, _MAX_SHOWN) if member else "absent" for member in (expected, found))
    if right != wrong or not expected or not found:
        return f"{name} is {wrong}, and should be {right}"
    if expected.sample is None or found.sample is None:
        return f"{name} has other contents"
    try:
        first, second = _as_numbers(expected.sample), _as_numbers(found.sample)
    except (TypeError, ValueError):  # an array of texts or records
        return f"{name} has other contents"
    with np.errstate(all="ignore"):
        gaps = np.nan_to_num(np.abs(second - first), nan=np.inf)
        gaps[(first == second) | (np.isnan(first) & np.isnan(second))] = 0
        if not gaps.any():
            return f"{name} has other values in a few places"
        worst = int(gaps.argmax())
        bound = "at least" if found.is_partial else "up to"
        return f"{name} is off by {bound} {gaps[worst]:.3g}: it has {second[worst]:.6g} in place of {first[worst]:.6g}"


def _as_numbers(sample: Any) -> Any:
    values = np.array(sample.tolist())  # by way of a list, since numpy cannot take torch's narrow floats
    return values if values.dtype.kind == "c" else values.astype(np.float64)
