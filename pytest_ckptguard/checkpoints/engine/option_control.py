"""Judge the case ``options/control``, which shows what kind of output a test returns and how much its loader rounds."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple, cast

import numpy as np

from pytest_ckptguard.checkpoints.builders.configs import changed
from pytest_ckptguard.checkpoints.engine.judge import Evidence, Judgement, judge
from pytest_ckptguard.checkpoints.engine.loads import Loads, WrongOutput
from pytest_ckptguard.checkpoints.engine.outputs import (
    APPROXIMATION,
    MOST_ROUNDING,
    USUAL_ROUNDING,
    Nudge,
    as_output,
    control_output,
    in_percent,
    measure_rounding,
    nudged_floats,
)
from pytest_ckptguard.checkpoints.engine.runner import JudgedCase
from pytest_ckptguard.checkpoints.faults.case import Case, MustCompute
from pytest_ckptguard.checkpoints.model.outputs import compared_columns, distance, distances_by_position
from pytest_ckptguard.checkpoints.model.siblings import Sibling
from pytest_ckptguard.checkpoints.workspace import Writer
from pytest_ckptguard.formats.base import Config
from pytest_ckptguard.formats.tensor import Array
from pytest_ckptguard.support.verdicts import Verdict
from pytest_ckptguard.validator.contract_config import stated

SLACK = 1.5  # times that of a sibling, which is measured on all its long inputs together
EXACT = 1e-4  # a loader with a smaller error sends no token to another expert, so one input decides
FAR = 4  # times the loader's own error
_COARSE = 0.1  # a larger error of the loader's own would hide a wrong activation
_RANDOM = 0.3  # no order of summation takes two runs of one checkpoint so far apart
_FEW = 0.04  # if no larger share of the positions is far off, chance does not hit one of them on every input


class OutputForm(NamedTuple):
    """One of the outputs that a test may return."""

    kind: str  # "logits" or "hidden"
    width: int
    is_last_only: bool = False

    def of(self, outputs: Mapping[str, Sequence[Array]], number: int) -> Array:
        """Return this output of the reference for one input."""
        output = outputs[self.kind][number]
        return output[-1:] if self.is_last_only else output

    def part_of(self, result: Array | str | None, length: int) -> Array | None:
        """Return the values of a test's result that the reference has too, or None if it has another shape."""
        rows = 1 if self.is_last_only else length
        shapes = [(rows, self.width), (1, rows, self.width), *([(self.width,)] if self.is_last_only else [])]
        if not isinstance(result, np.ndarray) or result.shape not in shapes:
            return None
        return result.reshape(rows, self.width)[:, compared_columns(self.width)]

    def in_words(self, length: int) -> str:
        if self.is_last_only:
            return f"{(self.width,)} for the last position's logits"
        return f"{(length, self.width)} for the {'logits' if self.kind == 'logits' else 'last hidden state'}"


