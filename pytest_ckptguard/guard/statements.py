"""Walk a module's statements. Leaving expressions out makes this many times quicker than ``ast.walk``."""

import ast
from collections.abc import Iterator

DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def walk_statements(tree: ast.Module) -> Iterator[tuple[ast.stmt, str | None]]:
    """Every statement in source order, with the qualified name of the function or class that holds it."""
    pending: list[tuple[ast.stmt, str | None]] = [(statement, None) for statement in reversed(tree.body)]
    while pending:  # no recursion: a long elif chain is as deep as it is long
        statement, holder = pair = pending.pop()
        yield pair
        if "body" in statement._fields or isinstance(statement, ast.Match):
            if isinstance(statement, DEFINITIONS):
                holder = qualify(holder, statement.name)
            pending += [(inner, holder) for block in reversed(blocks(statement)) for inner in reversed(block)]


def blocks(statement: ast.AST) -> list[list[ast.stmt]]:
    """The lists of statements directly inside a compound statement, in source order."""
    clauses = getattr(statement, "handlers", None) or getattr(statement, "cases", ())
    found = [
        getattr(statement, "body", None),
        *(clause.body for clause in clauses),
        getattr(statement, "orelse", None),
        getattr(statement, "finalbody", None),
    ]
    return [block for block in found if block]


def own_nodes(statement: ast.stmt) -> Iterator[ast.AST]:
    """The nodes of a statement, without those of the statements inside it."""
    pending: list[ast.AST] = [statement]
    while pending:
        node = pending.pop()
        yield node
        pending += [child for child in ast.iter_child_nodes(node) if not isinstance(child, ast.stmt)]


def qualify(holder: str | None, name: str) -> str:
    return f"{holder}.{name}" if holder else name


def first_line(statement: ast.stmt) -> int:
    if isinstance(statement, DEFINITIONS) and statement.decorator_list:
        return statement.decorator_list[0].lineno
    return statement.lineno


def last_line(node: ast.stmt | ast.expr) -> int:
    return node.end_lineno or node.lineno
