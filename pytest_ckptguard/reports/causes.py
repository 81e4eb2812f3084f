"""Group gaps into causes: the list of things to do.

A cause is one defect of ``remedies``, across tensors, groups and families. So a loader that checks no shape has one
cause for that, whether it accepts a given tensor or trips over it by chance.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from pytest_ckptguard.reports.cases import (
    case_key,
    distinct,
    example_of,
    grouped,
    new_gaps,
)
from pytest_ckptguard.reports.remedies import ASSERT, MISSING, RAISED_ASSERTION, Defect, defect_of
from pytest_ckptguard.reports.words import families, some_of
from pytest_ckptguard.support.results import NORMAL, CaseResult
from pytest_ckptguard.support.text import counted
from pytest_ckptguard.support.verdicts import Harm, Verdict

MAX_ERRORS = 2  # classes of error that get a cause of their own for one defect; the rarer ones share one
_HARMS = list(Harm)
_STEPS_IN_A_HARM = 3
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
    def rank(self) -> int:
        """The place of its gravest gap in the order of harms."""
        return min(rank_of(verdict, self.defect) for verdict in {case.verdict for case in self.cases})

    @property
    def harm(self) -> Harm:
        return _HARMS[self.rank // _STEPS_IN_A_HARM]

    @property
    def families(self) -> list[str]:
        return sorted({case.family for case in self.cases})

    @property
    def extent(self) -> str:
        """Such as "12 cases in 4 families"."""
        extent = " in ".join(filter(None, (counted(self.size, "case"), families(self.families))))
        loading = distinct(case for case in self.cases if case.verdict == Verdict.ACCEPTED)
        if self.defect.fault and 0 < loading < self.size:  # the others get a poor error
            return f"{extent}, of which {loading:,} {'loads' if loading == 1 else 'load'}"
        return extent

    @property
    def telling_cases(self) -> list[CaseResult]:
        """Each gap once. Where both modes have it, the normal one, in which an assert still shows its line."""
        normal = {case_key(case) for case in self.cases if case.mode == NORMAL}
        return [case for case in self.cases if case.mode == NORMAL or case_key(case) not in normal]

    def places(self) -> list[Place]:
        """Return the lines to change, first the one with the most gaps."""
        by_line = grouped(self.telling_cases, lambda case: case.where or case.site or "")
        places = (Place(where, cases) for where, cases in by_line.items() if where)
        return sorted(places, key=lambda place: (-len(place.cases), place.where))

    def example(self) -> CaseResult:
        """Pick one of its gravest cases: one that raised nothing, or else one with the commonest error."""
        kinds = grouped(self.telling_cases, lambda case: (rank_of(case.verdict, self.defect), case.error or ""))
        kind = min(kinds, key=lambda kind: (kind[0], bool(kind[1]), -len(kinds[kind]), kind[1]))
        return example_of(kinds[kind])


def rank_of(verdict: Verdict, defect: Defect) -> int:
    """Order gaps by harm. Within one, `changed` leads `unused`, and asserts lead missing tensors and then the rest."""
    harm = Verdict(verdict).harm or Harm.UNCHECKED
    step = int(verdict == Verdict.UNUSED)
    if harm is Harm.ACCEPTED:
        step = {ASSERT: 0, MISSING: 1}.get(defect, 2)
    return _HARMS.index(harm) * _STEPS_IN_A_HARM + step


def group_by_cause(cases: Iterable[CaseResult]) -> list[Cause]:
    """Group the gaps among ``cases``, known or new. The worst cause comes first."""
    gaps = [case for case in cases if case.gap]
    # What python -O does with a case that an assert stopped is that assert's doing, and no cause of its own.
    # An AssertionError that is still raised under python -O comes from no assert.
    asserted = {case_key(case): ASSERT for case in gaps if case.verdict == Verdict.ASSERT}
    asserted |= {
        case_key(case): RAISED_ASSERTION for case in gaps if case.verdict == Verdict.ASSERT and case.mode != NORMAL
    }
    by_defect = grouped(gaps, lambda case: asserted.get(case_key(case)) or defect_of(case))
    return _worst_first(cause for defect, members in by_defect.items() for cause in _causes(defect, members))


def things_to_do(causes: Iterable[Cause]) -> list[Cause]:
    """Leave out the gaps that the baseline knows."""
    return _worst_first(cause._replace(cases=new_gaps(cause.cases)) for cause in causes)


def _worst_first(causes: Iterable[Cause]) -> list[Cause]:
    return sorted((cause for cause in causes if cause.cases), key=lambda cause: (cause.rank, -cause.size, cause.id))


def _causes(defect: Defect, gaps: Sequence[CaseResult]) -> Iterator[Cause]:
    if defect.id == Verdict.CRASHED:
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
            if all(case.refusal_class for case in gaps):
                title = f"{defect.fault} is refused by a library, whose message does not name it"
    return Cause(cause_id, title, defect, error, gaps)


def _id(defect: Defect, kind: str | None) -> str:
    return f"{defect.id}/{kind}" if kind else defect.id


def _common_error(gaps: Iterable[CaseResult]) -> str | None:
    errors = {case.error for case in gaps}
    return errors.pop() if len(errors) == 1 else None


def _signal(case: CaseResult) -> str:
    match = _SIGNAL.search(f"{case.detail} {case.message}")
    return match[0] if match else ""
