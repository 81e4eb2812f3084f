"""Find where code asks whether Python runs with -O."""

import ast
from bisect import bisect_left, bisect_right
from collections.abc import Iterator

from pytest_ckptguard.guard.source import Source
from pytest_ckptguard.guard.statements import first_line, last_line, own_nodes, walk_statements

_ONLY_SHOW = {"print", "debug", "info", "warning", "error", "critical", "log"}


class ModeReads:
    """Knows the names under which one module holds ``sys`` and ``sys.flags``."""

    def __init__(self, source: Source) -> None:
        self._lines = [
            number for number, line in enumerate(source.lines, 1) if "__debug__" in line or "optimize" in line
        ]
        self._sys = {"sys"}
        self._flags: set[str] = set()
        for statement, _ in walk_statements(source.tree):
            if isinstance(statement, ast.Import):
                self._sys.update(name.asname or "sys" for name in statement.names if name.name == "sys")
            elif isinstance(statement, ast.ImportFrom) and statement.module == "sys":
                self._flags.update(name.asname or "flags" for name in statement.names if name.name in ("flags", "*"))
            elif isinstance(statement, ast.Assign) and self._is_flags(statement.value):
                self._flags.update(target.id for target in statement.targets if isinstance(target, ast.Name))

    def first_in(self, statement: ast.stmt) -> ast.expr | None:
        """A read that is stored or passed on counts, since the branch is then elsewhere; one that is shown does not."""
        if bisect_left(self._lines, first_line(statement)) == bisect_right(self._lines, last_line(statement)):
            return None
        nodes = list(own_nodes(statement))
        shown = {value for node in nodes for value in _shown_by(node)}
        reads = [node for node in nodes if isinstance(node, ast.expr) and self._is_read(node) and node not in shown]
        return min(reads, key=lambda node: (node.lineno, node.col_offset), default=None)

    def _is_read(self, node: ast.expr) -> bool:
        match node:
            case ast.Name(id="__debug__") | ast.Attribute(attr="__debug__"):
                return True
            case ast.Attribute(value=owner, attr="optimize"):
                return self._is_flags(owner)
            case ast.Call(func=ast.Name(id="getattr"), args=[owner, ast.Constant(value="optimize"), *_]):
                return self._is_flags(owner)
        return False

    def _is_flags(self, node: ast.expr) -> bool:
        match node:
            case ast.Attribute(value=ast.Name(id=name) | ast.Attribute(attr=name), attr="flags"):
                return name in self._sys
            case ast.Name(id=name):
                return name in self._flags
        return False


def _shown_by(node: ast.AST) -> Iterator[ast.expr]:
    match node:
        case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name), args=arguments) if name in _ONLY_SHOW:
            yield from arguments
        case _ if type(node).__name__ in ("FormattedValue", "Interpolation"):
            yield vars(node)["value"]
