"""Ways to pick and count case results that every report shares."""

from collections.abc import Iterable

from pytest_ckptguard.faults.groups import DEFAULT_GROUPS, OPT_IN_GROUPS, VALID_GROUP
from pytest_ckptguard.results import TWIN_SUFFIX, CaseResult

_GROUP_RANKS = {group: rank for rank, group in enumerate((*DEFAULT_GROUPS, *OPT_IN_GROUPS, VALID_GROUP))}


def new_gaps(cases: Iterable[CaseResult]) -> list[CaseResult]:
    return [case for case in cases if case.gap and not case.known]


def case_key(case: CaseResult) -> tuple[str, str]:
    """The same for a case and its twin."""
    return case.test.removesuffix(TWIN_SUFFIX), case.case


def distinct(cases: Iterable[CaseResult]) -> int:
    """A case that ran in both modes counts once."""
    return len({case_key(case) for case in cases})


def group_order(group: str) -> tuple[int, str]:
    """The catalogue's order, and then a project's own groups."""
    return _GROUP_RANKS.get(group, len(_GROUP_RANKS)), group


def example_of(cases: Iterable[CaseResult]) -> CaseResult:
    """The same case in whatever order the items ran."""
    return min(cases, key=lambda case: (group_order(case.group), case.family, case.test))
