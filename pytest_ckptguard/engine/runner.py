"""Run one item's cases between two loads of the control, with the further loads that their verdicts need."""

from collections.abc import Sequence
from typing import NamedTuple

from pytest_ckptguard.engine.loads import Loads, NotJudged
from pytest_ckptguard.engine.outcome import CONTROL, Outcome
from pytest_ckptguard.engine.verdicts import judge
from pytest_ckptguard.faults import probes
from pytest_ckptguard.faults.case import Case, Plan
from pytest_ckptguard.faults.groups import VALID_GROUP
from pytest_ckptguard.workspace import Writer


class FormNotTaken(Exception):
    """The loader does not support the form that this group's cases have, such as shards."""


class JudgedCase(NamedTuple):
    """A case, what its load did, and the verdict."""

    case: Case
    outcome: Outcome
    verdict: str


class CaseRunner:
    """Runs the cases of one group on one checkpoint.

    The control is loaded first, since a refusal proves nothing if the valid checkpoint is refused too. Then each case
    is loaded. Where a damaged tensor was accepted, probes show whether the loader uses it at all. The control is
    loaded last as well, in case a load has left the loader broken.
    """

    def __init__(self, loads: Loads, plan: Plan, known_probes: dict[str, Outcome]) -> None:
        """``known_probes`` is shared by the items of one test and family, and is added to."""
        self._loads = loads
        self._workspace = loads.workspace
        self._plan = plan
        self._probes = known_probes
        self._expected: bytes | None = None
        self._first_accepted: dict[str, Outcome] = {}  # by tensor

    def run(self, cases: Sequence[Case]) -> list[JudgedCase]:
        """Load and judge the cases. An unused tensor is reported once, under its first accepted case."""
        has_valid_cases = any(case.group == VALID_GROUP for case in cases)
        if self._plan.why_optional:
            self._require_same_in_other_form()
        else:
            compares = has_valid_cases or any(case.tensor for case in cases)
            self._expected = self._control(self._plan.control, "", compares)
        outcomes = []
        for number, case in enumerate(cases, 1):
            self._loads.progress = f"case {number} of {len(cases)}"
            outcomes.append(self._load(case))
        unused = {name for name, outcome in self._first_accepted.items() if outcome.is_same and self._is_unused(name)}
        is_comparable = (bool(unused) or has_valid_cases) and self._depends_on_tensors()
        last = self._control(self._plan.control, " after the cases", is_comparable)
        is_comparable = is_comparable and last == self._expected

        judged = []
        for case, outcome in zip(cases, outcomes, strict=True):
            is_unused = is_comparable and case.tensor in unused
            verdict = judge(case, outcome, is_comparable=is_comparable, is_unused=is_unused)
            if verdict != "unused" or outcome is self._first_accepted[case.tensor or ""]:
                judged.append(JudgedCase(case, outcome, verdict))
        return judged

    def _load(self, case: Case) -> Outcome:
        is_first = case.tensor is not None and case.tensor not in self._first_accepted
        expected = self._expected if is_first or case.group == VALID_GROUP else None
        outcome = self._loads.once(case.id, case.write, case, expected)
        if case.tensor and outcome.returned:
            self._first_accepted.setdefault(case.tensor, outcome)
        return outcome

    def _control(self, write: Writer, when: str, with_digest: bool) -> bytes | None:
        outcome, found = self._loads.control(CONTROL, write, with_digest)
        if not outcome.returned:
            why = "an earlier case has left the loader broken" if when else "a refusal would prove nothing"
            raise NotJudged(f"the control, which is {CONTROL}, does not load{when}, so {why}: {outcome.in_words()}")
        return found

    def _require_same_in_other_form(self) -> None:
        """Raise FormNotTaken unless the control in the group's own form gives the usual result."""
        usual = self._workspace.write
        expected = self._control(usual, "", True)
        outcome, found = self._loads.control(f"{CONTROL} in another form", self._plan.control, True)
        if not outcome.returned:
            self._control(usual, "", False)
            raise FormNotTaken(f"{self._plan.why_optional} ({outcome.error.name if outcome.error else outcome.ending})")
        if expected and found != expected and self._control(usual, "", True) == expected:
            raise FormNotTaken(f"{self._plan.why_optional} (it gives another result)")

    def _is_unused(self, name: str) -> bool:
        return (
            self._probe(f"a change of {name}", probes.changed(self._workspace, [name])).is_same is True
            and self._probe(f"a removal of {name}", probes.removed(self._workspace, name)).is_same is True
        )

    def _depends_on_tensors(self) -> bool:
        names = list(self._workspace.layout.format.tensors)
        if not self._expected or not names:
            return False
        if any(outcome.is_same is False and name.startswith("a change") for name, outcome in self._probes.items()):
            return True
        everything = self._probe("a change of every tensor", probes.changed(self._workspace, names))
        if everything.returned:
            return everything.is_same is False
        # The loader checks some values, so try the tensors one by one.
        return any(
            self._probe(f"a change of {name}", probes.changed(self._workspace, [name])).is_same is False
            for name in names
        )

    def _probe(self, name: str, write: Writer) -> Outcome:
        if name not in self._probes:
            self._probes[name] = self._loads.once(name, write, None, self._expected)
        return self._probes[name]
