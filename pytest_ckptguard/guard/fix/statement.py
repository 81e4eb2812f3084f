"""Write the ``if`` and the ``raise`` that take the place of one assert."""

from typing import NamedTuple

import libcst as cst

from pytest_ckptguard.guard.fix.code import (
    bare,
    code_of,
    count_comments,
    flattened,
    indented,
    owns_parentheses,
    spelled,
)
from pytest_ckptguard.guard.fix.message import ShownValues, message_literals
from pytest_ckptguard.guard.fix.names import LocalNames
from pytest_ckptguard.guard.fix.negation import negate

_ALWAYS_FALSE = ("False", "0", "None")
_UNREACHABLE = '"reached code that should be unreachable"'


class Indentation(NamedTuple):
    """Where a statement stands, and how long its lines may be."""

    indent: str  # of the statement
    step: str  # one level more
    width: int

    def fits(self, line: str, levels: int = 0) -> bool:
        return len(line.partition("\n")[0]) <= self.room(levels)

    def room(self, levels: int) -> int:
        return self.width - len((self.indent + self.step * levels).expandtabs(4))

    def wrapped(self, opening: str, lines: list[str], closing: str, levels: int = 0) -> str:
        margin = "\n" + self.indent + self.step * levels
        return opening + "".join(margin + self.step + line for line in lines) + margin + closing


def replacement_for(text: str, error: str, scope: LocalNames, layout: Indentation) -> str:
    """``text`` starts at the word assert, and the result starts there too."""
    line = cst.ensure_type(cst.parse_statement(text + "\n"), cst.SimpleStatementLine)
    statement = cst.ensure_type(line.body[0], cst.Assert)
    test, opening = statement.test, f"raise {error}("
    if code_of(bare(test)) in _ALWAYS_FALSE and not count_comments(test):
        return _raise_with(statement.msg or cst.SimpleString(_UNREACHABLE), opening, layout, levels=0)
    if statement.msg:
        body = _raise_with(statement.msg, opening, layout, levels=1)
    else:
        shown = ShownValues(test, scope)
        literals = message_literals(spelled(test), shown.values, layout.room(2))
        test, body = shown.test, _call(opening, literals, layout, levels=1)
    return f"{_header(test, scope, layout)}\n{layout.indent}{layout.step}{body}"


def _header(test: cst.BaseExpression, scope: LocalNames, layout: Indentation) -> str:
    if count_comments(test):
        return f"if {code_of(negate(test, scope))}:"
    opposite = code_of(bare(negate(flattened(bare(test)), scope)))
    if layout.fits(f"if {opposite}:"):
        return f"if {opposite}:"
    if test.lpar and "\n" in code_of(test):  # its author has broken the lines
        return f"if {code_of(negate(test, scope))}:"
    return layout.wrapped("if (", [opposite], "):")


def _raise_with(message: cst.BaseExpression, opening: str, layout: Indentation, levels: int) -> str:
    inner = bare(message)
    if count_comments(message) or ("\n" in code_of(inner) and not isinstance(inner, cst.ConcatenatedString)):
        written = code_of(indented(message, layout.step * levels))
        return opening[:-1] + written if message.lpar and not owns_parentheses(message) else f"{opening}{written})"
    lines = []
    while isinstance(inner, cst.ConcatenatedString) and "\n" in code_of(inner):
        lines.append(code_of(inner.left))
        inner = inner.right
    return _call(opening, [*lines, code_of(inner)], layout, levels)


def _call(opening: str, lines: list[str], layout: Indentation, levels: int) -> str:
    if len(lines) == 1 and layout.fits(whole := f"{opening}{lines[0]})", levels):
        return whole
    return layout.wrapped(opening, lines, ")", levels)
