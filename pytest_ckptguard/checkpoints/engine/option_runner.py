"""Judge the group ``options``: compare what the loader computes for each sibling with what transformers computes.

The control comes first, and its distance from the reference is taken as the loader's own error. An option is then
`loaded` if the output is about as near as that and the option's effect is well above it, and `changed` if the output
is far off for every input of one length. Whatever lies between is `loaded-unchecked`.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import cast

from pytest_ckptguard.checkpoints.engine.comparison import Comparison
from pytest_ckptguard.checkpoints.engine.judge import Evidence, Judgement, judge
from pytest_ckptguard.checkpoints.engine.loads import Loads
from pytest_ckptguard.checkpoints.engine.option_control import (
    EXACT,
    FAR,
    SLACK,
    ControlCheck,
    distance_in_words,
    output_or_type,
    sibling_of,
)
from pytest_ckptguard.checkpoints.engine.outcome import Outcome
from pytest_ckptguard.checkpoints.engine.outputs import APPROXIMATION
from pytest_ckptguard.checkpoints.engine.runner import JudgedCase
from pytest_ckptguard.checkpoints.faults.case import Case, MustCompute, Plan
from pytest_ckptguard.checkpoints.model.outputs import distance
from pytest_ckptguard.checkpoints.model.siblings import Sibling
from pytest_ckptguard.formats.tensor import Array
from pytest_ckptguard.support.verdicts import Verdict

_LEAST_TOLERANCE = 0.002
# As multiples of the loader's own error:
_NEAR, _CLEAR = 2, 3


class OptionRunner:
    """Runs the options of one family through a test that takes token ids."""

    def __init__(self, loads: Loads, plan: Plan) -> None:
        self.why_not_compared = ""
        self.left_out: list[str] = []  # a sentence for each kind of option that has no case
        self._loads = loads
        self._control = plan.cases[0]
        expected = cast("MustCompute", self._control.expected)
        self._siblings = expected.siblings
        self._inputs = expected.inputs.all
        self._by_length = expected.inputs.by_length
        self._check = ControlCheck(loads, self._control)

    def run(self, cases: Sequence[Case]) -> list[JudgedCase]:
        """Judge the control, and then each option that the test's kind of output can show."""
        control = self._check.run()
        verdict = control.judgement.verdict
        if verdict not in (Verdict.LOADED, Verdict.LOADED_UNCHECKED):
            why = control.judgement.detail if verdict is Verdict.SKIPPED else ""
            why = why or f"no option is judged while {self._control.id} is `{verdict}`"
            self.why_not_compared = why
            skipped = Outcome("unbuilt", detail=why), Judgement(Verdict.SKIPPED, detail=why)
            options = [JudgedCase(case, *skipped) for case in cases if case is not self._control]
            # A control that is wrong is the gap of every option, also where only an option was asked for.
            return [control, *options] if len(options) < len(cases) or verdict is not Verdict.SKIPPED else options

        judged: dict[str, JudgedCase] = {}  # by the sibling's name
        unseen: dict[str, None] = {}  # the fields that this kind of output does not show
        for done, case in enumerate(cases):
            sibling = sibling_of(case)
            self._loads.progress = f"case {done + 1} of {len(cases)}"
            if case is self._control:
                judged[sibling.name] = control
            elif not self._shows(sibling):
                unseen[f"`{sibling.field}`"] = None
            elif self._loads.monitor.takes(case.id):
                judged[sibling.name] = self._judge_option(case, sibling, judged.get(sibling.parent))
                self._loads.monitor.judged(case, judged[sibling.name].judgement.verdict)
        if unseen and self._siblings.is_decoder:
            self.left_out.append(f"no case for {', '.join(unseen)}: only logits show it, not the hidden state")
        if self._siblings.faint:
            names = ", ".join(f"`{name}`" for name in self._siblings.faint)
            self.left_out.append(f"no case for {names}: it moves this model's output too little to be judged")
        return list(judged.values())

    def _effect(self, sibling: Sibling, number: int) -> float:
        return distance(self._check.form.of(sibling.without, number), self._check.form.of(sibling.outputs, number))

    def _shows(self, sibling: Sibling) -> bool:
        """Tell whether the option changes this kind of output. The tie of a head does not change a hidden state."""
        return any(self._effect(sibling, number) > EXACT for number in range(len(self._inputs)))

    def _judge_option(self, case: Case, sibling: Sibling, parent: JudgedCase | None) -> JudgedCase:
        error = self._check.error * sibling.noise_gain
        effects = [self._effect(sibling, number) for number in range(len(self._inputs))]
        is_shown = is_in_doubt = False
        for numbers in self._by_length:
            wrong: list[tuple[Outcome, int]] = []
            for number in sorted(numbers, key=lambda number: -effects[number]):
                outcome = self._load(case, sibling, number)
                if not outcome.returned:
                    return JudgedCase(case, outcome, judge(case, outcome, Evidence()))
                off, effect = outcome.comparison.distances[0], effects[number]
                tolerance = max(min(effect / 4, APPROXIMATION), _LEAST_TOLERANCE, SLACK * sibling.slack)
                if effect <= EXACT:  # no option is at work on this input, but the loader may approximate a function
                    tolerance = APPROXIMATION
                is_clear = effect >= _CLEAR * error and effect >= 2 * tolerance
                if off <= max(tolerance, _NEAR * error):
                    is_shown |= is_clear
                    break
                if off > max(tolerance, FAR * error) or (is_clear and _is_ignored(outcome, effect, error)):
                    wrong.append((outcome, number))
                    if error < EXACT and not sibling.slack:
                        return self._changed(case, sibling, parent, outcome, number, effect)
            else:
                if 2 * len(wrong) > len(numbers):
                    outcome, number = wrong[0]
                    return self._changed(case, sibling, parent, outcome, number, effects[number])
                is_in_doubt = True
        if is_shown and not is_in_doubt:
            return JudgedCase(case, outcome, Judgement(Verdict.LOADED))
        why = "the option's effect is too small to tell from the loader's own rounding"
        return JudgedCase(case, outcome, Judgement(Verdict.LOADED_UNCHECKED, detail=why))

    def _load(self, case: Case, sibling: Sibling, number: int) -> Outcome:
        """Load a sibling for one input. Its distances are from the reference, and from that without the option."""
        token_ids = self._inputs[number]

        def compare(result: Array | str) -> Comparison:
            output = self._check.form.part_of(result, len(token_ids))
            if output is None:
                said = self._check.wrong_shape(result, len(token_ids), [self._check.form])
                return Comparison(difference=said, distances=(math.inf, math.inf))
            references = (self._check.form.of(each, number) for each in (sibling.outputs, sibling.without))
            return Comparison(distances=tuple(distance(output, reference) for reference in references))

        name = f"{case.id}, input {number + 1}"
        return self._loads.once_for(token_ids, name, case.write, case, output_or_type, compare)

    def _changed(
        self, case: Case, sibling: Sibling, parent: JudgedCase | None, outcome: Outcome, number: int, effect: float
    ) -> JudgedCase:
        """Say what is wrong with an option, under the subject that it shares with others that fail for that reason."""
        subject = sibling.field
        said = outcome.comparison.difference or distance_in_words(outcome.comparison.distances[0])
        if _is_ignored(outcome, effect, self._check.error * sibling.noise_gain):
            said += f", and equals that of the model without the option: `{sibling.field}` is ignored"
            subject = sibling.container or subject
        elif parent and parent.judgement.verdict is Verdict.CHANGED:
            said += f", as it is for {parent.case.id}, which this option builds on"
        else:
            said += ", and is not that of the model without the option either: the option is computed wrongly"
        if parent and parent.judgement.verdict is Verdict.CHANGED:
            subject = parent.case.role or subject
        difference = f"with `{sibling.field}` {sibling.value}, on {len(self._inputs[number])} tokens {said}"
        return JudgedCase(replace(case, role=subject), outcome, Judgement(Verdict.CHANGED, difference=difference))


def _is_ignored(outcome: Outcome, effect: float, error: float) -> bool:
    off, off_without = outcome.comparison.distances
    return off_without <= max(effect / 4, _NEAR * error) and off_without < off / 2