class ControlCheck:
    """Compares a loader's outputs for the control with the reference. ``run`` also sets ``form`` and ``error``."""

    def __init__(self, loads: Loads, control: Case) -> None:
        self._loads = loads
        self._control = control
        expected = cast("MustCompute", control.expected)
        self._siblings = expected.siblings
        self._inputs = expected.inputs.all
        self._by_length = expected.inputs.by_length
        self._forms = [OutputForm(*each) for each in self._siblings.widths]
        if self._siblings.is_decoder and self._forms[0].kind == "logits":
            self._forms.insert(1, self._forms[0]._replace(is_last_only=True))
        self.form = self._forms[0]  # the one that the test returns, once the control has shown it
        self.error = 0.0  # the loader's own

    def run(self) -> JudgedCase:
        """Load the control for every input, and judge it."""
        case = self._control
        results: list[Array] = []
        outputs: list[Array] = []  # the parts of them that are compared
        for token_ids in self._inputs:
            outcome, result = self._loads.control_for(token_ids, case.id, case.write, output_or_type)
            if not outcome.returned:
                judgement = judge(case, outcome, Evidence())
                if judgement.verdict is Verdict.DECLINED:
                    model = "a tiny model of the family" if self._siblings.is_shrunk else "the model with other weights"
                    refused = f"an input of {len(token_ids)} tokens" if outputs else model
                    why = f"the loader refuses {refused} ({outcome.in_words()})"
                    judgement = judgement._replace(verdict=Verdict.SKIPPED, detail=why)
                return JudgedCase(case, outcome, judgement)
            if not outputs:
                self.form = self._recognise(result) or self.form
            output = self.form.part_of(result, len(token_ids))
            if output is None:
                why = self.wrong_shape(result, len(token_ids), [self.form] if outputs else self._forms)
                if not self._siblings.has_other_head:
                    raise WrongOutput(why)
                return JudgedCase(case, outcome, Judgement(Verdict.SKIPPED, detail=why))
            results.append(cast("Array", result))
            outputs.append(output)

        judgement = self._judge_outputs(outputs, results)
        is_finite = all(np.isfinite(output).all() for output in outputs)
        is_off = judgement.verdict is Verdict.CHANGED and is_finite
        if is_off and (key := self._key_only_the_loader_follows(results[0])):
            why = (
                f"{judgement.difference}, but the loader follows `{key}`, which transformers ignores in this model. "
                "Give that key the value which transformers takes, or leave it out"
            )
            judgement = Judgement(Verdict.SKIPPED, detail=why)
        return JudgedCase(case, outcome, judgement)

    def _judge_outputs(self, outputs: Sequence[Array], results: Sequence[Array]) -> Judgement:
        """Judge what the loader computes for the control, and take note of its error."""
        distances = self._distances(outputs, sibling_of(self._control))
        self.error = float(np.quantile(distances, 0.75, method="lower"))
        # Most inputs must be off, or all of one length, since rounding may send a few to other experts.
        off = max(float(np.median(distances)), *(min(distances[n] for n in numbers) for numbers in self._by_length))
        allowed = max(APPROXIMATION, SLACK * sibling_of(self._control).slack)
        expected = sibling_of(self._control).outputs
        by_position = [distances_by_position(output, self.form.of(expected, n)) for n, output in enumerate(outputs)]
        is_exact = any((each < EXACT).any() for each in by_position)  # rounding would touch every position
        rounding = self._rounding(off, results) if off > allowed and not is_exact else 0.0
        if off > max(allowed, MOST_ROUNDING * rounding):
            return Judgement(Verdict.CHANGED, difference=distance_in_words(off) + self._likeness(outputs, off))
        judgement = self._judge_positions(by_position)
        if not (judgement and judgement.verdict is Verdict.CHANGED):
            judgement = _judge_exact(by_position, allowed) or judgement
        if self.error > _COARSE or off > max(allowed, USUAL_ROUNDING * rounding):
            why = f"the output is {in_percent(self.error)} off, which may be a bug or the loader's own rounding"
            return judgement or Judgement(Verdict.LOADED_UNCHECKED, detail=why)
        return judgement or Judgement(Verdict.LOADED)

    def _judge_positions(self, by_position: Sequence[Array]) -> Judgement | None:
        """Look for a position that is far off for every input. The distance of a whole output passes over a few."""
        for numbers in self._by_length:
            distances = np.array([by_position[number] for number in numbers])
            is_far = ~(distances <= max(APPROXIMATION, FAR * self.error))
            is_wrong = is_far.all(axis=0)
            if is_wrong.any():
                position = int(is_wrong.argmax())
                where = f"at position {position + 1} of {len(self._inputs[numbers[0]])}, "
                said = where + distance_in_words(
                    float(np.nan_to_num(distances[:, position].min(), nan=math.inf, posinf=math.inf))
                )
                if is_far[:, ~is_wrong].sum() > _FEW * is_far.size:
                    return Judgement(Verdict.LOADED_UNCHECKED, detail=f"{said}, as other experts may explain")
                return Judgement(Verdict.CHANGED, difference=f"{said}, though most positions agree")
        return None

    def _rounding(self, off: float, results: Sequence[Array]) -> float:
        """Measure the loader's rounding. Weights that it leaves at random are none."""
        case = self._control
        expected = cast("MustCompute", case.expected)

        def nudged(nudge: Nudge) -> Writer:
            return partial(expected.write, expected.sibling.with_values(nudged_floats(expected.sibling.tensors, nudge)))

        if math.isinf(off):
            return 0.0
        again = control_output(self._loads, case.id, case.write, self._inputs[0])[1] if off > _RANDOM else None
        if again is not None and again.shape == results[0].shape and distance(again, results[0]) >= _RANDOM:
            return 0.0
        return measure_rounding(self._loads, nudged, self._inputs, results)

    def _key_only_the_loader_follows(self, result: Array) -> str | None:
        """Find a key of the config that changes the loader's output, and not that of transformers."""
        expected = cast("MustCompute", self._control.expected)
        own = expected.sibling.config

        def moved(name: str, config: Config) -> float:
            """Return how far the farthest position moves, or NaN if the loader refuses the config."""
            write = partial(expected.write, expected.sibling._replace(config=config))
            other = control_output(self._loads, f"{self._control.id}, {name}", write, self._inputs[0])[1]
            if other is None or other.shape != result.shape:
                return math.nan
            return distance(other, result, quantile=1)

        def is_idle(key: str) -> bool:
            """A window that is longer than the input explains nothing."""
            value = stated(own, key)
            return type(value) is int and moved(f"twice {key}", changed(own, {key: 2 * value or 1})) <= EXACT

        for number, (key, config) in enumerate(self._siblings.ignored):
            if moved(f"other config {number}", config) > APPROXIMATION and not is_idle(key):
                return None if moved("again", own) > APPROXIMATION else key
        return None

    def _recognise(self, result: Array | str | None) -> OutputForm | None:
        """Find out which output the test returns, from its shape or else from its values."""
        length, control = len(self._inputs[0]), sibling_of(self._control)
        parts = {form: form.part_of(result, length) for form in self._forms}
        fits = {form: distance(part, form.of(control.outputs, 0)) for form, part in parts.items() if part is not None}
        return min(fits, key=fits.__getitem__, default=None)

    def wrong_shape(self, result: Array | str | None, length: int, forms: Sequence[OutputForm]) -> str:
        """Say that a result is none of these outputs, with both shapes."""
        found = f"an output of shape {result.shape}" if isinstance(result, np.ndarray) else result
        return (
            f"the test returned {found} for {length} token ids, and the output of {self._siblings.architecture} has "
            f"the shape {', or '.join(form.in_words(length) for form in forms)}. A leading batch axis of 1 is allowed"
        )

    def _distances(self, outputs: Sequence[Array], sibling: Sibling) -> list[float]:
        return [distance(output, self.form.of(sibling.outputs, number)) for number, output in enumerate(outputs)]

    def _likeness(self, outputs: Sequence[Array], off: float) -> str:
        """Name the option whose model the loader computes in place of the control, if there is one."""
        options = self._siblings.members[1:]
        found = [(float(np.median(self._distances(outputs, option))), option) for option in options]
        near, option = min(found, key=lambda each: each[0], default=(math.inf, None))
        if option is None or near >= off / FAR:
            return ""
        return f", and is that of the model in which `{option.field}` is {option.value}"


