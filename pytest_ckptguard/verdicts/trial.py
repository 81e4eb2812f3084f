"""One item's cases, between two loads of the control, and the further loads that their verdicts need."""

from collections.abc import Sequence

from pytest_ckptguard.faults import probes
from pytest_ckptguard.faults.case import Case, Plan
from pytest_ckptguard.faults.groups import VALID_GROUP
from pytest_ckptguard.verdicts.loads import Loads, NotJudged
from pytest_ckptguard.verdicts.outcome import CONTROL, Outcome
from pytest_ckptguard.workspace import Writer

OPTIONAL_CONTROL = "the valid checkpoint in another form"


class FormNotTaken(Exception):
    """The loader does not support the form that this group's cases have."""


class Trial:
    def __init__(self, loads: Loads, plan: Plan, known_probes: dict[str, Outcome]) -> None:
        """``known_probes`` is shared by the items of one test and family, and grows."""
        self._loads = loads
        self._plan = plan
        self._probes = known_probes
        self._expected: bytes | None = None
        self._telling: dict[str, Outcome] = {}  # by tensor: its first case that loaded

    def run(self, cases: Sequence[Case]) -> list[tuple[Case, Outcome]]:
        compares = any(case.tensor or case.group == VALID_GROUP for case in cases)
        if self._plan.why_optional:
            self._require_same_in_other_form()
        else:
            self._expected = self._control(self._plan.control, "", compares)
        outcomes = []
        for number, case in enumerate(cases, 1):
            self._loads.progress = f"case {number} of {len(cases)}"
            outcomes.append((case, self._load(case)))
        unused = {name for name, outcome in self._telling.items() if outcome.is_same and self._is_unused(name)}
        needs_result = bool(unused) or any(case.group == VALID_GROUP for case in cases)
        is_usable = needs_result and self._depends_on_tensors()
        last = self._control(self._plan.control, " after the cases", is_usable)
        is_usable = is_usable and last == self._expected
        return _final_verdicts(outcomes, unused if is_usable else set(), is_usable)

    def _load(self, case: Case) -> Outcome:
        is_telling = case.tensor is not None and case.tensor not in self._telling
        expected = self._expected if is_telling or case.group == VALID_GROUP else None
        outcome = self._loads.once(case.id, case.write, case, expected)
        if case.tensor and outcome.returned:
            self._telling.setdefault(case.tensor, outcome)
        return outcome

    def _control(self, write: Writer, when: str, with_digest: bool) -> bytes | None:
        outcome, found = self._loads.control(CONTROL, write, with_digest)
        if not outcome.returned:
            why = "an earlier case has left the loader broken" if when else "a refusal would prove nothing"
            raise NotJudged(f"the control, which is {CONTROL}, does not load{when}, so {why}: {outcome.in_words()}")
        return found

    def _require_same_in_other_form(self) -> None:
        """A loader that finds nothing in the other form, and says nothing, does not take it either."""
        usual = self._loads.copy.write
        expected = self._control(usual, "", True)
        outcome, found = self._loads.control(OPTIONAL_CONTROL, self._plan.control, True)
        if not outcome.returned:
            self._control(usual, "", False)
            raise FormNotTaken(f"{self._plan.why_optional} ({outcome.error or outcome.verdict})")
        if expected and found != expected and self._control(usual, "", True) == expected:
            raise FormNotTaken(f"{self._plan.why_optional} (it gives another result)")

    def _is_unused(self, name: str) -> bool:
        copy = self._loads.copy
        return (
            self._probe(f"a change of {name}", probes.changed(copy, [name])).is_same is True
            and self._probe(f"a removal of {name}", probes.removed(copy, name)).is_same is True
        )

    def _depends_on_tensors(self) -> bool:
        copy = self._loads.copy
        names = list(copy.layout.format.tensors)
        if not self._expected or not names:
            return False
        if any(outcome.is_same is False and name.startswith("a change") for name, outcome in self._probes.items()):
            return True
        everything = self._probe("a change of every tensor", probes.changed(copy, names))
        if everything.returned:
            return everything.is_same is False
        # The loader checks some values, so try the tensors one by one.
        return any(self._probe(f"a change of {name}", probes.changed(copy, [name])).is_same is False for name in names)

    def _probe(self, name: str, write: Writer) -> Outcome:
        if name not in self._probes:
            self._probes[name] = self._loads.once(name, write, None, self._expected)
        return self._probes[name]


def _final_verdicts(
    outcomes: Sequence[tuple[Case, Outcome]], unused: set[str], is_usable: bool
) -> list[tuple[Case, Outcome]]:
    final = []
    reported: set[str] = set()
    for case, outcome in outcomes:
        if outcome.returned and case.group == VALID_GROUP:
            verdict = "loaded-unchecked" if not is_usable else "loaded" if outcome.is_same else "changed"
            outcome = outcome._replace(verdict=verdict)
        elif outcome.returned and case.tensor in unused:
            if case.tensor in reported:
                continue
            reported.add(case.tensor)
            outcome = outcome._replace(verdict="unused")
        final.append((case, outcome))
    return final
