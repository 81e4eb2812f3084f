"""Give a case its verdict. Every verdict of every report comes from ``judge``."""

import re

from pytest_ckptguard.engine.outcome import Outcome, RaisedError
from pytest_ckptguard.faults.case import Case
from pytest_ckptguard.faults.groups import VALID_GROUP


def judge(case: Case, outcome: Outcome, *, is_comparable: bool, is_unused: bool) -> str:
    """Return the verdict on one load of a case.

    ``is_comparable`` says that the loader's result is repeatable and depends on the tensors. ``is_unused`` says that
    it does not depend on the tensor that this case damages.
    """
    if outcome.ending == "unbuilt":
        return "skipped"
    if outcome.ending in ("crashed", "hung"):
        return outcome.ending
    error = outcome.error

    if case.group == VALID_GROUP:
        if error:
            return "refused"
        if not is_comparable:
            return "loaded-unchecked"
        return "loaded" if outcome.is_same else "changed"

    if error is None:
        return "unused" if is_unused else "accepted"
    if error.is_assertion:
        return "assert"
    if error.is_expected_os_error:
        return "rejected"
    if not error.is_declared:
        return "wrong-error"
    if _names_target(error, case):
        return "rejected"
    if case.role and error.is_plain_value_error and not error.is_deliberate:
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
