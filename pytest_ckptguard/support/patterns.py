"""Patterns over case ids, in which only ``*`` and ``?`` are special."""

import re
from collections.abc import Iterable
from functools import cache


def matches(pattern: str, case_id: str) -> bool:
    return _compiled(pattern).fullmatch(case_id) is not None


def matches_any(patterns: Iterable[str], case_id: str) -> bool:
    return any(matches(pattern, case_id) for pattern in patterns)


def may_match_in(pattern: str, group: str) -> bool:
    """Tell whether any case of this group could match."""
    literal = re.split(r"[*?]", pattern, maxsplit=1)[0]
    return literal.startswith(f"{group}/") or (literal != pattern and f"{group}/".startswith(literal))


@cache
def _compiled(pattern: str) -> re.Pattern[str]:
    return re.compile("".join({"*": ".*", "?": "."}.get(char) or re.escape(char) for char in pattern), re.DOTALL)
