"""Find the asserts, the code that depends on -O and the stale waivers in one parsed file."""

import ast
import zlib
from bisect import bisect_left
from collections.abc import Iterator
from typing import NamedTuple

from pytest_ckptguard.guard.boundary import Region
from pytest_ckptguard.guard.source import Source
from pytest_ckptguard.guard.statements import first_line, last_line, own_nodes, walk_statements
from pytest_ckptguard.guard.waivers import Waiver, find_waivers, statements_by_line
from pytest_ckptguard.support.results import Finding

ASSERT = "assert"
DEBUG_ONLY = "debug-only"
STALE_WAIVER = "stale-waiver"
UNREADABLE = "unreadable"

_MAX_SOURCE_LENGTH = 200
_MAX_KEY_LENGTH = 80
_ONLY_SHOW = {"print", "debug", "info", "warning", "error", "critical", "log"}


class Offence(NamedTuple):
    """A statement that breaks a rule."""

    rule: str
    statement: ast.stmt
    function: str | None
    subject: ast.expr  # the condition, or the read of the mode


def find_offences(source: Source, region: Region) -> tuple[list[Offence], list[Waiver]]:
    """Return the offences that are in the boundary and not waived, and the waivers that do nothing."""
    mode_reads = _ModeReads(source) if "__debug__" in source.text or "optimize" in source.text else None
    offences = []
    for statement, function in walk_statements(source.tree):
        if isinstance(statement, ast.Assert):
            offences.append(Offence(ASSERT, statement, function, statement.test))
        read = mode_reads.first_in(statement) if mode_reads else None
        if read:
            is_branch = isinstance(statement, ast.If | ast.While)
            offences.append(Offence(DEBUG_ONLY, statement, function, vars(statement)["test"] if is_branch else read))
    waivers = find_waivers(source)
    by_line = statements_by_line(offence.statement for offence in offences) if waivers else {}
    waived: set[ast.stmt] = set()
    stale = []
    for waiver in waivers:
        covered = waiver.covered(by_line)
        if waiver.reason and covered:
            waived.update(covered)
        elif region.covers(waiver.function(source)):
            stale.append(waiver)
    return [found for found in offences if found.statement not in waived and region.covers(found.function)], stale


def find_in_source(source: Source, region: Region, path: str) -> list[Finding]:
    """Return the findings of one file, which reports call ``path``."""
    offences, stale = find_offences(source, region)
    findings = []
    for rule, statement, function, subject in offences:
        line = statement.lineno
        column = source.column(line, statement.col_offset) + 1
        findings.append(Finding(path, line, rule, function, column, _quote(source, line), key=_expression_key(subject)))
    for waiver in stale:
        detail = "covers nothing" if waiver.reason else "gives no reason"
        key = _shorten(" ".join(waiver.reason.split())) or "no reason"
        function, quoted = waiver.function(source), _quote(source, waiver.line)
        findings.append(Finding(path, waiver.line, STALE_WAIVER, function, waiver.column, quoted, detail, key))
    return findings


def _quote(source: Source, line: int) -> str:
    text = source.lines[line - 1].strip()
    return text if len(text) <= _MAX_SOURCE_LENGTH else text[:_MAX_SOURCE_LENGTH] + "..."


class _ModeReads:
    """Finds where a module asks whether Python runs with -O, under any name for ``sys`` or ``sys.flags``."""

    def __init__(self, source: Source) -> None:
        self._lines = [
            number for number, line in enumerate(source.lines, 1) if "__debug__" in line or "optimize" in line
        ]
        self._sys = {"sys"}
        self._flags: set[str] = set()
        for statement, _ in walk_statements(source.tree):
            if isinstance(statement, ast.Import):
                self._sys.update(name.asname or "sys" for name in statement.names if name.name == "sys")
            elif isinstance(statement, ast.ImportFrom) and statement.module == "sys":
                self._flags.update(name.asname or "flags" for name in statement.names if name.name in ("flags", "*"))
            elif isinstance(statement, ast.Assign) and self._is_flags(statement.value):
                self._flags.update(target.id for target in statement.targets if isinstance(target, ast.Name))

    def first_in(self, statement: ast.stmt) -> ast.expr | None:
        """A read that is stored or passed on counts, since the branch is then elsewhere; one that is shown does not."""
        if bisect_left(self._lines, first_line(statement)) == bisect_left(self._lines, last_line(statement) + 1):
            return None
        nodes = list(own_nodes(statement))
        shown = {value for node in nodes for value in _shown_by(node)}
        reads = [node for node in nodes if isinstance(node, ast.expr) and self._is_read(node) and node not in shown]
        return min(reads, key=lambda node: (node.lineno, node.col_offset), default=None)

    def _is_read(self, node: ast.expr) -> bool:
        match node:
            case ast.Name(id="__debug__") | ast.Attribute(attr="__debug__"):
                return True
            case ast.Attribute(value=owner, attr="optimize"):
                return self._is_flags(owner)
            case ast.Call(func=ast.Name(id="getattr"), args=[owner, ast.Constant(value="optimize"), *_]):
                return self._is_flags(owner)
        return False

    def _is_flags(self, node: ast.expr) -> bool:
        match node:
            case ast.Attribute(value=ast.Name(id=name) | ast.Attribute(attr=name), attr="flags"):
                return name in self._sys
            case ast.Name(id=name):
                return name in self._flags
        return False


def _shown_by(node: ast.AST) -> Iterator[ast.expr]:
    match node:
        case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name), args=arguments) if name in _ONLY_SHOW:
            yield from arguments
        case _ if type(node).__name__ in ("FormattedValue", "Interpolation"):
            yield vars(node)["value"]


def _expression_key(expression: ast.expr) -> str:
    """Make the baseline's key for a finding. A move, a reformat or another Python does not change it."""
    return _shorten(ast.unparse(_portable(expression)).replace("lambda :", "lambda:"))


def _shorten(text: str) -> str:
    if len(text) <= _MAX_KEY_LENGTH:
        return text
    return f"{text[: _MAX_KEY_LENGTH - 12]}... {zlib.crc32(text.encode()):08x}"


def _portable(node: ast.AST) -> ast.AST:
    """A copy without the forms that ``ast.unparse`` spells differently from one version to the next."""
    if type(node).__name__ in ("JoinedStr", "TemplateStr"):
        return ast.Name("f'...'")
    if isinstance(node, ast.Constant):
        return ast.Name(ascii(node.value)) if isinstance(node.value, str) else node
    fields = {name: _portable_field(value) for name, value in ast.iter_fields(node)}
    if isinstance(node, ast.comprehension) and isinstance(node.target, ast.Tuple):
        fields["target"] = ast.Name(", ".join(map(ast.unparse, node.target.elts)))
    return type(node)(**fields)


def _portable_field(value: object) -> object:
    if isinstance(value, list):
        return [_portable_field(element) for element in value]
    return _portable(value) if isinstance(value, ast.AST) else value
