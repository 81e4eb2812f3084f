"""In a ``python -O`` worker, keep the tests' own asserts alive and no others.

Test modules, conftest.py files, installed pytest plugins and the modules in `keep-asserts` keep their asserts, and all
other code loses them. An assert of the project outside the boundary is in doubt, since the tests may rely on it, and so
is one in a library's helper. ``doubts`` watches those.

pytest's rewriting keeps an assert under -O, but it takes in too much (any package with a pytest plugin) and too
little (helper modules, ``--assert=plain``). So it is held back from the first, and the rest is compiled here.
"""

import ast
import builtins
import enum
import os
import re
from collections.abc import Sequence
from importlib.machinery import SourceFileLoader
from multiprocessing import spawn
from pathlib import Path
from types import CodeType

from pytest_ckptguard.guard.boundary import Boundary
from pytest_ckptguard.guard.effects import may_have_effect
from pytest_ckptguard.guard.paths import installed_name
from pytest_ckptguard.guard.prefilter import might_hold_finding
from pytest_ckptguard.guard.project_code import ProjectCode
from pytest_ckptguard.optimized.doubts import WATCH
from pytest_ckptguard.support import pytest_internals
from pytest_ckptguard.support.files import bytes_if_readable, display_path

_TEST_WORD = re.compile(r"(^|[-_./])(tests?|testing|testutils?|testsuite|unittests?)($|[-_./])", re.IGNORECASE)
_HELPER_WORD = re.compile(r"(^|_)(helpers?|fixtures?|assertions?|asserts|support)($|_)")
_IMPORTS_PYTEST = re.compile(rb"^[ \t]*(import|from)[ \t]+pytest\b", re.MULTILINE)
_CALLED_CHECK = re.compile(rb"\b(?:assert|check|expect|verify)\w*(?=\()")
_WATCH = "__ckptguard_assert_watch__"  # the built-in name under which the asserts in doubt find it


class Side(enum.Enum):
    """What a module is to a twin."""

    TESTS = enum.auto()  # its asserts stay
    CODE = enum.auto()  # they are removed
    PROJECT = enum.auto()  # they are in doubt
    HELPER = enum.auto()  # they are in doubt, and the module looks like a helper of the tests


class AssertPolicy:
    """Tells the side of each module. Any part of one that is in the boundary loses its asserts all the same."""

    def __init__(
        self, test_files: Sequence[Path], project: ProjectCode, kept: Boundary | None, has_checks: bool
    ) -> None:
        """``has_checks`` is false for a test that only loads, in which no assert is in doubt."""
        self._has_checks = has_checks
        self.boundary = project.boundary
        self.rewritable: set[str] = set()  # the files that pytest would rewrite
        self._project = project
        self._is_projects: dict[str, bool] = {}  # by installed package, else by file
        self._kept = kept
        self._real_root = Path(_real(project.root))
        self._test_files = set(map(_real, test_files))
        self._test_folders = set(map(os.path.dirname, self._test_files))
        self._checks = {name for file in test_files for name in _CALLED_CHECK.findall(bytes_if_readable(file))}

    def side_of(self, module: str, file: str) -> Side:
        if not self._has_checks:
            return Side.CODE
        if self._kept and self._kept.touches(file):
            return Side.TESTS
        installed = installed_name(file)
        if module == "_pytest.pytester_assertions" or (installed and module.startswith("pytest_")):
            return Side.TESTS if file in self.rewritable or module.startswith("_") else Side.CODE
        if (installed or file) not in self._is_projects:
            self._is_projects[installed or file] = self._project.path_of(os.path.abspath(file)) is not None
        is_projects = self._is_projects[installed or file]
        if not installed or file in self.rewritable:
            path = _real(file)
            if path in self._test_files or os.path.basename(path) == "conftest.py":
                return Side.TESTS
            if installed and (_TEST_WORD.search(module) or _IMPORTS_PYTEST.search(bytes_if_readable(file))):
                return Side.HELPER
            if not installed and is_projects and self._may_be_helper(module, file, path):
                return Side.HELPER
        if is_projects:
            return Side.PROJECT
        return Side.HELPER if installed and self._defines_a_check(file) else Side.CODE

    def _defines_a_check(self, file: str) -> bool:
        """Tell whether a library's module has a function such as ``assert_same`` that the tests call."""
        source = bytes_if_readable(file) if self._checks else b""
        return any(b"\ndef %s(" % name in b"\n" + source for name in self._checks)

    def _may_be_helper(self, module: str, file: str, path: str) -> bool:
        folder = Path(path).parent
        above = [str(each) for each in folder.parents if self._real_root in each.parents]
        name = display_path(path, self._real_root) if self._real_root in Path(path).parents else module
        return (
            file in self.rewritable
            or not self._test_folders.isdisjoint([str(folder), *above])
            or bool(_TEST_WORD.search(name) or _HELPER_WORD.search(module.partition(".")[0]))
            or bool(_IMPORTS_PYTEST.search(bytes_if_readable(file)))
        )


