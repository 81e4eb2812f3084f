"""Narrow a run to what concerns one family, so that the page can show each family a report of its own."""

import re
from collections.abc import Iterable, Iterator
from functools import cache

from pytest_ckptguard.reports.cases import grouped
from pytest_ckptguard.support.results import Run


def runs_by_family(run: Run) -> Iterator[tuple[str, Run]]:
    """Give each family with its part of the run. What belongs to no family in particular is in every part."""
    items = grouped(run.items, lambda item: item.family)
    cases = grouped(run.cases, lambda case: case.family)
    names = {*items, *cases}
    reached: dict[str, set[str]] = {}  # the families whose cases lead to a file, or to a line as path:line
    for place, family in {(place, case.family) for case in run.cases for place in (case.site, case.where) if place}:
        for key in (place, place.rpartition(":")[0]):
            reached.setdefault(key, set()).add(family)

    @cache
    def owners(path: str, line: int, function: str = "") -> set[str]:
        in_path = names.intersection(path.removesuffix(".py").split("/")) or _named_in(path, names)
        in_function = set() if in_path else _named_in(function, names)
        if in_function:  # the file has a function for each family
            return in_function | reached.get(f"{path}:{line}", set())
        return in_path | reached.get(path, set()) or names

    for name in sorted(names):
        guard = [found for found in run.guard if name in owners(found.path, found.line, found.function or "")]
        yield (
            name,
            run._replace(
                items=items.get(name, []),
                cases=cases.get(name, []),
                parts=[part for part in run.parts if part.family == name],
                guard=guard,
                other_findings=len(run.guard) - len(guard),
                checks=[check for check in run.checks if name in owners(check.path, check.line)],
                undeclared=[place for place in run.undeclared if name in owners(*place)],
                unchecked=[sentence for sentence in run.unchecked if name in _subjects(sentence, names)],
            ),
        )


def _named_in(text: str, names: Iterable[str]) -> set[str]:
    """Return the longest of the names that stand in the text as words: modeling_qwen_vl.py is not qwen's."""
    words = f"_{'_'.join(re.findall(r'[A-Z]?[a-z0-9]+|[A-Z0-9]+(?![a-z])', text))}_".lower()
    found = [name for name in names if f"_{name.lower().replace('-', '_')}_" in words]
    return {name for name in found if len(name) == max(map(len, found))}


def _subjects(sentence: str, names: set[str]) -> set[str]:
    """A sentence about a few families begins with their names."""
    listed = set(sentence.partition(": ")[0].split(", "))
    return listed if listed <= names else names
