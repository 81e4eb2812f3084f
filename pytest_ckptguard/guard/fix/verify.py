"""Check a rewrite with Python's own parser, which had no part in making it."""

import ast
from collections.abc import Collection

from pytest_ckptguard.errors import CkptguardError
from pytest_ckptguard.guard.fix.message import is_only_values
from pytest_ckptguard.guard.fix.names import ModuleNames
from pytest_ckptguard.guard.source import Source, Unreadable
from pytest_ckptguard.guard.statements import blocks, own_nodes

_OPPOSITES = {ast.NotEq: ast.Eq, ast.IsNot: ast.Is, ast.NotIn: ast.In}
_INTEGER_OPPOSITES = {**_OPPOSITES, ast.GtE: ast.Lt, ast.LtE: ast.Gt}


class CannotFix(CkptguardError):
    """A file cannot be fixed. The message says why, as a clause about the file."""


def check_rewrite(
    before: ast.Module, text: str, fixed: Collection[ast.Assert], error: str, imported: str | None
) -> None:
    """Raise ``CannotFix`` unless each fixed assert has become its equivalent, and all else is the same program."""
    try:
        after = list(Source(text).tree.body)
    except Unreadable as failure:
        raise CannotFix(f"the result would be unreadable ({failure})") from None
    imports = [node for node in after if isinstance(node, ast.ImportFrom) and ast.unparse(node) == imported]
    if imported and not imports:
        raise CannotFix("no place was found for the import")
    if imports:
        after.remove(imports[0])
    replaced, old_names = set(fixed), ModuleNames(before).used
    pending = [(before.body, after)]
    while pending:
        old_block, new_block = pending.pop()
        new_block = _without_new_variables(new_block, old_names)
        if len(old_block) != len(new_block):
            raise CannotFix(f"the result would move statements of the block at line {old_block[0].lineno}")
        for old, new in zip(old_block, new_block, strict=True):
            is_fixed = old in replaced
            if not (_replaces(old, new, error) if is_fixed else _outline(old) == _outline(new)):
                raise CannotFix(f"the result would change the meaning of line {old.lineno}")
            if not is_fixed:
                pending += zip(blocks(old), blocks(new), strict=True)


def _without_new_variables(block: list[ast.stmt], old_names: Collection[str]) -> list[ast.stmt]:
    """Put the value of each new variable back as the first operand of the ``if`` that follows it."""
    statements: list[ast.stmt] = []
    for statement in block:
        match statements[-1:], statement:
            case (
                [ast.Assign(targets=[ast.Name(id=name)], value=value)],
                ast.If(test=ast.Compare() as test) | ast.If(test=ast.UnaryOp(operand=ast.Compare() as test)),
            ) if name not in old_names and getattr(test.left, "id", None) == name:
                test.left = value
                statements.pop()
        statements.append(statement)
    return statements


def _outline(statement: ast.stmt) -> list[object]:
    def shape(value: object) -> object:
        if isinstance(value, list) and value and isinstance(value[0], ast.stmt):
            return "a block"
        if isinstance(value, list):
            return [shape(element) for element in value]
        return None if isinstance(value, ast.AST) else (type(value), value)

    return [(type(node), shape([value for _, value in ast.iter_fields(node)])) for node in own_nodes(statement)]


def _replaces(old: ast.stmt, new: ast.stmt, error: str) -> bool:
    if not isinstance(old, ast.Assert):
        return False
    if isinstance(new, ast.If) and len(new.body) == 1 and not new.orelse:
        if _meaning(old.test, False) != _meaning(new.test, True):
            return False
        new = new.body[0]
    elif not isinstance(old.test, ast.Constant) or old.test.value:
        return False
    match new:
        case ast.Raise(exc=ast.Call(func=ast.Name(id=name), args=[message], keywords=[]), cause=None):
            return name == error and (not old.msg or _dump(old.msg) == _dump(message) or is_only_values(old.msg))
    return False


def _meaning(test: ast.expr, wanted: bool) -> object:
    """A form of "``test`` is ``wanted``" that is the same for all the spellings that the fixer uses."""
    match test:
        case ast.UnaryOp(op=ast.Not(), operand=operand):
            return _meaning(operand, not wanted)
        case ast.BoolOp(op=operator, values=values):
            return isinstance(operator, ast.And) == wanted, [_meaning(value, wanted) for value in values]
        case ast.Compare(left=left, ops=[comparison], comparators=[right]):
            sides = [left, right]
            opposite = (_INTEGER_OPPOSITES if all(map(_is_integer, sides)) else _OPPOSITES).get(type(comparison))
            return opposite or type(comparison), wanted != bool(opposite), [_dump(side) for side in sides]
    return wanted, _dump(test)


def _is_integer(node: ast.expr) -> bool:
    match node:
        case ast.Constant(value=int()) | ast.Call(func=ast.Name(id="len")):
            return True
    return False


def _dump(node: ast.expr) -> list[object]:
    return _outline(ast.Expr(node))
