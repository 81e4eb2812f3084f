"""Say in one sentence for each harm what a run's gaps do to the loader's users."""

from collections import Counter
from collections.abc import Iterable, Iterator

from pytest_ckptguard.reports.cases import case_key, grouped, target_of
from pytest_ckptguard.reports.causes import Cause
from pytest_ckptguard.reports.remedies import ASSERT, RAISED_ASSERTION
from pytest_ckptguard.support.text import counted
from pytest_ckptguard.support.verdicts import Harm, Verdict

HARM_NAMES = {
    Harm.WRONG_MODEL: "Wrong model",
    Harm.ACCEPTED: "Accepted",
    Harm.CRASH: "Crash",
    Harm.REFUSED: "Refused",
    Harm.WRONG_ERROR: "Poor error",
    Harm.UNCHECKED: "Unchecked",
}
_Clause = tuple[Harm, str, str, str]  # the harm, what is counted, and what one or several of those do
_BROKEN, _VALID = "broken checkpoint", "valid checkpoint"
_RAISED: _Clause = (Harm.ACCEPTED, _BROKEN, "raises AssertionError", "raise AssertionError")
_REFUSED: _Clause = (Harm.REFUSED, _VALID, "does not load", "do not load")
_POOR: _Clause = (Harm.WRONG_ERROR, _BROKEN, "fails without a clear refusal", "fail without a clear refusal")
_UNCHECKED: _Clause = (Harm.UNCHECKED, "case", "was not checked", "were not checked")
_CLAUSES: dict[Verdict, _Clause] = {
    Verdict.CHANGED: (Harm.WRONG_MODEL, _VALID, "silently becomes another model", "silently become another model"),
    Verdict.UNUSED: (Harm.WRONG_MODEL, "stored tensor", "is never used", "are never used"),
    Verdict.ACCEPTED: (Harm.ACCEPTED, _BROKEN, "loads", "load"),
    Verdict.ASSERT: (Harm.ACCEPTED, _BROKEN, "is stopped only by an assert", "are stopped only by an assert"),
    Verdict.CRASHED: (Harm.CRASH, "checkpoint", "kills the process", "kill the process"),
    Verdict.HUNG: (Harm.CRASH, "checkpoint", "makes the loader hang", "make the loader hang"),
    **dict.fromkeys((Verdict.REFUSED, Verdict.DECLINED), _REFUSED),
    **dict.fromkeys((Verdict.WRONG_ERROR, Verdict.INCIDENTAL, Verdict.VAGUE), _POOR),
    **dict.fromkeys((Verdict.SKIPPED, Verdict.LOADED_UNCHECKED), _UNCHECKED),
}
_ORDER = [*_CLAUSES.values(), _RAISED]


def harm_sentences(causes: Iterable[Cause]) -> list[str]:
    """Return sentences such as "Accepted: 6 broken checkpoints load.", the gravest first."""
    gravest: dict[object, _Clause] = {}  # a case that ran in both modes counts once
    for cause in causes:
        for key, clause in _clauses(cause):
            gravest[key] = min(clause, gravest.get(key, clause), key=_ORDER.index)
    counts = Counter(gravest.values())
    by_harm = grouped(sorted(counts, key=_ORDER.index), lambda clause: clause[0])
    return [f"{HARM_NAMES[harm]}: {_joined(by_harm[harm], counts)}." for harm in Harm if harm in by_harm]


def _clauses(cause: Cause) -> Iterator[tuple[object, _Clause]]:
    # What python -O does after an assert is that assert's doing.
    for case in cause.telling_cases if cause.defect in (ASSERT, RAISED_ASSERTION) else cause.cases:
        # A tensor is one, though each group that damages it finds that it is unused.
        key = (case.family, target_of(case)) if case.verdict == Verdict.UNUSED else case_key(case)
        yield key, _RAISED if cause.defect is RAISED_ASSERTION else _CLAUSES[case.verdict]


def _joined(clauses: Iterable[_Clause], counts: Counter[_Clause]) -> str:
    parts, last_noun = [], ""
    for clause in clauses:
        _, noun, singular, plural = clause
        subject = f"{counts[clause]:,} more" if noun == last_noun else counted(counts[clause], noun)
        parts.append(f"{subject} {singular if counts[clause] == 1 else plural}")
        last_noun = noun
    return ", and ".join(filter(None, (", ".join(parts[:-1]), parts[-1])))
