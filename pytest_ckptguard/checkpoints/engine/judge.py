"""Give a case its verdict. Every verdict on a load comes from ``judge``."""

import re
from typing import NamedTuple

from pytest_ckptguard.checkpoints.engine.outcome import Outcome, RaisedError
from pytest_ckptguard.checkpoints.faults.case import (
    Case,
    MustLoad,
    MustMatch,
    MustRefuse,
)
from pytest_ckptguard.checkpoints.faults.groups import (
    group_named,
)
from pytest_ckptguard.support.verdicts import Verdict

# Of several exceptions in a group, the one whose verdict comes first here stands for the load.
_GRAVEST_FIRST = (Verdict.ASSERT, Verdict.WRONG_ERROR, Verdict.INCIDENTAL, Verdict.REJECTED, Verdict.VAGUE)
SHOWS_NOTHING = "the result does not depend on what this case changes"
_LIMITS = {"hung": "`timeout`", "over-memory": "`memory-limit`"}


class Evidence(NamedTuple):
    """What other loads have shown, beside the case's own."""

    why_incomparable: str = ""  # why an equal result would prove nothing
    is_unused: bool = False  # the result does not depend on the tensor that the case damages
    absent_message: str | None = None  # what the loader says when the damaged file is not there at all
    shows_replaced: str = ""  # the member of the control's result that has the number which the case replaces


class Judgement(NamedTuple):
    """A verdict, with the exception or the words that explain it."""

    verdict: Verdict
    error: RaisedError | None = None
    detail: str | None = None
    difference: str | None = None  # how the result of a `changed` case differs


def judge(case: Case, outcome: Outcome, evidence: Evidence) -> Judgement:
    """Return the verdict on one load of a case."""
    expected = case.expected
    if outcome.ending == "unbuilt":
        return Judgement(Verdict.SKIPPED, detail=outcome.detail)
    if isinstance(expected, MustLoad) and expected.is_real_size and (why := _why_too_large(outcome)):
        return Judgement(Verdict.SKIPPED, detail=why)
    if isinstance(expected, MustLoad) and (why := _why_incomplete(expected, outcome)):
        return Judgement(Verdict.SKIPPED, detail=why)
    if outcome.is_fatal:
        return Judgement(Verdict.HUNG if outcome.ending == "hung" else Verdict.CRASHED, detail=outcome.detail)
    if isinstance(expected, MustRefuse):
        return _on_malformed(case, expected, outcome, evidence)
    if outcome.errors:
        return Judgement(
            Verdict.DECLINED if group_named(case.group).may_decline else Verdict.REFUSED, outcome.errors[0]
        )
    return _on_result(expected, outcome, evidence) if isinstance(expected, MustMatch) else Judgement(Verdict.LOADED)


def is_compared(case: Case) -> bool:
    """Tell whether the case's verdict depends on its result."""
    if case.refusal:
        return case.refusal.may_be_used or case.refusal.needs_evidence or case.control is not None
    return isinstance(case.expected, MustMatch)


def _why_too_large(outcome: Outcome) -> str:
    if outcome.ending in _LIMITS:
        return f"the load passed {_LIMITS[outcome.ending]}; raise it to check this model"
    if any(error.is_out_of_memory for error in outcome.errors):
        return "the machine has too little memory for this model, whatever `memory-limit` is"
    return ""


def _why_incomplete(expected: MustLoad, outcome: Outcome) -> str:
    for name in expected.lacks:
        if any(re.search(rf"(?<![\w.-]){re.escape(name)}(?!\w|\.\w)", error.message) for error in outcome.errors):
            return f"the loader asks for {name}, which the snapshot left out; see `ckptguard snapshot --include`"
    return ""


def _on_result(expected: MustMatch, outcome: Outcome, evidence: Evidence) -> Judgement:
    """Judge a valid checkpoint that loaded."""
    comparison = outcome.comparison
    why_unchecked = evidence.why_incomparable or comparison.why_unknown
    if why_unchecked:
        return Judgement(Verdict.LOADED_UNCHECKED, detail=why_unchecked, difference=comparison.difference or None)
    if expected.replaces is None:
        if comparison.is_same:
            return Judgement(Verdict.LOADED)
        return Judgement(Verdict.CHANGED, difference=comparison.difference)
    if not comparison.is_same:
        return Judgement(Verdict.LOADED)
    if evidence.shows_replaced:
        return Judgement(Verdict.CHANGED, difference=f"{evidence.shows_replaced} is still {expected.replaces:g}")
    return Judgement(Verdict.LOADED_UNCHECKED, detail=SHOWS_NOTHING)


def _on_malformed(case: Case, refusal: MustRefuse, outcome: Outcome, evidence: Evidence) -> Judgement:
    if outcome.errors:
        judgements = (_on_error(error, case, refusal, evidence) for error in outcome.errors)
        return min(judgements, key=lambda each: _GRAVEST_FIRST.index(each.verdict))
    is_same = outcome.comparison.is_same
    why_unchecked = evidence.why_incomparable or outcome.comparison.why_unknown
    if (refusal.may_be_used or case.control) and why_unchecked:
        return Judgement(Verdict.LOADED_UNCHECKED, detail=why_unchecked)
    if refusal.may_be_used and not is_same:
        return Judgement(Verdict.LOADED)
    if refusal.needs_evidence and is_same is not False:
        return Judgement(Verdict.SKIPPED, detail="the loader opens the damaged part, but its result does not show it")
    return Judgement(Verdict.UNUSED if evidence.is_unused else Verdict.ACCEPTED)


def _on_error(error: RaisedError, case: Case, refusal: MustRefuse, evidence: Evidence) -> Judgement:
    verdict = _of_error(error, case, refusal, evidence)
    if verdict is Verdict.WRONG_ERROR and error.refusal_class:
        if_declared = _of_error(error._replace(is_declared=True), case, refusal, evidence)
        if if_declared is Verdict.INCIDENTAL:
            error = error._replace(refusal_class=None)  # listing it under `errors` would close no gap
    return Judgement(verdict, error)


def _of_error(error: RaisedError, case: Case, refusal: MustRefuse, evidence: Evidence) -> Verdict:
    if error.is_assertion:
        return Verdict.ASSERT
    if error.is_expected_os_error:
        return Verdict.REJECTED
    if not error.is_declared:
        return Verdict.WRONG_ERROR
    if error.message == evidence.absent_message:
        return Verdict.VAGUE
    if _names_target(error, refusal):
        return Verdict.REJECTED
    if case.role and not error.is_deliberate:
        return Verdict.INCIDENTAL
    is_open_ended = not refusal.names and not refusal.values  # a project's own fault: any words may be the right ones
    is_clear = _shows_value(error, refusal) or (is_open_ended and error.message.strip())
    return Verdict.REJECTED if is_clear else Verdict.VAGUE


def _names_target(error: RaisedError, refusal: MustRefuse) -> bool:
    message = error.message.lower()
    # A very short name, such as `w`, is part of almost any message, so it must stand alone.
    return any(
        name in message and (len(name) > 2 or re.search(rf"(?<!\w){re.escape(name)}(?!\w)", message))
        for name in map(str.lower, refusal.names)
    )


def _shows_value(error: RaisedError, refusal: MustRefuse) -> bool:
    return any(re.search(rf"(?<![\w.]){re.escape(value)}(?!\w|\.\d)", error.message) for value in refusal.values)
