"""Group gaps into causes: the list of things to do.

A cause is one defect of ``remedies``, across tensors, groups and families. So a loader that checks no shape has one
cause for that, whether it accepts a given tensor or trips over it by chance.
"""

import builtins
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from pytest_ckptguard.reports.cases import (
    TENSOR_GROUPS,
    case_key,
    distinct,
    example_of,
    grouped,
    is_of_program,
    new_gaps,
)
from pytest_ckptguard.reports.remedies import ASSERT, RAISED_ASSERTION, Defect, defect_of
from pytest_ckptguard.reports.words import families, some_of
from pytest_ckptguard.support.results import NORMAL, CaseResult, Run
from pytest_ckptguard.support.text import counted
from pytest_ckptguard.support.verdicts import Verdict

MAX_ERRORS = 2  # classes of error that get a cause of their own for one defect; the rarer ones share one
_READ_BY_VALIDATOR = (".safetensors", ".gguf", ".ftw")
_SIGNAL = re.compile(r"\bSIG[A-Z]+\b")


class Place(NamedTuple):
    """A line to change, and the gaps that lead to it."""

    where: str
    cases: Sequence[CaseResult]

    @property
    def subjects(self) -> str:
        return some_of((case.subject for case in self.cases), "kind of case", "kinds of case")


class Cause(NamedTuple):
    """The gaps that one change to the loaders would close."""

    id: str
    title: str
    defect: Defect
    error: str | None  # the class that every one of its gaps raised
    cases: Sequence[CaseResult]  # once for each mode

    @property
    def size(self) -> int:
        return distinct(self.cases)

    @property
    def families(self) -> list[str]:
        return sorted({case.family for case in self.cases})

    @property
    def extent(self) -> str:
        """Such as "12 cases in 4 families"."""
        return " in ".join(filter(None, (counted(self.size, "case"), families(self.families))))

    @property
    def telling_cases(self) -> list[CaseResult]:
        """Each gap once. Where both modes have it, the normal one, in which an assert still shows its line."""
        normal = {case_key(case) for case in self.cases if case.mode == NORMAL}
        return [case for case in self.cases if case.mode == NORMAL or case_key(case) not in normal]

    def suits_validator(self, run: Run) -> bool:
        """Tell whether the validator would help. A program cannot call it, and a loader may be calling it already."""
        if not self.defect.validator:
            return False
        served = {
            case.family
            for case in run.cases
            if is_of_program(case) or (case.error == "MalformedCheckpoint" and case.group in TENSOR_GROUPS)
        }
        return bool(set(self.families) - served - unread_families(run))

    def advice(self, run: Run) -> str:
        """Return the remedy, without what the list says once for all causes."""
        # A built-in class, such as KeyError, would pass any accident off as a refusal.
        if not self.defect.fault or self.error is None or hasattr(builtins, self.error):
            return self.defect.remedy
        how = f"pass `--error MODULE.{self.error}`" if run.run_command else "add it to `errors`"
        return f"{self.defect.remedy} If {self.error} is a refusal already, {how}."

    def remedy(self, run: Run) -> str:
        """Return the whole remedy, for a reader who sees this cause alone."""
        first = "Add a reference first (`ckptguard snapshot`), so that published models go on loading."
        if self.suits_validator(run):
            return f"{first} Then call `{self.defect.validator}` before the load. Or by hand: {self.advice(run)}"
        return f"{first} {self.advice(run)}"

    def places(self) -> list[Place]:
        """Return the lines to change, first the one with the most gaps."""
        by_line = grouped(self.telling_cases, lambda case: case.where or case.site or "")
        places = (Place(where, cases) for where, cases in by_line.items() if where)
        return sorted(places, key=lambda place: (-len(place.cases), place.where))

    def example(self) -> CaseResult:
        """Pick a case that raised nothing, which is the worst outcome, or else one with the commonest error."""
        by_error = grouped(self.telling_cases, lambda case: case.error or "")
        error = min(by_error, key=lambda error: (bool(error), -len(by_error[error]), error))
        return example_of(by_error[error])


def group_by_cause(cases: Iterable[CaseResult]) -> list[Cause]:
    """Group the gaps among ``cases``, known or new. The largest cause comes first."""
    gaps = [case for case in cases if case.gap]
    # What python -O does with a case that an assert stopped is that assert's doing, and no cause of its own.
    # An AssertionError that is still raised under python -O comes from no assert.
    asserted = {case_key(case): ASSERT for case in gaps if case.verdict == Verdict.ASSERT}
    asserted |= {
        case_key(case): RAISED_ASSERTION for case in gaps if case.verdict == Verdict.ASSERT and case.mode != NORMAL
    }
    by_defect = grouped(gaps, lambda case: asserted.get(case_key(case)) or defect_of(case))
    return _largest_first(cause for defect, members in by_defect.items() for cause in _causes(defect, members))


def things_to_do(causes: Iterable[Cause]) -> list[Cause]:
    """Leave out the gaps that the baseline knows."""
    return _largest_first(cause._replace(cases=new_gaps(cause.cases)) for cause in causes)


def unread_families(run: Run) -> set[str]:
    """Return the families whose weights are in a format that the validator does not read, such as ONNX."""
    read = {part.family for part in run.parts if part.path.endswith(_READ_BY_VALIDATOR)}
    return {part.family for part in run.parts} - read


def _largest_first(causes: Iterable[Cause]) -> list[Cause]:
    return sorted((cause for cause in causes if cause.cases), key=lambda cause: (-cause.size, cause.id))


def _causes(defect: Defect, gaps: Sequence[CaseResult]) -> Iterator[Cause]:
    if defect.id == "crashed":
        for signal, members in grouped(gaps, _signal).items():
            title = f"the loader dies of {signal}" if signal else defect.title
            yield Cause(_id(defect, signal), title, defect, _common_error(members), members)
    elif defect.is_split_by_error:
        counts = Counter(case.error for case in gaps if case.error)
        common = sorted(counts, key=lambda error: (-counts[error], error))[:MAX_ERRORS]
        by_error = grouped(gaps, lambda case: case.error if case.error in (None, *common) else "other")
        for error, members in by_error.items():
            yield _cause(_id(defect, error), defect, members)
    else:
        yield _cause(defect.id, defect, gaps)


def _cause(cause_id: str, defect: Defect, gaps: Sequence[CaseResult]) -> Cause:
    error, title = _common_error(gaps), defect.title
    if defect.fault and all(case.error for case in gaps):
        title = f"{defect.fault} surfaces as {error or 'various errors'}"
        if all(case.verdict == Verdict.INCIDENTAL for case in gaps):
            title = f"{defect.fault} is caught only by chance, in a library"
    return Cause(cause_id, title, defect, error, gaps)


def _id(defect: Defect, kind: str | None) -> str:
    return f"{defect.id}/{kind}" if kind else defect.id


def _common_error(gaps: Iterable[CaseResult]) -> str | None:
    errors = {case.error for case in gaps}
    return errors.pop() if len(errors) == 1 else None


def _signal(case: CaseResult) -> str:
    match = _SIGNAL.search(f"{case.detail} {case.message}")
    return match[0] if match else ""