def _judge_exact(by_position: Sequence[Array], allowed: float) -> Judgement | None:
    """Look for tokens that are far off in a loader that is exact for others, and so sends none to other experts."""
    # At the first position, an approximate RoPE is exact too.
    is_exact = any((each[1:] < EXACT).any() if len(each) > 1 else each[0] < EXACT for each in by_position)
    far = [each[each > allowed] for each in by_position if (each > allowed).any()]
    if not is_exact or len(far) < 2:
        return None
    worst = np.concatenate(far)
    said = f"at {len(worst)} of {sum(map(len, by_position))} positions, {distance_in_words(float(np.median(worst)))}"
    return Judgement(Verdict.CHANGED, difference=f"{said}, though others agree exactly")


def sibling_of(case: Case) -> Sibling:
    """Return the model of a case of `options`."""
    return cast("MustCompute", case.expected).sibling


def output_or_type(result: object) -> Array | str:
    """Return a result as an array, or else say what it is."""
    output = as_output(result)
    if output is not None:
        return output
    shape = f" of shape {tuple(result.shape)}" if hasattr(result, "shape") else ""
    return "nothing" if result is None else f"a {type(result).__name__}{shape}, which is no array of floats,"


def distance_in_words(off: float) -> str:
    """Say how far an output is from the reference."""
    if math.isinf(off):
        return "the output is not finite"
    return f"the output is at a distance of {off:.3g} ({in_percent(off)}) from that of transformers"
