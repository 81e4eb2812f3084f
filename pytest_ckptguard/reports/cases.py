"""Pick, count and order case results."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

from pytest_ckptguard.checkpoints.faults.groups import GROUPS, Compared, group_named
from pytest_ckptguard.support.results import NORMAL, OPTIMIZED, TWIN_SUFFIX, CaseResult
from pytest_ckptguard.support.verdicts import Verdict

TENSOR_GROUPS = {"tensor-shape", "tensor-missing"}
_GROUP_RANKS = {group: rank for rank, group in enumerate(GROUPS)}

Key = TypeVar("Key", bound=Hashable)
Member = TypeVar("Member")


def grouped(members: Iterable[Member], key: Callable[[Member], Key]) -> dict[Key, list[Member]]:
    groups: dict[Key, list[Member]] = {}
    for member in members:
        groups.setdefault(key(member), []).append(member)
    return groups


def new_gaps(cases: Iterable[CaseResult]) -> list[CaseResult]:
    return [case for case in cases if case.gap and not case.known]


def case_key(case: CaseResult) -> tuple[str, str]:
    """Return what a case has in common with its twin."""
    return case.test.removesuffix(TWIN_SUFFIX), case.case


def distinct(cases: Iterable[CaseResult]) -> int:
    """Count the cases. One that ran in both modes counts once."""
    return len({case_key(case) for case in cases})


def fault_of(case: CaseResult) -> str:
    """Return the middle of the id ``group/fault:target``."""
    return case.case.removeprefix(f"{case.group}/").partition(":")[0]


def target_of(case: CaseResult) -> str:
    """Return the end of the id ``group/fault:target``."""
    return case.case.partition(":")[2]


def has_role(case: CaseResult) -> bool:
    """Tell whether the case damages one tensor or config field, and not a file."""
    return not case.subject.startswith(f"{case.group}/")


def is_of_program(case: CaseResult) -> bool:
    """Tell whether the case shows that the loader is a program, which ``run_program`` started."""
    return case.error == "ProgramRefused"


def is_option(case: CaseResult) -> bool:
    """Tell whether the case is the family's model with one option of its config changed, or the control of those."""
    return group_named(case.group).compared is Compared.WITH_REFERENCE


def option_of(case: CaseResult) -> str:
    """Return the ``FIELD:VALUE`` of an option's id."""
    return case.case.removeprefix(f"{case.group}/")


def group_order(group: str) -> tuple[int, str]:
    """Sort the catalogue's groups in its own order, and a project's own groups after them."""
    return _GROUP_RANKS.get(group, len(_GROUP_RANKS)), group


def example_of(cases: Iterable[CaseResult]) -> CaseResult:
    """Pick the same case in whatever order the items ran."""
    return min(cases, key=lambda case: (group_order(case.group), case.family, case.test))


def mode_differences(cases: Sequence[CaseResult]) -> list[tuple[CaseResult, CaseResult]]:
    """Return each case that got another verdict under ``python -O``, with its twin."""
    twins = {case_key(case): case for case in cases if case.mode == OPTIMIZED}
    pairs = ((case, twins.get(case_key(case))) for case in cases if case.mode == NORMAL)
    return [
        (normal, twin)
        for normal, twin in pairs
        if twin and twin.verdict != normal.verdict and Verdict.SKIPPED not in (normal.verdict, twin.verdict)
    ]
