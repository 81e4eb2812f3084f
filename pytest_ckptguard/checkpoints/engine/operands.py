"""Find the names and paths that a running line of source hands to a call or a lookup, without running any of it."""

import ast
import gc
import inspect
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from pathlib import PurePath
from types import CodeType, FrameType
from typing import NamedTuple

from pytest_ckptguard.guard.source import Unreadable, read_source

MAX_NAME = 4096  # a longer string is a file's content
_OPENS_A_FILE = re.compile(r"open|load|read|map|parse|from_|session|(?<!is)(?<!is_)file$", re.IGNORECASE)
_VALUES = (ast.Constant, ast.Name, ast.Attribute, ast.JoinedStr)


class Use(NamedTuple):
    """How an expression is used."""

    line: int = 0  # where the call or lookup that takes it begins; 0 if nothing takes it
    is_test: bool = False  # it only decides a branch, as in `if name in tensors`
    opens: bool = False  # the name of a call that takes it says that this opens a file


class Operand(NamedTuple):
    """An expression that may give a tensor's name, a config's key or a path."""

    node: ast.expr
    use: Use


def operands_by_line(code: CodeType) -> dict[int, list[Operand]]:
    """Return the operands of a function, by the line that computes each."""
    lines = [line for _, _, line in code.co_lines() if line]
    return _operands_between(code.co_filename, min(lines), max(lines)) if lines else {}


@lru_cache(maxsize=4096)
def _operands_between(file: str, first: int, last: int) -> dict[int, list[Operand]]:
    tree = _tree(file)
    found: dict[int, list[Operand]] = {}
    for operand in _operands(tree, Use(), first, last) if tree else ():
        found.setdefault(operand.node.lineno, []).append(operand)
    return found


def text_of(node: ast.expr, frame: FrameType) -> str | None:
    """Compute a string or path from constants and variables. No code of the project runs for this."""
    if isinstance(node, ast.BinOp):
        return _joined((node.left, node.right), frame)
    if isinstance(node, ast.JoinedStr):
        return _joined([part.value if isinstance(part, ast.FormattedValue) else part for part in node.values], frame)
    value = _value(node, frame)
    # isinstance() would ask a lazy proxy for its class, and so run its code.
    if type(value) is str:
        return value if len(value) <= MAX_NAME else None
    return str(value) if type(value) is int or issubclass(type(value), PurePath) else None


def _joined(nodes: Iterable[ast.expr], frame: FrameType) -> str | None:
    whole = ""
    for node in nodes:
        part = text_of(node, frame)
        if part is None:
            return None
        whole += part
    return whole


def _value(node: ast.expr, frame: FrameType) -> object:
    if isinstance(node, ast.Constant):
        return node.value
    if isinstance(node, ast.Name):
        return frame.f_locals.get(node.id, frame.f_globals.get(node.id))
    if isinstance(node, ast.Attribute):
        return inspect.getattr_static(_value(node.value, frame), node.attr, None)
    return None


@lru_cache(maxsize=16)
def _tree(file: str) -> ast.AST | None:
    was_collecting = gc.isenabled()
    gc.disable()  # a tree has no cycles, and beside a large library most of the time would go to looking for some
    try:
        return read_source(file).tree
    except Unreadable:  # the guard reports it
        return None
    finally:
        if was_collecting:
            gc.enable()


def _operands(node: ast.AST, use: Use, first: int, last: int) -> Iterator[Operand]:
    if isinstance(node, ast.stmt) and not (node.lineno <= last and (node.end_lineno or last) >= first):
        return
    is_sum = isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add)
    is_taken = use.line > 0 and (is_sum or isinstance(node, _VALUES))
    if isinstance(node, ast.expr) and (is_taken or isinstance(node, ast.Attribute)):
        yield Operand(node, use)
    for child, child_use in _children(node, use):
        yield from _operands(child, child_use, first, last)


def _children(node: ast.AST, use: Use) -> Iterator[tuple[ast.AST, Use]]:
    match node:
        case ast.Call(func=function):
            name = function.attr if isinstance(function, ast.Attribute) else getattr(function, "id", "")
            inner = Use(node.lineno, use.is_test, use.opens or bool(_OPENS_A_FILE.search(name)))
            receivers = [function.value] if isinstance(function, ast.Attribute) else []
            yield from ((child, inner) for child in (*receivers, *node.args, *node.keywords))
        case ast.Subscript(ctx=ast.Load()):
            yield node.value, use
            yield node.slice, Use(node.lineno, use.is_test)
        case ast.Compare(ops=[ast.In() | ast.NotIn()]):
            yield node.left, Use(node.lineno, is_test=True)
            yield node.comparators[0], Use(is_test=True)
        case ast.If() | ast.IfExp() | ast.While() | ast.Assert():
            for child in ast.iter_child_nodes(node):
                yield child, Use(is_test=True) if child is node.test else use
        case ast.JoinedStr() | ast.Subscript():
            pass  # a piece of a string is no name, and a lookup that stores reads nothing
        case ast.Attribute():
            yield node.value, use._replace(line=0)
        case _:
            yield from ((child, use) for child in ast.iter_child_nodes(node))
