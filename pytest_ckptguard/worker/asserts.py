"""In a ``python -O`` worker, keep the tests' own asserts alive and no others.

pytest's rewriting keeps an assert under -O, but it takes in too much (any package with a pytest plugin) and too
little (helper modules, ``--assert=plain``). So it is held back from the first, and the rest is compiled here.
"""

import ast
import os
import re
from collections.abc import Iterable
from importlib.machinery import SourceFileLoader
from multiprocessing import spawn
from pathlib import Path
from types import CodeType
from typing import TYPE_CHECKING

from pytest_ckptguard import pytest_internals
from pytest_ckptguard.files import bytes_if_readable
from pytest_ckptguard.guard.paths import SOURCE_FOLDERS, installed_name

if TYPE_CHECKING:
    from pytest_ckptguard.guard.boundary import Boundary

_TESTS_FOLDER = re.compile(r"(.*[-_])?(tests?|testing|testsuite|unittests?)([-_].*)?", re.IGNORECASE)
_HELPER_NAME = re.compile(r"(^|[_.])(tests?|testing|testutils?|helpers?|fixtures?|assertions?|asserts)($|[_.])")
_IMPORTS_PYTEST = re.compile(rb"^[ \t]*(import|from)[ \t]+pytest\b", re.MULTILINE)


class OwnChecks:
    """Tells which files hold the tests' own checks."""

    def __init__(self, test_files: Iterable[Path], root: Path, boundary: "Boundary | None") -> None:
        self.boundary = boundary
        self.doubtful: set[str] = set()  # modules that may be helpers, and were taken for code under test
        self._test_files: set[str] = set()
        folders: set[str] = set()
        self._mixed_folders: set[str] = set()
        for file in test_files:
            self._test_files.update(_spellings(file))
            if top := _top_folder(file, root, boundary):
                folders.update(os.path.join(spelling, "") for spelling in _spellings(top))
            else:
                self._mixed_folders.update(_spellings(file.parent))
        self._folders = tuple(folders)

    def includes(self, module: str, file: str) -> bool:
        """Whether the file is the tests' own. Any part of it that is in the boundary still loses its asserts."""
        path = os.path.normcase(os.path.abspath(file))
        if path in self._test_files or os.path.basename(path) == "conftest.py":
            return True
        if any(path.startswith(folder) and not installed_name(path[len(folder) :]) for folder in self._folders):
            return True
        if os.path.dirname(path) in self._mixed_folders:
            if self.boundary or _looks_like_a_helper(module, file):
                return True
            self._doubt(file)
            return False
        if _HELPER_NAME.search(module.partition(".")[0]):
            return self._lies_under_a_mixed_folder(path)
        return module == "_pytest.pytester_assertions"

    def includes_registered(self, module: str, file: str) -> bool:
        """The same for a module that pytest would rewrite: a plugin, or one named to ``register_assert_rewrite``."""
        is_tooling = module.startswith("pytest_") or "testing" in module.split(".")
        if self.includes(module, file) or is_tooling or _IMPORTS_PYTEST.search(bytes_if_readable(file)):
            return True
        if not installed_name(file):
            self._doubt(file)
        return False

    def _doubt(self, file: str) -> None:
        if re.search(rb"^\s*assert\b", bytes_if_readable(file), re.MULTILINE):
            self.doubtful.add(file)

    def _lies_under_a_mixed_folder(self, path: str) -> bool:
        inside = any(path.startswith(os.path.join(folder, "")) for folder in self._mixed_folders)
        return inside and not installed_name(path)


def _top_folder(test_file: Path, root: Path, boundary: "Boundary | None") -> Path | None:
    """The folder that holds nothing but tests and their helpers; None where they may lie among the project's code."""
    is_inside = root in test_file.parents
    above = [folder for folder in test_file.parents if root in folder.parents] if is_inside else [test_file.parent]
    for folder in reversed(above):
        if _TESTS_FOLDER.fullmatch(folder.name):
            return folder
    is_whole_project = any((root / name).exists() for name in (*SOURCE_FOLDERS, "setup.py", ".git"))
    if is_inside and root.name in ("test", "tests") and not is_whole_project:
        return root
    # Under any other name, it is the boundary that shows where the project's code is not.
    if above and boundary and above[-1].name not in SOURCE_FOLDERS and not boundary.regions_in(above[-1:]):
        return above[-1]
    return None


def _spellings(path: Path) -> set[str]:
    return {os.path.normcase(path), os.path.normcase(os.path.realpath(path))}


def _looks_like_a_helper(module: str, file: str) -> bool:
    return bool(_HELPER_NAME.search(module.rpartition(".")[2]) or _IMPORTS_PYTEST.search(bytes_if_readable(file)))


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
    setattr(spawn, "get_preparation_data", lambda name: {**prepare_child(name), "ckptguard": _SpawnInitializer(own)})  # noqa: B010
    pytest_internals.revive_excinfo_match()


class _SpawnInitializer:
    """Prepares a multiprocessing child as it is unpickled. The child inherits -O and imports the tests anew."""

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
