"""Decide from the bytes alone that a file holds no finding. Most hold none, and parsing costs a hundred times more."""

import re

from pytest_ckptguard.guard.source import decode, encoding_of

# A statement starts a line, or follows a colon or a semicolon. The word comes first so that the search is quick.
_ASSERT = re.compile(rb"assert(?![A-Za-z0-9_])")
_BEFORE_A_STATEMENT = b"\r\n:;\xbf"  # the last ends a byte order mark
_OPTIMIZE = re.compile(rb"optimize\b")


def might_hold_finding(data: bytes) -> bool:
    if b"\0" in data:
        return True
    if not encoding_of(data).startswith("utf-8"):
        data = decode(data).encode(errors="replace")
    return _might_assert(data) or b"ckptguard" in data or might_read_mode(data)


def might_read_mode(data: bytes) -> bool:
    return b"__debug__" in data or (_OPTIMIZE.search(data) is not None and b"flags" in data)


def _might_assert(data: bytes) -> bool:
    for match in _ASSERT.finditer(data):
        before = match.start() - 1
        while before >= 0 and data[before] in b" \t\f":
            before -= 1
        if before < 0 or data[before] in _BEFORE_A_STATEMENT:
            return True
    return False