def install(policy: AssertPolicy, level: int) -> None:
    """Apply the policy to every module that is imported from now on. Call it before pytest starts."""

    def may_rewrite(module: str, file: str) -> bool:
        policy.rewritable.add(file)
        if policy.side_of(module, file) is not Side.TESTS or policy.boundary.touches(file):
            return False
        return b"PYTEST_DONT_REWRITE" not in Path(file).read_bytes()

    _compile_by(policy)
    pytest_internals.limit_rewriting(may_rewrite, level)


def _real(path: str | Path) -> str:
    return os.path.normcase(os.path.realpath(path))


def _compile_by(policy: AssertPolicy) -> None:
    compile_as_usual, prepare_child = SourceFileLoader.get_code, spawn.get_preparation_data

    def get_code(loader: SourceFileLoader, fullname: str) -> CodeType | None:
        side = policy.side_of(fullname or loader.name, loader.path)
        if side is Side.CODE or not might_hold_finding(source := loader.get_data(loader.path)):
            return compile_as_usual(loader, fullname)
        keeper = _KeepAsserts(policy, loader.path, side)
        tree = keeper.visit(ast.parse(source, loader.path))
        if not keeper.has_changed:
            return compile_as_usual(loader, fullname)
        # Not cached: the result depends on the settings, and a plain -O run must not find it.
        code: CodeType = compile(ast.fix_missing_locations(tree), loader.path, "exec", dont_inherit=True)
        return code

    # The loader and not a finder, so that a helper loaded by its path is covered too.
    setattr(SourceFileLoader, "get_code", get_code)  # noqa: B010
    setattr(spawn, "get_preparation_data", lambda name: {**prepare_child(name), "ckptguard": _SpawnInitializer(policy)})  # noqa: B010
    setattr(builtins, _WATCH, WATCH)
    pytest_internals.revive_excinfo_match()


class _SpawnInitializer:
    """Prepares a multiprocessing child as it is unpickled. The child inherits -O and imports the tests anew."""

    def __init__(self, policy: AssertPolicy) -> None:
        self._policy = policy

    def __reduce__(self) -> tuple[object, ...]:
        return _start_child, (self._policy, WATCH.is_loading)


def _start_child(policy: AssertPolicy, is_loading: bool) -> None:
    WATCH.is_loading, WATCH.evaluates_all = is_loading, True
    _compile_by(policy)


class _KeepAsserts(ast.NodeTransformer):
    """Turns each assert outside the boundary into an ``if``. ``__debug__`` stays false."""

    def __init__(self, policy: AssertPolicy, file: str, side: Side) -> None:
        self.has_changed = False
        self._boundary = policy.boundary
        self._file = file
        self._side = side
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
        if self._boundary.covers(self._file, ".".join(self._names) or None):
            return node
        self.has_changed = True
        error = ast.Call(ast.Name("AssertionError", ast.Load()), [node.msg] if node.msg else [], [])
        check = ast.If(ast.UnaryOp(ast.Not(), node.test), [ast.Raise(error)], [])
        if self._side is not Side.TESTS:
            watch = ast.Name(_WATCH, ast.Load())
            facts: list[ast.expr] = [ast.Constant(may_have_effect(node.test)), ast.Constant(self._side is Side.HELPER)]
            is_evaluated = ast.Call(ast.Attribute(watch, "evaluates", ast.Load()), facts, [])
            check = ast.If(is_evaluated, [ast.With([ast.withitem(watch)], [check])], [])
        return ast.copy_location(check, node)
