"""In a ``python -O`` worker, keep the tests' own asserts alive and no others.

pytest's rewriting keeps an assert under -O, but it takes in too much (any package with a pytest plugin) and too
little (helper modules, ``--assert=plain``). So it is held back from the first, and the rest is compiled here.
"""

import ast
from importlib.machinery import SourceFileLoader
from multiprocessing import spawn
from pathlib import Path
from types import CodeType

from pytest_ckptguard import pytest_internals
from pytest_ckptguard.worker.own_checks import OwnChecks


def install(own: OwnChecks) -> None:
    def may_rewrite(module: str, file: str) -> bool:
        if own.boundary and own.boundary.touches(file):
            return False
        return own.includes_registered(module, file) and b"PYTEST_DONT_REWRITE" not in Path(file).read_bytes()

    _compile_own_checks(own)
    pytest_internals.limit_rewriting(may_rewrite)


def _compile_own_checks(own: OwnChecks) -> None:
    compile_as_usual, prepare_child = SourceFileLoader.get_code, spawn.get_preparation_data

    def get_code(loader: SourceFileLoader, fullname: str) -> CodeType | None:
        if not own.includes(fullname or loader.name, loader.path):
            return compile_as_usual(loader, fullname)
        # Not cached: the result depends on the boundary, and a plain -O run must not find it.
        tree = _KeepAsserts(own, loader.path).visit(ast.parse(loader.get_data(loader.path), loader.path))
        code: CodeType = compile(ast.fix_missing_locations(tree), loader.path, "exec", dont_inherit=True)
        return code

    # The loader and not a finder, so that a helper loaded by its path is covered too.
    setattr(SourceFileLoader, "get_code", get_code)  # noqa: B010
    setattr(spawn, "get_preparation_data", lambda name: {**prepare_child(name), "ckptguard": _Heirloom(own)})  # noqa: B010
    pytest_internals.revive_excinfo_match()


class _Heirloom:
    """A multiprocessing child inherits -O and imports the test module anew. Unpickling this prepares it first."""

    def __init__(self, own: OwnChecks) -> None:
        self._own = own

    def __reduce__(self) -> tuple[object, ...]:
        return _compile_own_checks, (self._own,)


class _KeepAsserts(ast.NodeTransformer):
    """Turns each assert outside the boundary into an ``if``. ``__debug__`` stays false."""

    def __init__(self, own: OwnChecks, file: str) -> None:
        self._boundary = own.boundary
        self._file = file
        self._names: list[str] = []

    def generic_visit(self, node: ast.AST) -> ast.AST:
        if isinstance(node, ast.expr):
            return node
        if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            return super().generic_visit(node)
        self._names.append(node.name)
        super().generic_visit(node)
        self._names.pop()
        return node

    def visit_Assert(self, node: ast.Assert) -> ast.stmt:
        if self._boundary and self._boundary.covers(self._file, ".".join(self._names) or None):
            return node
        error = ast.Call(ast.Name("AssertionError", ast.Load()), [node.msg] if node.msg else [], [])
        return ast.copy_location(ast.If(ast.UnaryOp(ast.Not(), node.test), [ast.Raise(error)], []), node)
