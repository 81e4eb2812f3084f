"""Find which ``raise`` and ``assert`` statements of the project the loads set off, for ``--ckptguard-coverage``."""

import ast
import os
import warnings
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import NamedTuple

from coverage import Coverage
from coverage.exceptions import CoverageWarning

from pytest_ckptguard.guard.effects import may_have_effect
from pytest_ckptguard.guard.project_code import ProjectCode
from pytest_ckptguard.guard.source import Unreadable, read_source
from pytest_ckptguard.guard.statements import last_line, walk_statements
from pytest_ckptguard.support import line_coverage
from pytest_ckptguard.support.results import Location

Lines = dict[str, set[int]]  # by file


class _Statement(NamedTuple):
    lines: range
    function: str | None
    is_assert: bool
    begins_its_line: bool  # else its line also runs when it does not, as in `if bad: raise`
    may_have_effect: bool


class LoadTrace:
    """Records the lines that run during the loads of one item."""

    def __init__(self, project: ProjectCode) -> None:
        self._project = project
        # coverage.py pauses a measurement while another runs, so this one is given the lines afterwards.
        self._outer = line_coverage.current()
        branch = bool(self._outer and self._outer.get_option("run:branch"))
        include = ["*"] if project.is_installed else None
        self._malformed, self._valid = (
            Coverage(data_file=None, config_file=False, include=include, branch=branch) for _ in range(2)
        )

    @contextmanager
    def during(self, is_malformed: bool) -> Iterator[None]:
        measurement = self._malformed if is_malformed else self._valid
        with _quietly():
            measurement.start()
        try:
            yield
        finally:
            measurement.stop()

    def finish(
        self, raised_at: Iterable[tuple[str, int]], test_file: Path
    ) -> tuple[list[Location], list[Location], list[str]]:
        """Return the checks that malformed cases set off, the asserts that ran outside the boundary, and the files."""
        malformed, everything = self._lines(self._malformed), self._lines(self._valid)
        for file, lines in malformed.items():
            everything.setdefault(file, set()).update(lines)
        undeclared = [place for place, _ in self._asserts_in(everything, test_file, inside=False)]
        files = [path for file, lines in everything.items() if lines and (path := self._project.path_of(file))]
        return sorted(_fired_checks(self._project, malformed, raised_at)), undeclared, files

    def asserts_with_effects(self, test_file: Path) -> list[Location]:
        """List the project's asserts that ran, and whose conditions do more than look at values."""
        ran = self._lines(self._valid)
        found = (*self._asserts_in(ran, test_file, inside=True), *self._asserts_in(ran, test_file, inside=False))
        return sorted(place for place, statement in found if statement.may_have_effect)

    def _asserts_in(self, ran: Lines, test_file: Path, inside: bool) -> Iterator[tuple[Location, _Statement]]:
        for file, lines in ran.items():
            if Path(file) != test_file and Path(file).name != "conftest.py":
                for place, statement in _places(self._project, file, inside):
                    if statement.is_assert and _any_in(statement, lines):
                        yield place, statement

    def _lines(self, measurement: Coverage) -> Lines:
        with _quietly():
            data = measurement.get_data()
            if self._outer:
                line_coverage.add_measured(self._outer, data)
        lines = {file: set(data.lines(file) or ()) for file in data.measured_files()}
        data.erase()
        return lines


@contextmanager
def _quietly() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", CoverageWarning)
        yield


def boundary_checks(project: ProjectCode) -> list[Location]:
    """List the raise and assert statements of the boundary."""
    return [place for file in project.boundary.files for place, _ in _places(project, os.fspath(file), inside=True)]


def _fired_checks(project: ProjectCode, ran: Lines, raised_at: Iterable[tuple[str, int]]) -> set[Location]:
    """Find the boundary's checks that went off: a raise that ran, or an assert that a traceback shows."""
    raised: Lines = {}
    for file, line in raised_at:
        raised.setdefault(file, set()).add(line)
    return {
        place
        for file in {*ran, *raised}
        for place, statement in _places(project, file, inside=True)
        if _any_in(statement, raised.get(file, ()))
        or (statement.begins_its_line and not statement.is_assert and _any_in(statement, ran.get(file, ())))
    }


def _any_in(statement: _Statement, lines: Collection[int]) -> bool:
    return any(line in lines for line in statement.lines)


def _places(project: ProjectCode, file: str, inside: bool) -> Iterator[tuple[Location, _Statement]]:
    if path := project.path_of(file):
        for statement in _statements(file):
            if project.boundary.covers(file, statement.function) == inside:
                yield Location(path, statement.lines.start), statement


@cache
def _statements(file: str) -> list[_Statement]:
    try:
        source = read_source(file)
    except Unreadable:  # the guard reports it
        return []
    return [
        _Statement(
            range(statement.lineno, last_line(statement) + 1),
            function,
            isinstance(statement, ast.Assert),
            not source.lines[statement.lineno - 1].encode()[: statement.col_offset].strip(),
            may_have_effect(statement),
        )
        for statement, function in walk_statements(source.tree)
        if isinstance(statement, ast.Raise | ast.Assert)
    ]
