"""Scan the files of the boundary, and check that each of its entries matches something."""

from collections.abc import Sequence
from typing import NamedTuple

from pytest_ckptguard.guard.boundary import MODULE_LEVEL, Boundary, BoundaryEntry, Region, selects
from pytest_ckptguard.guard.prefilter import might_hold_finding
from pytest_ckptguard.guard.rules import UNREADABLE, find_in_source
from pytest_ckptguard.guard.source import TOO_DEEP, Source, Unreadable, decode, read_bytes, read_source
from pytest_ckptguard.settings.parse import closest
from pytest_ckptguard.support.files import display_path
from pytest_ckptguard.support.results import Finding


class Scan(NamedTuple):
    """The result of scanning the boundary."""

    findings: list[Finding]
    problems: list[str]  # failures of the settings, which have no source line


def scan_boundary(boundary: Boundary, regions: Sequence[Region] | None = None) -> Scan:
    """Scan the whole boundary, or only ``regions`` of it. The entries are checked either way."""
    everything = boundary.regions
    findings = [found for region in (everything if regions is None else regions) for found in _scan(region, boundary)]
    problems = [problem for entry in boundary.entries if (problem := problem_with(entry, boundary))]
    if boundary.entries and not problems and all(map(_is_all_excluded, everything)):
        problems.append("`exclude` takes everything out of the boundary, so nothing is checked")
    return Scan(sorted(findings, key=lambda found: (found.path, found.line, found.column, found.rule)), problems)


def _scan(region: Region, boundary: Boundary) -> list[Finding]:
    try:
        data = read_bytes(region.path)
        if not might_hold_finding(data):
            return []
        return find_in_source(Source(decode(data)), region, display_path(region.path, boundary.root))
    except RecursionError:
        failure = Unreadable(TOO_DEEP)
    except Unreadable as error:
        failure = error
    path = display_path(region.path, boundary.root)
    return [Finding(path, failure.line, UNREADABLE, None, detail=str(failure))]


def _is_all_excluded(region: Region) -> bool:
    return all(
        selector is not None and any(selector == other or selects(other, selector) for other in region.excluded)
        for selector in region.included
    )


def problem_with(entry: BoundaryEntry, boundary: Boundary) -> str | None:
    """Say why the entry matches nothing, or return None where it matches."""
    subject = f"the `{entry.setting}` entry {entry.text!r}"
    if not entry.matches:
        return f"{subject} matches no Python file, folder or module from {boundary.root}; correct it or take it out"
    if entry.selector in (None, MODULE_LEVEL):
        return None
    names: list[str] = []
    unread = ""
    for match in entry.matches:
        try:
            found = [name for _, name in read_source(match.path).definitions]
        except Unreadable as error:
            unread = f"; {display_path(match.path, boundary.root)} was not searched, as {error}"
            continue
        if any(selects(entry.selector, name) for name in found):
            return None
        names += found
    methods = [name for name in names if selects(f"*.{entry.selector}", name)]
    return f"{subject} matches no function or class{unread or closest(entry.selector or '', methods or names)}"
