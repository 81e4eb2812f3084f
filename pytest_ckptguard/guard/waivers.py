"""Find the waiver comments of a file, and the statements that each covers."""

import ast
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from pytest_ckptguard.guard.source import Source
from pytest_ckptguard.guard.statements import blocks, first_line, last_line

SPELLING = "# ckptguard: allow <reason>"
_WAIVER = re.compile(r"#\s*ckptguard\s*:\s*allow(?!\w)(?P<reason>.*?)(?:\s#\s|$)")


class Waiver(NamedTuple):
    """One ``ckptguard: allow`` comment."""

    line: int
    column: int
    reason: str
    is_alone: bool  # on its line

    def covered(self, by_line: Mapping[int, list[ast.stmt]]) -> list[ast.stmt]:
        """The statements that this waives. One meant for an inner statement leaves the outer one alone."""
        below = [statement for statement in by_line.get(self.line + 1, ()) if first_line(statement) == self.line + 1]
        if self.is_alone and below:
            return below
        around = by_line.get(self.line, [])
        return [statement for statement in around if self.line <= _header_end(statement)] or around[-1:]

    def function(self, source: Source) -> str | None:
        """The qualified name of the function or class in which the comment stands."""
        holder = None
        for definition, name in source.definitions:
            if definition.lineno <= self.line and (
                self.line <= last_line(definition) or self._trails(definition, source)
            ):
                holder = name
        return holder

    def _trails(self, definition: ast.stmt, source: Source) -> bool:
        between = source.lines[last_line(definition) : self.line]
        return self.column > definition.col_offset + 1 and all(line.lstrip()[:1] in ("", "#") for line in between)


def find_waivers(source: Source) -> list[Waiver]:
    if "ckptguard" not in source.text:
        return []
    waivers = []
    for token in source.comments:
        match = _WAIVER.search(token.string)
        if match:
            line = token.start[0]
            before = source.lines[line - 1].removesuffix(token.string)
            reason = match["reason"].strip(" \t:-")
            has_reason = any(character.isalnum() for character in reason) and reason != "<reason>"
            waivers.append(Waiver(line, len(before) + 1, reason if has_reason else "", not before.strip()))
    return waivers


def statements_by_line(statements: Iterable[ast.stmt]) -> dict[int, list[ast.stmt]]:
    by_line: dict[int, list[ast.stmt]] = {}
    for statement in statements:
        for line in range(first_line(statement), last_line(statement) + 1):
            by_line.setdefault(line, []).append(statement)
    return by_line


def _header_end(statement: ast.stmt) -> int:
    inner = blocks(statement)
    return max(statement.lineno, inner[0][0].lineno - 1) if inner else last_line(statement)
