"""In a ``python -O`` worker, keep the tests' own asserts alive and no others.

Test modules, conftest.py files, installed pytest plugins and the modules in `keep-asserts` keep their asserts, and all
other code loses them. If a lost assert would have fired outside a load, in a module that may be a helper of the
tests, the twin fails and asks the user to say which it is.

pytest's rewriting keeps an assert under -O, but it takes in too much (any package with a pytest plugin) and too
little (helper modules, ``--assert=plain``). So it is held back from the first, and the rest is compiled here.
"""

import ast
import builtins
import enum
import os
import re
import sys
import sysconfig
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager
from importlib.machinery import SourceFileLoader
from multiprocessing import spawn
from pathlib import Path
from types import CodeType
from typing import TYPE_CHECKING, ClassVar

import pytest

from pytest_ckptguard.guard.paths import installed_name
from pytest_ckptguard.support import pytest_internals
from pytest_ckptguard.support.files import bytes_if_readable, display_path

if TYPE_CHECKING:
    from pytest_ckptguard.guard.boundary import Boundary

_TEST_WORD = re.compile(r"(^|[-_./])(tests?|testing|testutils?|testsuite|unittests?)($|[-_./])", re.IGNORECASE)
_HELPER_WORD = re.compile(r"(^|_)(helpers?|fixtures?|assertions?|asserts|support)($|_)")
_IMPORTS_PYTEST = re.compile(rb"^[ \t]*(import|from)[ \t]+pytest\b", re.MULTILINE)
# Built-in names that the asserts of a module in doubt are compiled to use.
_IS_WATCHED = "__ckptguard_watches_asserts__"
_IN_DOUBT = "__ckptguard_assert_in_doubt__"


class Side(enum.Enum):
    """What a module is to a twin."""

    TESTS = enum.auto()
    CODE = enum.auto()
    IN_DOUBT = enum.auto()


class AssertPolicy:
    """Tells the side of each module. Any part of one that is in the boundary loses its asserts all the same."""

    def __init__(self, test_files: Iterable[Path], root: Path, boundary: "Boundary | None", kept: "Boundary | None"):
        self.root = root
        self.boundary = boundary
        self.rewritable: set[str] = set()  # the files that pytest would rewrite
        self._kept = kept
        self._real_root = Path(_real(root))
        self._test_files = set(map(_real, test_files))
        self._test_folders = set(map(os.path.dirname, self._test_files))
        self._standard_library = os.path.join(_real(sysconfig.get_path("stdlib")), "")

    def side_of(self, module: str, file: str) -> Side:
        if self._kept and self._kept.touches(file):
            return Side.TESTS
        installed = installed_name(file)
        if module == "_pytest.pytester_assertions" or (installed and module.startswith("pytest_")):
            return Side.TESTS if file in self.rewritable or module.startswith("_") else Side.CODE
        if installed and file not in self.rewritable:
            return Side.CODE
        path = _real(file)
        if path in self._test_files or os.path.basename(path) == "conftest.py":
            return Side.TESTS
        if installed:
            may_be_helper = bool(_TEST_WORD.search(module) or _IMPORTS_PYTEST.search(bytes_if_readable(file)))
        else:
            may_be_helper = not path.startswith(self._standard_library) and self._may_be_helper(module, file, path)
        return Side.IN_DOUBT if may_be_helper else Side.CODE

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


class AssertionErrorInDoubt(AssertionError):
    """Raised by a failing assert in a module that may be a helper of the tests, or code under test."""

    places: ClassVar[list[tuple[str, int]]] = []  # where one was raised during the current item

    def __init__(self, *arguments: object) -> None:
        super().__init__(*arguments)
        frame = sys._getframe(1)
        self.places.append((frame.f_code.co_filename, frame.f_lineno))


