"""The ``raise`` and ``assert`` statements of the project, to be matched with the lines that ran."""

import ast
import os
from collections.abc import Collection, Iterable, Iterator
from functools import cache
from typing import NamedTuple

from pytest_ckptguard.guard.source import Unreadable, read_source
from pytest_ckptguard.guard.statements import last_line, walk_statements
from pytest_ckptguard.results import Location
from pytest_ckptguard.verdicts.project_code import ProjectCode


class _Statement(NamedTuple):
    lines: range
    function: str | None
    is_assert: bool
    begins_its_line: bool  # else its line also runs when it does not, as in `if bad: raise`


def boundary_checks(project: ProjectCode) -> list[Location]:
    return [place for file in project.boundary.files for place, _ in _places(project, os.fspath(file), inside=True)]


def fired_checks(project: ProjectCode, ran: dict[str, set[int]], raised_at: Iterable[tuple[str, int]]) -> set[Location]:
    """A raise went off if it ran. Of an assert, only a traceback can tell."""
    raised: dict[str, set[int]] = {}
    for file, line in raised_at:
        raised.setdefault(file, set()).add(line)
    return {
        place
        for file in {*ran, *raised}
        for place, statement in _places(project, file, inside=True)
        if _any_in(statement, raised.get(file, ()))
        or (statement.begins_its_line and not statement.is_assert and _any_in(statement, ran.get(file, ())))
    }


def undeclared_asserts(project: ProjectCode, ran: dict[str, set[int]]) -> set[Location]:
    return {
        place
        for file, lines in ran.items()
        for place, statement in _places(project, file, inside=False)
        if statement.is_assert and _any_in(statement, lines)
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
        )
        for statement, function in walk_statements(source.tree)
        if isinstance(statement, ast.Raise | ast.Assert)
    ]
