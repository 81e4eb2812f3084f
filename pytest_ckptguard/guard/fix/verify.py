"""Check a rewrite with Python's own parser, which had no part in making it."""

import ast
from collections.abc import Collection

from pytest_ckptguard.errors import CkptguardError
from pytest_ckptguard.guard.fix.names import ModuleNames
from pytest_ckptguard.guard.source import Source, Unreadable
from pytest_ckptguard.guard.statements import blocks, own_nodes

_OPPOSITES = {ast.NotEq: ast.Eq, ast.IsNot: ast.Is, ast.NotIn: ast.In}
_INTEGER_OPPOSITES = {**_OPPOSITES, ast.GtE: ast.Lt, ast.LtE: ast.Gt}


class CannotFix(CkptguardError):
    """A file cannot be fixed. The message says why, as a clause about the file."""


def check_rewrite(
    before: ast.Module, text: str, fixed: Collection[ast.Assert], error: str, import_line: str | None
) -> tuple[ast.Module, list[ast.stmt]]:
    """Each fixed assert must have become its equivalent, and all else must be the same program.

    Returns the new tree, and the statements in it that replace the asserts.
    """
    try:
        tree = Source(text).tree
    except Unreadable as failure:
        raise CannotFix(f"the result would be unreadable ({failure})") from None
    after, checks = list(tree.body), []
    imports = [node for node in after if isinstance(node, ast.ImportFrom) and ast.unparse(node) == import_line]
    if import_line and not imports:
        raise CannotFix("no place was found for the import")
    if imports:
        after.remove(imports[0])
    replaced, unkeep = set(fixed), _Unkeep(ModuleNames(before).used)
    pending = [(before.body, after)]
    while pending:
        old_block, new_block = pending.pop()
        if len(old_block) != len(new_block):
            raise CannotFix(f"the result would move statements of the block at line {old_block[0].lineno}")
        for old, new in zip(old_block, new_block, strict=True):
            if isinstance(old, ast.Assert) and old in replaced:
                is_same = _replaces(old, unkeep.visit(new), error)
                checks.append(new)
            elif is_same := _outline(old) == _outline(new):
                pending += zip(blocks(old), blocks(new), strict=True)
            if not is_same:
                raise CannotFix(f"the result would change the meaning of line {old.lineno}")
    return tree, checks


class _Unkeep(ast.NodeTransformer):
    """Takes away each ``:=`` to a name that the program did not have, and so cannot notice."""

    def __init__(self, old_names: Collection[str]) -> None:
        self._old_names = old_names

    def visit_NamedExpr(self, node: ast.NamedExpr) -> ast.expr:
        self.generic_visit(node)
        return node if node.target.id in self._old_names else node.value


def _outline(statement: ast.stmt) -> list[object]:
    def shape(value: object) -> object:
        if isinstance(value, list):
            return [shape(element) for element in value]
        return None if isinstance(value, ast.AST) else (type(value), value)

    return [(type(node), shape([value for _, value in ast.iter_fields(node)])) for node in own_nodes(statement)]


def _replaces(old: ast.Assert, new: ast.stmt, error: str) -> bool:
    if isinstance(new, ast.If) and len(new.body) == 1 and not new.orelse:
        if _meaning(old.test, False) != _meaning(new.test, True):
            return False
        new = new.body[0]
    elif not isinstance(old.test, ast.Constant) or old.test.value:
        return False
    match new:
        case ast.Raise(exc=ast.Call(func=ast.Name(id=name), args=[message], keywords=[]), cause=None):
            return name == error and (old.msg is None or _dump(old.msg) == _dump(message))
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
        case ast.NamedExpr(value=value):
            return _is_integer(value)
    return False


def _dump(node: ast.expr) -> list[object]:
    return _outline(ast.Expr(node))
