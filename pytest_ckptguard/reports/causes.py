"""Group cases by what a maintainer would mend, and put that into words."""

import os
import shlex
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from pytest_ckptguard.results import NORMAL, OPTIMIZED, TWIN_SUFFIX, CaseResult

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


class Cause(NamedTuple):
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
    normal: CaseResult
    optimized: CaseResult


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


def rerun_command(case: CaseResult, command: str, test_prefix: str) -> str:
    """A command that runs this case alone, in its mode."""
    return f"{command} {quote(test_prefix + case.test)} --ckptguard-case={quote(case.case)}"


def quote(argument: str) -> str:
    quoted = shlex.quote(argument)
    return f'"{argument}"' if os.name == "nt" and quoted != argument else quoted
