"""What a run found, as plain values. Every report is made from one ``Run``."""

from collections.abc import Sequence
from typing import NamedTuple

from pytest_ckptguard.support.verdicts import Verdict

NORMAL = "normal"
OPTIMIZED = "optimized"
MODES = (NORMAL, OPTIMIZED)
TWIN_SUFFIX = "[-O]"
DEFAULT_FAMILY = "default"  # the one family of a project that names none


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
    verdict: Verdict
    description: str  # the fault in words
    subject: str  # the tensor role or config field that was damaged; else the fault's name
    error: str | None = None
    message: str | None = None
    site: str | None = None
    detail: str | None = None  # what happened when nothing was raised: a signal, a limit, a reason to skip
    gap: bool = False  # the verdict is one that fails a test
    known: bool = False  # the baseline has this gap
    kept: str | None = None  # where --ckptguard-keep put the files
    where: str | None = None  # the line to change: the site, else what read the damaged thing, else the loader
    difference: str | None = None  # how the result of a `changed` case differs
    published_by: str | None = None  # who writes or publishes checkpoints in this form, or with this option
    refusal_class: str | None = None  # the error's name as `errors` takes it, if it looks like a deliberate refusal


class ItemResult(NamedTuple):
    """One checkpoint test item."""

    test: str
    family: str
    group: str
    mode: str
    outcome: str  # passed, failed, skipped or xfailed
    reason: str | None = None
    checked: bool = True  # False when its cases were not judged, as after a failed control
    errors: Sequence[str] = ("ValueError",)  # the classes that count as its refusals


class PartResult(NamedTuple):
    """One file or state dict of a family's checkpoint, and how many cases damaged it."""

    test: str  # the test function's node id, without the plugin's parameters
    family: str
    path: str  # inside the checkpoint
    cases: int
    reason: str | None = None  # why it has no case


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
    other_findings: int = 0  # of the guard, where the run is narrowed to one family
    coverage_ran: bool = False
    command: str = "pytest -p ckptguard"  # with the flags that a rerun needs
    settings_folder: str = "."  # from the folder where pytest was started; "." too if it lies above that
    test_prefix: str = ""  # put before a node id, it gives a path from the folder where pytest was started
    run_command: str = ""  # set under `ckptguard run`: that command, with {options} where --case may go
    parts: Sequence[PartResult] = ()
    unchecked: Sequence[str] = ()  # further things that the run did not check, each as a sentence
    verdicts_off: Sequence[str] = ()  # the bad verdicts that `fail-on` leaves out
    contracts: str = "contracts/{family}.json"
    traced_files: Sequence[str] = ()  # with --ckptguard-coverage: the project's files that ran during a load
