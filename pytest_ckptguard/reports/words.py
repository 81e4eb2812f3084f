"""The words that every report uses for modes, verdicts, families and cases."""

from collections.abc import Iterable

from pytest_ckptguard.support.results import DEFAULT_FAMILY, NORMAL, OPTIMIZED, CaseResult
from pytest_ckptguard.support.text import counted, shortened
from pytest_ckptguard.support.verdicts import Verdict

MAX_NAMES = 3  # a longer list is given as a count
MAX_DESCRIPTION = 240
MAX_SAID = 200
MODE_NAMES = {NORMAL: "python", OPTIMIZED: "python -O"}


def some_of(names: Iterable[str], noun: str, plural: str = "") -> str:
    """List the names while they are few, and else count them."""
    distinct = sorted(set(names))
    return ", ".join(distinct) if len(distinct) <= MAX_NAMES else counted(len(distinct), noun, plural)


def families(names: Iterable[str]) -> str:
    """List or count the families. A project that names none gets an empty string."""
    distinct = set(names)
    return "" if distinct == {DEFAULT_FAMILY} else some_of(distinct, "family", "families")


def what_the_loader_said(case: CaseResult, limit: int) -> str:
    return shortened(": ".join(filter(None, (case.error, case.message, case.detail))), limit)


def difference_of(case: CaseResult) -> str | None:
    """Say how the result of a `changed` case differs. Any other case has no difference."""
    return (case.difference or case.detail) if case.verdict == Verdict.CHANGED else None


def what_it_is(case: CaseResult) -> str:
    """Describe the case's checkpoint, and say who publishes such ones."""
    description = shortened(case.description, MAX_DESCRIPTION)
    return f"{description} (published by {case.published_by})" if case.published_by else description


def in_one_line(text: str) -> str:
    return shortened(" ".join(text.split()), MAX_SAID)


def example_in_words(case: CaseResult) -> str:
    """Give the family, the fault and what the loader did, as one phrase."""
    family = "" if case.family == DEFAULT_FAMILY else f"{case.family}: "
    outcome = case.error or case.verdict
    if case.verdict in (Verdict.REFUSED, Verdict.DECLINED) and case.message:  # why it refuses is the point
        outcome = in_one_line(f"{outcome}: {case.message}")
    if case.verdict == Verdict.DECLINED and case.gap and case.detail:
        outcome += f" ({case.detail})"
    return f"{family}{what_it_is(case)} -> {outcome}"
