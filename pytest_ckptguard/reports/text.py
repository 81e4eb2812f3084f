"""Words and strings that every report shares. Names and messages come from checkpoints, so they may hold anything."""

from collections.abc import Iterable

from pytest_ckptguard.results import DEFAULT_FAMILY, NORMAL, OPTIMIZED, CaseResult

MODE_NAMES = {NORMAL: "python", OPTIMIZED: "python -O"}
ELLIPSIS = "..."
MAX_NAMES = 3  # a longer list is given as a count


def printable(text: str) -> str:
    """One line, with control characters, invisible marks and lone surrogates spelled as Python escapes."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def shortened(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - len(ELLIPSIS)] + ELLIPSIS


def counted(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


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
