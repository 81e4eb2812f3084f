"""Apply the rules to one parsed file."""

import ast
from typing import NamedTuple

from pytest_ckptguard.guard.boundary import Region
from pytest_ckptguard.guard.keys import expression_key, shorten
from pytest_ckptguard.guard.mode_reads import ModeReads
from pytest_ckptguard.guard.source import Source
from pytest_ckptguard.guard.statements import walk_statements
from pytest_ckptguard.guard.waivers import Waiver, find_waivers, statements_by_line
from pytest_ckptguard.results import Finding

ASSERT = "assert"
DEBUG_ONLY = "debug-only"
STALE_WAIVER = "stale-waiver"
UNREADABLE = "unreadable"

_MAX_SOURCE_LENGTH = 200


class Offence(NamedTuple):
    rule: str
    statement: ast.stmt
    function: str | None
    subject: ast.expr  # the condition, or the read of the mode


def find_offences(source: Source, region: Region) -> tuple[list[Offence], list[Waiver]]:
    """What is in the boundary and not waived, and the waivers that do nothing."""
    mode_reads = ModeReads(source) if "__debug__" in source.text or "optimize" in source.text else None
    offences = []
    for statement, function in walk_statements(source.tree):
        if isinstance(statement, ast.Assert):
            offences.append(Offence(ASSERT, statement, function, statement.test))
        if mode_reads and (read := mode_reads.first_in(statement)):
            is_branch = isinstance(statement, ast.If | ast.While)
            offences.append(Offence(DEBUG_ONLY, statement, function, vars(statement)["test"] if is_branch else read))
    waivers = find_waivers(source)
    by_line = statements_by_line(offence.statement for offence in offences) if waivers else {}
    waived: set[ast.stmt] = set()
    stale = []
    for waiver in waivers:
        if waiver.reason and (covered := waiver.covered(by_line)):
            waived.update(covered)
        elif region.covers(waiver.function(source)):
            stale.append(waiver)
    return [found for found in offences if found.statement not in waived and region.covers(found.function)], stale


def find_in_source(source: Source, region: Region, path: str) -> list[Finding]:
    offences, stale = find_offences(source, region)
    findings = []
    for rule, statement, function, subject in offences:
        line = statement.lineno
        column = source.column(line, statement.col_offset) + 1
        findings.append(Finding(path, line, rule, function, column, _quote(source, line), key=expression_key(subject)))
    for waiver in stale:
        findings.append(
            Finding(
                path,
                waiver.line,
                STALE_WAIVER,
                waiver.function(source),
                waiver.column,
                _quote(source, waiver.line),
                detail="covers nothing" if waiver.reason else "gives no reason",
                key=shorten(" ".join(waiver.reason.split())) or "no reason",
            )
        )
    return findings


def _quote(source: Source, line: int) -> str:
    text = source.lines[line - 1].strip()
    return text if len(text) <= _MAX_SOURCE_LENGTH else text[:_MAX_SOURCE_LENGTH] + "..."
