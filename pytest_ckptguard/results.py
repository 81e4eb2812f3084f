"""What a run found, as plain values. Every report is made from one ``Run``."""

from collections.abc import Sequence
from typing import NamedTuple

NORMAL = "normal"
OPTIMIZED = "optimized"
MODES = (NORMAL, OPTIMIZED)
TWIN_SUFFIX = "[-O]"
DEFAULT_FAMILY = "default"  # the one family of a project that names none

GOOD_VERDICTS = ("rejected", "loaded")
BAD_VERDICTS = ("accepted", "assert", "wrong-error", "incidental", "unused", "crashed", "hung", "refused", "changed")
OPTIONAL_VERDICTS = ("vague", "loaded-unchecked", "skipped")  # they fail a test only when named in fail-on


class Finding(NamedTuple):
    """One result of the source guard."""

    path: str
    line: int
    rule: str
    function: str | None  # the qualified name; None at module level
    column: int = 1
    source: str = ""  # the statement's first line
    detail: str = ""  # why a file is unreadable or a waiver stale
    key: str = ""  # what the baseline knows it by: the same after a move or a reformat
    known: bool = False


class CaseResult(NamedTuple):
    """One load of one case in one mode."""

    test: str  # the node id, so a twin's ends in [-O]
    family: str
    group: str
    case: str
    mode: str
    verdict: str
    description: str  # the fault in words
    subject: str  # the tensor role or config field that was damaged; else the fault's name
    error: str | None = None
    message: str | None = None
    site: str | None = None
    detail: str | None = None  # what happened when nothing was raised: a signal, a limit, a reason to skip
    gap: bool = False  # the verdict is one that fails a test
    known: bool = False  # the baseline has this gap
    kept: str | None = None  # where --ckptguard-keep put the files


class ItemResult(NamedTuple):
    """One checkpoint test item."""

    test: str
    family: str
    group: str
    mode: str
    outcome: str  # passed, failed, skipped or xfailed
    reason: str | None = None
    checked: bool = True  # False when its cases were not judged, as after a failed control


class Check(NamedTuple):
    """A ``raise`` or ``assert`` of the boundary, and whether a case set it off."""

    path: str
    line: int
    fired: bool


class Location(NamedTuple):
    """A line of the project's source."""

    path: str
    line: int


class Run(NamedTuple):
    """All that one run found, and what a report needs to offer commands that repeat a part of it."""

    complete: bool = True
    items: Sequence[ItemResult] = ()
    guard: Sequence[Finding] = ()
    cases: Sequence[CaseResult] = ()
    checks: Sequence[Check] = ()
    undeclared: Sequence[Location] = ()
    problems: Sequence[str] = ()  # failures that have no source line or case: an empty glob, a stale ignore
    guard_ran: bool = False
    coverage_ran: bool = False
    command: str = "pytest -p ckptguard"  # with the flags that a rerun needs
    settings_folder: str = "."  # from the folder where pytest was started; "." too if it lies above that
    test_prefix: str = ""  # put before a node id, it gives a path from the folder where pytest was started
