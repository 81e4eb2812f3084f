"""Decide from the bytes alone that a file holds no finding. Most hold none, and parsing costs a hundred times more.

Every doubt ends in a parse.
"""

import re

from pytest_ckptguard.guard.source import decode

# Each search costs as much as reading the file, so `ckptguard` and `optimize` share one, by their common letters.
_WAIVER_OR_OPTIMIZE = re.compile(rb"pt(?:(guard)|imize\b)")
_ASSERT = re.compile(rb"assert(?![A-Za-z0-9_])")
_BEFORE_A_STATEMENT = b"\r\n:;\xbf"  # the last ends a byte order mark
_BEFORE_AN_ATTRIBUTE = b"\r\n."
_STRING_OR_COMMENT = (
    rb"(?s)#[^\r\n]*"
    rb'|"""[^"\\]*(?:(?:\\.|"(?!""))[^"\\]*)*"""'
    rb"|'''[^'\\]*(?:(?:\\.|'(?!''))[^'\\]*)*'''"
    rb'|"(?!"")[^"\\\r\n]*(?:\\.[^"\\\r\n]*)*"'
    rb"|'(?!'')[^'\\\r\n]*(?:\\.[^'\\\r\n]*)*'"
    rb"|'|\x22"  # unclosed
)
_MAX_BYTES_TO_LEX = 400_000  # the search takes memory for each escape in a string
_IN_A_FIELD = rb"""[^{}'"#]|'[^{}'"]*'|"[^{}'"]*\x22"""
_CLOSED_FIELD = rb"\{\{|\{(?:%s|\{(?:%s)*\})*\}" % (_IN_A_FIELD, _IN_A_FIELD)  # or an escaped brace


def might_hold_finding(data: bytes) -> bool:
    """Return False only where the source is sure to have no assert, no waiver and no read of the mode."""
    if b"\0" in data:
        return True
    if data.find(b"coding", 0, data.find(b"\n", data.find(b"\n") + 1)) >= 0:  # in the first two lines
        data = decode(data).encode(errors="replace")
    if b"__debug__" in data:
        return True
    suspects = []
    for match in _WAIVER_OR_OPTIMIZE.finditer(data):
        start = match.start() - 1
        if match[1] or (_follows(data, start, b"'\"") and b"flags" in data):  # the quotes of a getattr
            return True
        if _follows(data, start, _BEFORE_AN_ATTRIBUTE) and b"flags" in data:
            suspects.append(start)
    if b"assert" in data:
        suspects += (
            word.start() for word in _ASSERT.finditer(data) if _follows(data, word.start(), _BEFORE_A_STATEMENT)
        )
    return bool(suspects) and not _are_in_plain_text(data, suspects)


def _follows(data: bytes, position: int, characters: bytes) -> bool:
    while position > 0 and data[position - 1] in b" \t\f":
        position -= 1
    return position <= 0 or data[position - 1] in characters


def _are_in_plain_text(data: bytes, positions: list[int]) -> bool:
    """Whether each position is surely in a plain string or a comment, as the asserts of a docstring's examples are."""
    if len(data) > _MAX_BYTES_TO_LEX:
        return False
    positions = [len(data), *sorted(positions, reverse=True)]
    for match in re.finditer(_STRING_OR_COMMENT, data):
        start, end = match.span()
        if positions[-1] < start or (end - start == 1 and match[0] != b"#"):
            return False
        # Since Python 3.12, a quote inside a field does not end the string, so a field left open misleads this search.
        if _has_fields(data, start, end) and (positions[-1] < end or b"{" in re.sub(_CLOSED_FIELD, b"", match[0])):
            return False
        while positions[-1] < end:
            positions.pop()
    return len(positions) == 1


def _has_fields(data: bytes, start: int, end: int) -> bool:
    prefix = data[max(start - 2, 0) : start]
    return data.find(b"{", start, end) >= 0 and prefix.lower().rstrip(b"r").endswith((b"f", b"t"))
