"""Positions in a file's own text, and edits that leave the rest of it as it is."""

import ast
import re
from collections.abc import Iterable
from typing import NamedTuple

from pytest_ckptguard.guard.source import Source
from pytest_ckptguard.guard.statements import last_line

LINE_END = re.compile(r"\r\n?|\n")


class Edit(NamedTuple):
    start: int
    end: int
    text: str  # with \n for the line ends of the file


class Splicer:
    def __init__(self, source: Source) -> None:
        self.source = source
        self.text = source.text
        self._line_starts = [0, *(match.end() for match in LINE_END.finditer(self.text)), len(self.text)]

    def line_start(self, line: int) -> int:
        return self._line_starts[line - 1]

    def start(self, node: ast.stmt) -> int:
        return self.line_start(node.lineno) + self.source.column(node.lineno, node.col_offset)

    def end(self, node: ast.stmt) -> int:
        return self.line_start(last_line(node)) + self.source.column(last_line(node), node.end_col_offset or 0)

    def between(self, start: int, end: int) -> str:
        return LINE_END.sub("\n", self.text[start:end])

    def indent_of(self, line: int) -> str:
        text = self.source.lines[line - 1]
        return text[: len(text) - len(text.lstrip(" \t\f"))].rpartition("\f")[2]  # a form feed resets the count

    def apply(self, edits: Iterable[Edit]) -> str:
        pieces, position = [], 0
        for start, end, text in sorted(set(edits)):
            line_end = LINE_END.search(self.text, start) or LINE_END.search(self.text)
            pieces += [self.text[position:start], text.replace("\n", line_end[0]) if line_end else text]
            position = end
        return "".join([*pieces, self.text[position:]])
