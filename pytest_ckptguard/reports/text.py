"""Words and strings that every report shares. Names and messages come from checkpoints, so they may hold anything."""

from collections.abc import Iterable

from pytest_ckptguard.results import DEFAULT_FAMILY, NORMAL, OPTIMIZED, CaseResult
from pytest_ckptguard.text import counted as counted
from pytest_ckptguard.text import printable as printable
from pytest_ckptguard.text import shortened as shortened

MODE_NAMES = {NORMAL: "python", OPTIMIZED: "python -O"}
MAX_NAMES = 3  # a longer list is given as a count


def some_of(names: Iterable[str], noun: str, plural: str = "") -> str:
    """The names themselves while they are few, else their count."""
    distinct = sorted(set(names))
    return ", ".join(distinct) if len(distinct) <= MAX_NAMES else counted(len(distinct), noun, plural)


def families(names: Iterable[str]) -> str:
    """Empty for the default family alone."""
    distinct = set(names)
    return "" if distinct == {DEFAULT_FAMILY} else some_of(distinct, "family", "families")


def what_the_loader_said(case: CaseResult, limit: int) -> str:
    return shortened(": ".join(filter(None, (case.error, case.message, case.detail))), limit)


def example_in_words(case: CaseResult) -> str:
    family = "" if case.family == DEFAULT_FAMILY else f"{case.family}: "
    return f"e.g. {family}{case.description}"
