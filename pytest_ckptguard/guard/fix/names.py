"""Tell what the names around an assert stand for, as far as the file itself shows."""

import ast
import builtins
from collections.abc import Iterator
from itertools import chain, count

from pytest_ckptguard.guard.statements import DEFINITIONS

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


class ModuleNames:
    """The names that a module binds or uses, in any of its scopes."""

    def __init__(self, tree: ast.Module) -> None:
        self.bindings: dict[str, list[ast.AST]] = {}
        self.used: set[str] = set()
        self.unbound: set[str] = set()  # by `del`, or at the end of an `except ... as`
        for node in ast.walk(tree):
            if isinstance(node, ast.Name):
                self.used.add(node.id)
            elif isinstance(node, ast.Global | ast.Nonlocal):
                self.used.update(node.names)
            if name := _bound_by(node):
                self.bindings.setdefault(name, []).append(node)
                if isinstance(node, ast.ExceptHandler) or isinstance(getattr(node, "ctx", None), ast.Del):
                    self.unbound.add(name)
        self.used.update(self.bindings)
        self.added: dict[ast.stmt, set[str]] = {}  # the fixer's own variables, by function

    def is_builtin(self, name: str) -> bool:
        return hasattr(builtins, name) and name not in self.bindings

    def is_variable(self, name: str) -> bool:
        """Whether its value is worth showing, as that of a module, class or function is not."""
        if name in ("self", "cls", "True", "False", "None") or self.is_builtin(name):
            return False
        nodes = self.bindings.get(name, ())
        return name.isupper() or not nodes or not all(isinstance(node, (ast.alias, *DEFINITIONS)) for node in nodes)


class LocalNames:
    """The local names at one statement. ``trail`` leads to it: each enclosing statement, and its earlier siblings."""

    def __init__(self, module: ModuleNames, trail: list[tuple[ast.stmt | None, list[ast.stmt]]]) -> None:
        self.module = module
        self._function: ast.stmt | None = None
        self._assigned: set[str] = set()
        for holder, earlier in trail:
            if isinstance(holder, DEFINITIONS):
                self._function = holder if isinstance(holder, _FUNCTIONS) else None
                self._assigned = set()
            self._assigned.update(_bound_on_entry(holder, earlier))

    def is_surely_bound(self, name: str) -> bool:
        return name in self._assigned and name not in self.module.unbound

    def new_local(self) -> str | None:
        """Choose a name for a new variable. None where it would show: in a class, a module or ``locals()``."""
        if not self._function or any(map(_lists_locals, ast.walk(self._function))):
            return None
        added = self.module.added.setdefault(self._function, set())
        names = chain(["actual"], (f"actual_{number}" for number in count(2)))
        name = next(name for name in names if name not in self.module.used and name not in added)
        added.add(name)
        return name


def _lists_locals(node: ast.AST) -> bool:
    match node:
        case ast.Call(func=ast.Name(id="locals" | "vars" | "dir"), args=[]):
            return True
    return False


def _bound_by(node: ast.AST) -> str | None:
    match node:
        case ast.Name(id=name, ctx=ast.Store() | ast.Del()) | ast.arg(arg=name):
            return name
        case ast.alias():
            return node.asname or node.name.partition(".")[0]
        case ast.MatchMapping():
            return node.rest
    return getattr(node, "name", None)


def _bound_on_entry(holder: ast.stmt | None, earlier: list[ast.stmt]) -> Iterator[str]:
    if isinstance(holder, _FUNCTIONS):
        yield from (node.arg for node in ast.iter_child_nodes(holder.args) if isinstance(node, ast.arg))
    for statement in earlier:
        targets: list[ast.expr] = []
        if isinstance(statement, ast.Assign):
            targets = list(statement.targets)
        elif isinstance(statement, ast.AnnAssign) and statement.value:
            targets = [statement.target]
        for target in targets:
            if isinstance(target, ast.Name):
                yield target.id
            elif isinstance(target, ast.Tuple | ast.List):
                targets += target.elts
