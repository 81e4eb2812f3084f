"""Count and group case results by what a maintainer would mend."""

import os
import shlex
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from pytest_ckptguard.faults.groups import DEFAULT_GROUPS, OPT_IN_GROUPS, VALID_GROUP
from pytest_ckptguard.results import NORMAL, OPTIMIZED, TWIN_SUFFIX, CaseResult, Run

MEANINGS = {
    "rejected": "the loader refused it",
    "vague": "the refusal names neither what is wrong nor the wrong value",
    "incidental": "no check of the project caught it; a library failed on it by chance",
    "unused": "the loader never uses this tensor",
    "accepted": "the loader took it without an error",
    "assert": "only an assert stopped it, and python -O removes asserts",
    "wrong-error": "the loader failed with an error that does not count as a refusal",
    "crashed": "the loader killed its process or ran out of memory",
    "hung": "the loader did not finish in time",
    "loaded": "it loaded, with the same result as the valid checkpoint",
    "loaded-unchecked": "it loaded, but the test returned no result to compare",
    "refused": "the loader refused a valid checkpoint",
    "changed": "a valid checkpoint loaded with another result",
    "skipped": "the case was not run",
}
REMEDIES = {
    "vague": "Name the tensor, field or file in the message, or show the wrong value.",
    "incidental": "Check for this before the data is used, and raise an error that names it.",
    "unused": "Read and check the tensor; if the loader has no need of it, add its cases to `ignore`.",
    "accepted": "Check for this and raise; if such a checkpoint is valid for this project, add the case to `ignore`.",
    "assert": "Raise an error in place of the assert: `ckptguard fix` does that within the boundary.",
    "wrong-error": "Check for this first and raise a refusal; if this error is one, add its class to `errors`.",
    "crashed": "Check sizes and offsets against the file before mapping or allocating.",
    "hung": "Bound the loop by what the file holds; if the load is only slow, raise `timeout`.",
    "loaded-unchecked": "Return what was loaded from the test.",
    "refused": "Make the loader take this form; if the project does not support it, add the case to `ignore`.",
    "changed": "Make the result independent of this; if it may differ, add the case to `ignore`.",
    "skipped": "Run the case on a machine that can build it.",
}
_GROUP_RANKS = {group: rank for rank, group in enumerate((*DEFAULT_GROUPS, *OPT_IN_GROUPS, VALID_GROUP))}


class Cause(NamedTuple):
    """The gaps that have one verdict at one place."""

    verdict: str
    where: str  # a source line, or else what was damaged
    cases: Sequence[CaseResult]

    @property
    def title(self) -> str:
        example = self.cases[0]
        if not example.site:
            return f"{self.verdict}: {self.where}"
        error = f" ({example.error})" if self.verdict != "assert" else ""
        return f"{self.verdict}{error} at {self.where}"


class ModeDifference(NamedTuple):
    """A case whose verdict changes under ``python -O``."""

    normal: CaseResult
    optimized: CaseResult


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


def group_by_cause(cases: Iterable[CaseResult]) -> list[Cause]:
    """One cause for each verdict at one source line, or on one subject; the largest first."""
    grouped: dict[tuple[str, str], list[CaseResult]] = {}
    for case in cases:
        grouped.setdefault((case.verdict, case.site or case.subject), []).append(case)
    causes = [Cause(verdict, where, members) for (verdict, where), members in grouped.items()]
    return sorted(causes, key=lambda cause: (-len(cause.cases), cause.where, cause.verdict))


def mode_differences(cases: Sequence[CaseResult]) -> list[ModeDifference]:
    """The cases that ran in both modes and got two verdicts."""
    twins = {(case.test.removesuffix(TWIN_SUFFIX), case.case): case for case in cases if case.mode == OPTIMIZED}
    pairs = ((case, twins.get((case.test, case.case))) for case in cases if case.mode == NORMAL)
    return [
        ModeDifference(normal, twin)
        for normal, twin in pairs
        if twin and twin.verdict != normal.verdict and "skipped" not in (normal.verdict, twin.verdict)
    ]


def rerun(case: CaseResult, run: Run) -> str:
    """A command that runs this case alone, in its mode."""
    # A character that cannot be shown cannot be pasted either, but the pattern's "?" matches it.
    pattern = "".join(character if character.isprintable() else "?" for character in case.case)
    return f"{run.command} {quote(run.test_prefix + case.test)} --ckptguard-case={quote(pattern)}"


def quote(argument: str) -> str:
    quoted = shlex.quote(argument)
    return f'"{argument}"' if os.name == "nt" and quoted != argument else quoted
