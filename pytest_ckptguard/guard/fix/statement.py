"""Write the ``if`` and the ``raise`` that take the place of one assert."""

import ast
import re
from typing import NamedTuple

import libcst as cst
from libcst import matchers

from pytest_ckptguard.guard.fix.code import bare, code_of, count_comments, flattened, indented, owns_parentheses
from pytest_ckptguard.guard.fix.message import is_only_values, is_plain_read, message_fields, message_literals
from pytest_ckptguard.guard.fix.names import LocalNames
from pytest_ckptguard.guard.fix.negation import negate
from pytest_ckptguard.guard.source import parse

_ALWAYS_FALSE = ("False", "0", "None")
_UNREACHABLE = '"reached code that should be unreachable"'
_PRAGMA = re.compile(r"(?i)#\s*(?:noqa|nosec|(?:type|pragma|pylint|pyright|pytype|pyrefly|ty|ruff|fmt|yapf)\s*:)")
_NO_LIMIT = 1_000_000


class Indentation(NamedTuple):
    """Where a statement stands, and how long its lines may be."""

    indent: str  # of the statement
    step: str  # one level more
    width: int

    def inner(self) -> "Indentation":
        return self._replace(indent=self.indent + self.step)

    @property
    def room(self) -> int:
        return self.width - len(self.indent.expandtabs(4))

    def bracketed(self, opening: str, lines: list[str], closing: str) -> str:
        margin = "\n" + self.indent
        return opening + "".join(margin + self.step + line for line in lines) + margin + closing

    def call(self, function: str, lines: list[str]) -> str:
        whole = f"{function}({lines[0]})"
        is_short = len(lines) == 1 and len(whole) <= self.room
        return whole if is_short else self.bracketed(f"{function}(", lines, ")")


def replacement_for(text: str, comment: str, error: str, names: LocalNames, place: Indentation) -> str:
    """Replace ``text``, which starts at the word assert, and the ``comment`` after it, which starts with its spaces."""
    line = cst.ensure_type(cst.parse_statement(text + "\n"), cst.SimpleStatementLine)
    statement = cst.ensure_type(line.body[0], cst.Assert)
    test, message, raising = statement.test, statement.msg, f"raise {error}"
    pragma = _PRAGMA.search(comment)
    unbroken = place._replace(width=_NO_LIMIT) if pragma else place  # a pragma covers only its own line
    if code_of(bare(test)) in _ALWAYS_FALSE and not count_comments(test):
        return _raise(raising, message or cst.SimpleString(_UNREACHABLE), unbroken, "") + comment
    body_comment = ""
    if message and "\n" in text:  # the comment stands on the message's line
        body_comment, comment = comment, ""
    elif message and pragma and _may_concern(message, comment):
        body_comment = "  " + comment[pragma.start() :]
    body_place = (unbroken if body_comment else place).inner()
    lines = []
    tree = _tree_of(text)
    if message and (count_comments(message) or not (tree and tree.msg and is_only_values(tree.msg))):
        body = _raise(raising, message, body_place, place.step)
    else:
        condition, fields = code_of(flattened(bare(test))), []
        if tree and (message or not pragma):  # code that needs a pragma would need one in the message too
            kept = (
                names.new_local() if _has_call_to_keep(tree.test) and not count_comments(test) and not pragma else None
            )
            if kept:
                test = flattened(bare(test))
                lines.append(f"{kept} = {code_of(cst.ensure_type(test, cst.Comparison).left)}")
                test = test.with_changes(left=cst.Name(kept))
            fields = message_fields(tree, names, kept)
        body = body_place.call(raising, message_literals(condition, fields, body_place.inner().room))
    header = _header(test, names, unbroken if comment else place)
    if comment and not pragma and len(header + comment) > place.room:
        lines.insert(0, comment.strip())
        comment = ""
    return f"\n{place.indent}".join([*lines, header + comment, place.step + body + body_comment])


def _tree_of(text: str) -> ast.Assert | None:
    """None where the statement's syntax is newer than the running Python."""
    try:
        statement = parse(text).body[0]
    except SyntaxError:
        return None
    return statement if isinstance(statement, ast.Assert) else None


def _has_call_to_keep(test: ast.expr) -> bool:
    """The first operand of a comparison can move to a line of its own, and all is still evaluated in the same order."""
    match test:
        case ast.Compare(left=ast.Call() as call, ops=[operator, *_]) if not isinstance(operator, ast.Is | ast.IsNot):
            return not is_plain_read(call)
    return False


def _may_concern(message: cst.BaseExpression, pragma: str) -> bool:
    """Whether the pragma of a one-line assert may be about its message."""
    if "E501" in pragma or "line-too-long" in pragma:
        return True
    kinds = matchers.Name() if "noqa" in pragma else matchers.Attribute() | matchers.Call() | matchers.Subscript()
    return bool(matchers.findall(message, kinds))


def _header(test: cst.BaseExpression, names: LocalNames, place: Indentation) -> str:
    if count_comments(test):
        return f"if {code_of(negate(test, names))}:"
    opposite = bare(negate(flattened(bare(test)), names))
    lines = [code_of(opposite)]
    if len(f"if {lines[0]}:") <= place.room:
        return f"if {lines[0]}:"
    while isinstance(opposite, cst.BooleanOperation) and not opposite.lpar and len(lines[0]) > place.inner().room:
        lines[:1] = [code_of(opposite.left), f"{code_of(opposite.operator).strip()} {code_of(opposite.right)}"]
        opposite = opposite.left
    if max(map(len, lines)) > place.inner().room and "\n" in code_of(test):  # its author has broken the lines better
        return f"if {code_of(negate(test, names))}:"
    return place.bracketed("if (", lines, "):")


def _raise(raising: str, message: cst.BaseExpression, place: Indentation, moved_by: str) -> str:
    inner = bare(message)
    if count_comments(message) or ("\n" in code_of(inner) and not isinstance(inner, cst.ConcatenatedString)):
        written = code_of(indented(message, moved_by))
        return raising + written if message.lpar and not owns_parentheses(message) else f"{raising}({written})"
    lines = []
    while isinstance(inner, cst.ConcatenatedString) and "\n" in code_of(inner):
        lines.append(code_of(inner.left))
        inner = inner.right
    return place.call(raising, [*lines, code_of(inner)])
