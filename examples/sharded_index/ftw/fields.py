"""Strict JSON, and typed access to its fields."""

import json
import math

MAX_INTEGER = 2**63 - 1


class FormatError(ValueError):
    """The checkpoint is malformed. ``field`` is the field or file at fault."""

    def __init__(self, field, problem):
        super().__init__(f"{field}: {problem}")
        self.field = field


def read_json(path):
    """Python's parser takes NaN, huge integers and repeated keys, on none of which readers agree."""
    try:
        return json.loads(
            path.read_bytes().decode("utf-8"),
            object_pairs_hook=_without_repeats,
            parse_int=_within_64_bits,
            parse_float=_finite,
            parse_constant=_finite,
        )
    except (OSError, ValueError, RecursionError) as error:
        raise FormatError(path.name, f"cannot be read as JSON ({error})") from error


def _without_repeats(pairs):
    members = {}
    for key, value in pairs:
        if key in members:
            raise ValueError(f"the key {key!r} is repeated")
        members[key] = value
    return members


def _within_64_bits(text):
    number = int(text)
    if not -MAX_INTEGER - 1 <= number <= MAX_INTEGER:
        raise ValueError(f"{text} does not fit in 64 bits")
    return number


def _finite(text):
    number = float(text)
    if not math.isfinite(number):
        raise ValueError(f"{text} is not a finite number")
    return number


def check_integer(field, value, multiple_of=1):
    # isinstance would let True through.
    if type(value) is not int or not 0 <= value <= MAX_INTEGER:
        raise FormatError(field, f"expected an integer from 0 to 2^63-1, found {value!r}")
    if value % multiple_of:
        raise FormatError(field, f"{value} is not a multiple of {multiple_of}")
    return value


class Fields:
    """One JSON object, and the place where it stands in the index."""

    def __init__(self, place, members):
        if not isinstance(members, dict):
            raise FormatError(place, f"expected an object, found {type(members).__name__}")
        self.place = place
        self.members = members

    def name_of(self, key):
        return f"{self.place}: {key}"

    def get(self, key, kind):
        if key not in self.members:
            raise FormatError(self.name_of(key), "is absent")
        value = self.members[key]
        if type(value) is not kind:
            raise FormatError(self.name_of(key), f"expected {kind.__name__}, found {value!r:.60}")
        return value

    def integer(self, key, multiple_of=1):
        return check_integer(self.name_of(key), self.get(key, int), multiple_of)

    def require(self, key, expected):
        value = self.get(key, type(expected))
        if value != expected:
            raise FormatError(self.name_of(key), f"expected {expected!r}, found {value!r}")

    def objects(self, key):
        return [Fields(f"{key}[{position}]", each) for position, each in enumerate(self.get(key, list))]
