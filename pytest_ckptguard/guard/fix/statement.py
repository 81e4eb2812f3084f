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
from pytest_ckptguard.guard.fix.message import message_literals
from pytest_ckptguard.guard.fix.negation import negate
from pytest_ckptguard.guard.fix.scope import Scope
from pytest_ckptguard.guard.fix.values import ShownValues

_ALWAYS_FALSE = ("False", "0", "None")
_UNREACHABLE = '"reached code that should be unreachable"'


class Layout(NamedTuple):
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


def replacement_for(text: str, error: str, scope: Scope, layout: Layout) -> str:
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


def _header(test: cst.BaseExpression, scope: Scope, layout: Layout) -> str:
    written = code_of(test)
    if not count_comments(test):
        opposite = bare(negate(flattened(bare(test)), scope))
        if layout.fits(header := f"if {code_of(opposite)}:"):
            return header
        if "\n" not in written or "\\\n" in written:
            return _wrapped_header(opposite, layout)
    return f"if {code_of(negate(test, scope))}:"


def _wrapped_header(test: cst.BaseExpression, layout: Layout) -> str:
    opening = "if ("
    if isinstance(test, cst.UnaryOperation) and isinstance(test.operator, cst.Not):
        opening, test = "if not (", bare(test.expression)
    lines = [code_of(test)]
    while isinstance(test, cst.BooleanOperation) and not test.lpar and not layout.fits(lines[0], 1):
        lines[:1] = [code_of(test.left), f"{code_of(test.operator).strip()} {code_of(test.right)}"]
        test = test.left
    return layout.wrapped(opening, lines, "):")


def _raise_with(message: cst.BaseExpression, opening: str, layout: Layout, levels: int) -> str:
    written = indented(message, layout.step * levels)
    lends_parentheses = bool(message.lpar) and not owns_parentheses(message)
    as_written = opening[:-1] + code_of(written) if lends_parentheses else f"{opening}{code_of(written)})"
    if count_comments(message):
        return as_written
    inner = bare(message)
    flat = code_of(flattened(inner))
    if "\n" in flat:  # a string of several lines
        return f"{opening}{flat})"
    if "\n" not in code_of(inner):
        return _call(opening, [flat], layout, levels)
    if isinstance(inner, cst.ConcatenatedString):
        return _call(opening, _literals_of(inner), layout, levels)
    return _call(opening, [flat], layout, levels) if layout.fits(flat, levels + 1) else as_written


def _literals_of(message: cst.BaseExpression) -> list[str]:
    literals = []
    while isinstance(message, cst.ConcatenatedString):
        literals.append(code_of(message.left))
        message = message.right
    return [*literals, code_of(message)]


def _call(opening: str, lines: list[str], layout: Layout, levels: int) -> str:
    if len(lines) == 1 and layout.fits(whole := f"{opening}{lines[0]})", levels):
        return whole
    return layout.wrapped(opening, lines, ")", levels)