class DoubtfulAsserts:
    """The hook that fails a twin in which an assert in doubt has fired, even if the test caught the error."""

    def __init__(self, root: Path) -> None:
        self._root = root

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if AssertionErrorInDoubt.places and not report.skipped:
            file, line = AssertionErrorInDoubt.places[0]
            path = display_path(file, self._root)
            text = (
                f"{path}:{line}: this assert would fire, and python -O removes it. If {path} is a helper of the tests, "
                "list it in the ckptguard setting `keep-asserts`. If it is code under test, put it in `boundary`."
            )
            if report.failed and hasattr(report.longrepr, "addsection"):
                report.longrepr.addsection("ckptguard", text)  # type: ignore[union-attr]
            else:
                report.outcome, report.longrepr = "failed", "\n".join(filter(None, (report.longreprtext, text)))
        AssertionErrorInDoubt.places.clear()
        return report


def install(policy: AssertPolicy, level: int) -> None:
    """Apply the policy to every module that is imported from now on. Call it before pytest starts."""

    def may_rewrite(module: str, file: str) -> bool:
        policy.rewritable.add(file)
        if policy.side_of(module, file) is not Side.TESTS or (policy.boundary and policy.boundary.touches(file)):
            return False
        return b"PYTEST_DONT_REWRITE" not in Path(file).read_bytes()

    _compile_by(policy, is_watched=True)
    pytest_internals.limit_rewriting(may_rewrite, level)


@contextmanager
def no_doubt() -> Iterator[None]:
    """Remove the asserts in doubt for the time of a load: whatever a loader calls is code under test."""
    setattr(builtins, _IS_WATCHED, False)
    try:
        yield
    finally:
        setattr(builtins, _IS_WATCHED, True)


def _real(path: str | Path) -> str:
    return os.path.normcase(os.path.realpath(path))


def _compile_by(policy: AssertPolicy, is_watched: bool) -> None:
    compile_as_usual, prepare_child = SourceFileLoader.get_code, spawn.get_preparation_data

    def get_code(loader: SourceFileLoader, fullname: str) -> CodeType | None:
        side = policy.side_of(fullname or loader.name, loader.path)
        if side is Side.CODE or b"assert" not in loader.get_data(loader.path):
            return compile_as_usual(loader, fullname)
        # Not cached: the result depends on the settings, and a plain -O run must not find it.
        tree = _KeepAsserts(policy, loader.path, side).visit(ast.parse(loader.get_data(loader.path), loader.path))
        code: CodeType = compile(ast.fix_missing_locations(tree), loader.path, "exec", dont_inherit=True)
        return code

    # The loader and not a finder, so that a helper loaded by its path is covered too.
    setattr(SourceFileLoader, "get_code", get_code)  # noqa: B010
    setattr(spawn, "get_preparation_data", lambda name: {**prepare_child(name), "ckptguard": _SpawnInitializer(policy)})  # noqa: B010
    setattr(builtins, _IS_WATCHED, is_watched)
    setattr(builtins, _IN_DOUBT, AssertionErrorInDoubt)
    pytest_internals.revive_excinfo_match()


class _SpawnInitializer:
    """Prepares a multiprocessing child as it is unpickled. The child inherits -O and imports the tests anew."""

    def __init__(self, policy: AssertPolicy) -> None:
        self._policy = policy

    def __reduce__(self) -> tuple[object, ...]:
        return _compile_by, (self._policy, getattr(builtins, _IS_WATCHED))


class _KeepAsserts(ast.NodeTransformer):
    """Turns each assert outside the boundary into an ``if``. ``__debug__`` stays false."""

    def __init__(self, policy: AssertPolicy, file: str, side: Side) -> None:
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
        if self._boundary and self._boundary.covers(self._file, ".".join(self._names) or None):
            return node
        fails: ast.expr = ast.UnaryOp(ast.Not(), node.test)
        error_class = "AssertionError"
        if self._side is Side.IN_DOUBT:
            fails, error_class = ast.BoolOp(ast.And(), [ast.Name(_IS_WATCHED, ast.Load()), fails]), _IN_DOUBT
        error = ast.Call(ast.Name(error_class, ast.Load()), [node.msg] if node.msg else [], [])
        return ast.copy_location(ast.If(fails, [ast.Raise(error)], []), node)
