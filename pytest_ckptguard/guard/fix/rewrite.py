"""Rewrite the asserts in the text of one file."""

import ast
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import libcst as cst

from pytest_ckptguard.guard.boundary import Region
from pytest_ckptguard.guard.fix.error_class import ErrorClass
from pytest_ckptguard.guard.fix.names import LocalNames, ModuleNames
from pytest_ckptguard.guard.fix.statement import Indentation, replacement_for
from pytest_ckptguard.guard.fix.verify import check_rewrite
from pytest_ckptguard.guard.rules import ASSERT, DEBUG_ONLY, find_offences
from pytest_ckptguard.guard.source import Source
from pytest_ckptguard.guard.statements import DEFINITIONS, blocks, first_line, last_line, walk_statements

MAX_DEPTH = 60  # libcst recurses, in Python and in its parser
_COMPILERS = re.compile(r"(?:triton\.jit|(?:torch\.)?jit\.(?:script|script_method|export))\b")
_LINE_END = re.compile(r"\r\n?|\n")
_COMMENT = re.compile(r"[ \t\f]*#[^\r\n]*")
_SEMICOLON = re.compile(r"(?:[ \t\f]|\\\n)*;(?:[ \t\f]|\\\n)*")
_BEFORE_INLINE_BODY = re.compile(r":((?:[ \t\f]|\\(?:\r\n?|\n))*)\Z")


class Rewrite(NamedTuple):
    """The new text of a file, and what was done to it."""

    text: str
    fixed: list[ast.Assert]
    left: list[tuple[int, str]]  # the line of an assert that stays, and why


class TextEdit(NamedTuple):
    """New text for a span of the file."""

    start: int
    end: int
    text: str  # with \n for the line ends of the file


class _Place(NamedTuple):
    holder: ast.stmt | None
    block: list[ast.stmt]
    position: int


def rewrite(source: Source, region: Region, error: ErrorClass, width: int) -> Rewrite:
    """Replace the asserts of ``region``. Raise ``CannotFix`` where the result does not pass its check."""
    offences, _ = find_offences(source, region)
    asserts = [
        found.statement for found in offences if found.rule == ASSERT and isinstance(found.statement, ast.Assert)
    ]
    if not asserts:
        return Rewrite(source.text, [], [])
    mode_reads = {found.statement for found in offences if found.rule == DEBUG_ONLY}
    names = ModuleNames(source.tree)
    spelling, import_line = error.spelling_in(region.path, source.tree, names, asserts[0].lineno)
    names.used.add(spelling)  # no new local may hide it
    planner = _Planner(source, names, spelling, width)
    edits: list[TextEdit] = []
    fixed, left = [], []
    for statement in asserts:
        reason = "it depends on whether Python runs with -O" if statement in mode_reads else _obstacle(statement)
        reason = reason or planner.compiler_obstacle(statement)
        if not reason:
            try:
                edits += planner.edits_for(statement)
            except (cst.ParserSyntaxError, cst.CSTValidationError, RecursionError):
                reason = "libcst cannot parse it"
        if reason:
            left.append((statement.lineno, reason))
        else:
            fixed.append(statement)
    if not fixed:
        return Rewrite(source.text, [], left)
    if import_line:
        edits.append(planner.import_edit(import_line, fixed[0].lineno))
    text = planner.apply(edits)
    check_rewrite(source.tree, text, fixed, spelling, import_line)
    return Rewrite(text, fixed, left)


def _obstacle(statement: ast.Assert) -> str | None:
    if isinstance(statement.test, ast.Tuple) and statement.test.elts:
        return "its condition is a tuple, which is always true; take the parentheses away"
    level: list[ast.AST] = [statement]
    for _ in range(MAX_DEPTH):
        level = [child for node in level for child in ast.iter_child_nodes(node)]
    return f"it is nested more than {MAX_DEPTH} levels deep" if level else None


