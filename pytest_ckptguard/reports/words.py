"""The words that every report uses for modes, verdicts, families and cases."""

from collections.abc import Iterable

from pytest_ckptguard.support.results import DEFAULT_FAMILY, NORMAL, OPTIMIZED, CaseResult
from pytest_ckptguard.support.text import counted, shortened

MAX_NAMES = 3  # a longer list is given as a count
MODE_NAMES = {NORMAL: "python", OPTIMIZED: "python -O"}
MEANINGS = {
    "rejected": "the loader refused it",
    "vague": "the refusal names neither what is wrong nor the wrong value",
    "incidental": "no check of the project caught it; a library failed on it by chance",
    "unused": "the loader never uses this tensor",
    "accepted": "the loader took it without an error",
    "assert": "only an assert stopped it, and python -O removes asserts",
    "wrong-error": "the loader failed with an error that does not count as a refusal",
    "crashed": "the loader killed its process or ran out of memory",
    "hung": "the loader did not finish in time",
    "loaded": "it loaded, with the same result as the valid checkpoint",
    "loaded-unchecked": "it loaded, but its result was not compared",
    "refused": "the loader refused a valid checkpoint",
    "declined": "the loader does not support this form of the model",
    "changed": "a valid checkpoint loaded with another result",
    "skipped": "the case was not run",
}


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


def example_in_words(case: CaseResult) -> str:
    """Give the family, the fault and what the loader did, as one phrase."""
    family = "" if case.family == DEFAULT_FAMILY else f"{case.family}: "
    return f"{family}{case.description} -> {case.error or case.verdict}"
