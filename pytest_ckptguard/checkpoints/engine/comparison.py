"""What comparing two results showed."""

from typing import NamedTuple


class Comparison(NamedTuple):
    """Whether a result is the expected one. Digests, summaries of numbers and model outputs each give one."""

    is_same: bool | None = None  # None where the results were not compared, or could not be
    why_unknown: str = ""
    difference: str = ""  # a sentence with the member that differs, and both values or their distance
    distances: tuple[float, ...] = ()  # of a model's output from each that it was held against, still to be judged
