"""Find the code that a change from AssertionError to another class affects."""

import ast
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from pytest_ckptguard.guard.paths import sources_under
from pytest_ckptguard.guard.source import Source, Unreadable, decode, read_bytes
from pytest_ckptguard.guard.statements import blocks, last_line, own_nodes, walk_statements


class AffectedLine(NamedTuple):
    """A line that may depend on the class that a check raises."""

    path: str
    line: int
    effect: str


def find_uses_of_assertion_error(folders: Iterable[str]) -> list[AffectedLine]:
    affected: set[AffectedLine] = set()
    for match in (match for folder in folders for match in sources_under(folder)):
        try:
            data = read_bytes(match.path)
            if _may_use(data):
                affected.update(AffectedLine(match.path, *use) for use in _uses(Source(decode(data)).tree))
        except Unreadable as error:
            affected.add(AffectedLine(match.path, error.line, f"was not searched, because {error}"))
    return sorted(affected)


def find_new_catchers(before: ast.Module, after: ast.Module, checks: Collection[ast.stmt], error: str) -> list[int]:
    """Find the handlers that let the asserts ``checks`` pass and will catch ``error``. Return their lines ``after``."""
    lines = []
    for (body, handler), (_, moved) in zip(_handlers(before), _handlers(after), strict=False):
        is_new = handler.type and any(_named(handler.type, error)) and not any(_named(handler.type, "AssertionError"))
        if is_new and any(body[0].lineno <= check.lineno <= last_line(body[-1]) for check in checks):
            lines.append(moved.lineno)
    return lines


def _handlers(tree: ast.Module) -> Iterator[tuple[list[ast.stmt], ast.ExceptHandler]]:
    for statement, _ in walk_statements(tree):
        yield from ((blocks(statement)[0], handler) for handler in getattr(statement, "handlers", ()))


def _may_use(data: bytes) -> bool:
    return data.count(b"AssertionError") > data.count(b"raise AssertionError")


def _uses(tree: ast.Module) -> Iterator[tuple[int, str]]:
    for statement, _ in walk_statements(tree):
        if isinstance(statement, ast.Raise):
            continue
        nodes = list(own_nodes(statement))
        made = {node.func for node in nodes if isinstance(node, ast.Call)}
        made.update(getattr(statement, "bases", ()))
        caught = {name for node in nodes if _catches(node) for name in _named(node, "AssertionError")}
        for node in nodes:
            if isinstance(node, ast.Name | ast.Attribute) and _is_named(node, "AssertionError") and node not in made:
                yield node.lineno, "catches AssertionError" if node in caught else "expects AssertionError"


def _catches(node: ast.AST) -> bool:
    return isinstance(node, ast.ExceptHandler) or (isinstance(node, ast.Call) and _is_named(node.func, "suppress"))


def _named(tree: ast.AST, name: str) -> Iterator[ast.AST]:
    return (node for node in ast.walk(tree) if _is_named(node, name))


def _is_named(node: ast.AST, name: str) -> bool:
    return name in (getattr(node, "id", None), getattr(node, "attr", None))