class _Planner:
    """Plans edits to the file's own text, which leave the rest of it as it is."""

    def __init__(self, source: Source, names: ModuleNames, error: str, width: int) -> None:
        self.source, self.text = source, source.text
        self._line_starts = [0, *(match.end() for match in _LINE_END.finditer(self.text)), len(self.text)]
        self._names, self._error, self._width = names, error, width
        holders = [(None, [source.tree.body]), *((node, blocks(node)) for node, _ in walk_statements(source.tree))]
        self._places = {
            statement: _Place(holder, block, position)
            for holder, inner in holders
            for block in inner
            for position, statement in enumerate(block)
        }

    def edits_for(self, statement: ast.Assert) -> list[TextEdit]:
        trail = list(self._trail(statement))
        _, block, position = trail[0]
        step = next(filter(None, map(self._step_at, [*trail, *self._first_places()])), "    ")
        indent = self._block_indent(trail[0], step)
        names = LocalNames(self._names, [(place.holder, place.block[: place.position]) for place in reversed(trail)])
        start, end = self.start(statement), self.end(statement)
        match = _COMMENT.match(self.text, end)
        comment, place = match[0] if match else "", Indentation(indent, step, self._width)
        text = replacement_for(self.between(start, end), comment, self._error, names, place)
        edits = [TextEdit(start, end + len(comment), text)]
        if not text.startswith("raise "):  # an `if` needs lines of its own
            gaps = [
                self._gap_after_colon(block),
                self._semicolon(block, position),
                self._semicolon(block, position + 1),
            ]
            edits += [TextEdit(*gap, "\n" + indent) for gap in gaps if gap]
        return edits

    def compiler_obstacle(self, statement: ast.Assert) -> str | None:
        for place in self._trail(statement):
            for decorator in map(ast.unparse, getattr(place.holder, "decorator_list", ())):
                found = _COMPILERS.match(decorator)
                if found:
                    return f"@{found[0]} compiles its function, and knows only a part of Python"
        return None

    def import_edit(self, line: str, first_use: int) -> TextEdit:
        """After the imports at the top of the file, else after its docstring, else before its first statement."""
        body = self.source.tree.body
        last = 0 if ast.get_docstring(self.source.tree) is not None else None
        for position, statement in enumerate(body):
            if isinstance(statement, DEFINITIONS) or last_line(statement) >= first_use:
                break
            if isinstance(statement, ast.Import | ast.ImportFrom):
                last = position
        if last is None:
            top = first_line(body[0])
            while top > 1 and re.match(r"#\s*ckptguard", self.source.lines[top - 2]):
                top -= 1
            start = self.line_start(top)
            return TextEdit(start, start, line + ("\n\n\n" if isinstance(body[0], DEFINITIONS) else "\n\n"))
        if self._semicolon(body, last + 1):
            return TextEdit(self.end(body[last]), self.end(body[last]), "; " + line)
        start = self.line_start(last_line(body[last]) + 1)
        return TextEdit(start, start, ("\n" if isinstance(body[last], ast.Expr) else "") + line + "\n")

    def line_start(self, line: int) -> int:
        return self._line_starts[line - 1]

    def start(self, node: ast.stmt) -> int:
        return self.line_start(node.lineno) + self.source.column(node.lineno, node.col_offset)

    def end(self, node: ast.stmt) -> int:
        return self.line_start(last_line(node)) + self.source.column(last_line(node), node.end_col_offset or 0)

    def between(self, start: int, end: int) -> str:
        return _LINE_END.sub("\n", self.text[start:end])

    def indent_of(self, line: int) -> str:
        text = self.source.lines[line - 1]
        return text[: len(text) - len(text.lstrip(" \t\f"))].rpartition("\f")[2]  # a form feed resets the count

    def apply(self, edits: Iterable[TextEdit]) -> str:
        pieces, position = [], 0
        for start, end, text in sorted(set(edits)):
            line_end = _LINE_END.search(self.text, start) or _LINE_END.search(self.text)
            pieces += [self.text[position:start], text.replace("\n", line_end[0]) if line_end else text]
            position = end
        return "".join([*pieces, self.text[position:]])

    def _trail(self, statement: ast.stmt | None) -> Iterator[_Place]:
        while statement:
            yield self._places[statement]
            statement = self._places[statement].holder

    def _first_places(self) -> Iterator[_Place]:
        return (_Place(node, block, 0) for node in self.source.tree.body for block in blocks(node))

    def _step_at(self, place: _Place) -> str | None:
        if place.holder is None or self._gap_after_colon(place.block):
            return None
        outer, inner = self._header_indent(place), self.indent_of(place.block[0].lineno)
        return inner[len(outer) :] if inner.startswith(outer) else None

    def _block_indent(self, place: _Place, step: str) -> str:
        if self._gap_after_colon(place.block):
            return self._header_indent(place) + step
        return self.indent_of(place.block[0].lineno)

    def _header_indent(self, place: _Place) -> str:
        line = place.holder.lineno if place.holder else 1
        if isinstance(place.holder, ast.Match):
            line = place.holder.cases[0].pattern.lineno
            while not self.source.lines[line - 1].lstrip().startswith("case"):
                line -= 1
        return self.indent_of(line)

    def _gap_after_colon(self, block: list[ast.stmt]) -> tuple[int, int] | None:
        """The space before a body that stands on the line of its header."""
        line = block[0].lineno
        while line > 1 and (above := self.source.lines[line - 2]).endswith("\\") and "#" not in above:
            line -= 1
        match = _BEFORE_INLINE_BODY.search(self.text, self.line_start(line), self.start(block[0]))
        return match.span(1) if match else None

    def _semicolon(self, block: list[ast.stmt], position: int) -> tuple[int, int] | None:
        """The separator that joins the statement at ``position`` to the one before it."""
        if not 0 < position < len(block):
            return None
        gap = self.end(block[position - 1]), self.start(block[position])
        return gap if _SEMICOLON.fullmatch(self.between(*gap)) else None
