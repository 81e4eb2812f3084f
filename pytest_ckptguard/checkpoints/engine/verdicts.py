"""Give a case its verdict. Every verdict on a load comes from ``judge``."""

import re
from typing import NamedTuple

from pytest_ckptguard.checkpoints.engine.outcome import Outcome, RaisedError
from pytest_ckptguard.checkpoints.faults.case import Case
from pytest_ckptguard.checkpoints.faults.groups import CONTENTS_GROUP, FORMS_GROUP, GROUPS, REFERENCES_GROUP

# Of several exceptions in a group, the one whose verdict comes first here stands for the load.
_GRAVEST_FIRST = ("assert", "wrong-error", "incidental", "rejected", "vague")
SHOWS_NOTHING = "the result does not depend on what this case changes"
_LIMITS = {"hung": "`timeout`", "over-memory": "`memory-limit`"}


class Evidence(NamedTuple):
    """What other loads have shown, beside the case's own."""

    why_incomparable: str = ""  # why an equal result would prove nothing
    is_unused: bool = False  # the result does not depend on the tensor that the case damages
    absent_message: str | None = None  # what the loader says when the damaged file is not there at all
    shows_replaced: bool = False  # the control's result has the number that the case replaces


class Verdict(NamedTuple):
    """A verdict, with the exception or the words that explain it."""

    name: str
    error: RaisedError | None = None
    detail: str | None = None


def judge(case: Case, outcome: Outcome, evidence: Evidence) -> Verdict:
    """Return the verdict on one load of a case."""
    if outcome.ending == "unbuilt":
        return Verdict("skipped", detail=outcome.detail)
    if must_load(case) and case.group == REFERENCES_GROUP:  # a real model may rightly need more than the limits give
        if outcome.ending in _LIMITS:
            return Verdict("skipped", detail=f"the load passed {_LIMITS[outcome.ending]}; raise it to check this model")
        if any(error.is_out_of_memory for error in outcome.errors):
            return Verdict(
                "skipped", detail="the machine has too little memory for this model, whatever `memory-limit` is"
            )
    if outcome.ending in ("crashed", "over-memory", "hung"):
        return Verdict("hung" if outcome.ending == "hung" else "crashed", detail=outcome.detail)

    why_unchecked = evidence.why_incomparable or (outcome.detail if outcome.is_same is None else "")
    if must_load(case):
        if outcome.errors:
            return Verdict("declined" if case.group == FORMS_GROUP else "refused", outcome.errors[0])
        if not is_compared(case):
            return Verdict("loaded")
        if why_unchecked:
            return Verdict("loaded-unchecked", detail=why_unchecked)
        if case.replaces is None:
            return Verdict("loaded" if outcome.is_same else "changed")
        if outcome.is_same and evidence.shows_replaced:
            return Verdict("changed", detail=f"the result still has {case.replaces:g}")
        return Verdict("loaded-unchecked", detail=SHOWS_NOTHING) if outcome.is_same else Verdict("loaded")

    if outcome.errors:
        verdicts = (Verdict(_of_error(error, case, evidence), error) for error in outcome.errors)
        return min(verdicts, key=lambda verdict: _GRAVEST_FIRST.index(verdict.name))
    if (case.may_be_used or case.control) and why_unchecked:
        return Verdict("loaded-unchecked", detail=why_unchecked)
    if case.may_be_used and not outcome.is_same:
        return Verdict("loaded")
    if case.needs_evidence and outcome.is_same is not False:
        return Verdict("skipped", detail="the loader opens the damaged part, but its result does not show it")
    return Verdict("unused" if evidence.is_unused else "accepted")


def must_load(case: Case) -> bool:
    """Tell whether the case is a valid checkpoint. A project's fault fixture may have the name of a valid group."""
    is_in_valid_group = case.group in GROUPS and GROUPS[case.group].is_valid and case.fault != "fixture"
    return is_in_valid_group or case.restatement is not None


def is_compared(case: Case) -> bool:
    """Tell whether the case's verdict depends on its result."""
    if must_load(case):
        return case.group not in (CONTENTS_GROUP, REFERENCES_GROUP)
    return case.may_be_used or case.needs_evidence or case.control is not None


def _of_error(error: RaisedError, case: Case, evidence: Evidence) -> str:
    if error.is_assertion:
        return "assert"
    if error.is_expected_os_error:
        return "rejected"
    if not error.is_declared:
        return "wrong-error"
    if error.message == evidence.absent_message:
        return "vague"
    if _names_target(error, case):
        return "rejected"
    if case.role and not error.is_deliberate:
        return "incidental"
    is_open_ended = not case.names and not case.values  # a project's own fault: any words may be the right ones
    return "rejected" if _shows_value(error, case) or (is_open_ended and error.message.strip()) else "vague"


def _names_target(error: RaisedError, case: Case) -> bool:
    message = error.message.lower()
    # A very short name, such as `w`, is part of almost any message, so it must stand alone.
    return any(
        name in message and (len(name) > 2 or re.search(rf"(?<!\w){re.escape(name)}(?!\w)", message))
        for name in map(str.lower, case.names)
    )


def _shows_value(error: RaisedError, case: Case) -> bool:
    return any(re.search(rf"(?<![\w.]){re.escape(value)}(?!\w|\.\d)", error.message) for value in case.values)
