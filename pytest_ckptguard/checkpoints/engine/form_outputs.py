"""Judge forms and variants by the model's outputs, for a test that takes token ids."""

import math
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from pytest_ckptguard.checkpoints.engine.comparison import Comparison
from pytest_ckptguard.checkpoints.engine.judge import SHOWS_NOTHING, Evidence, judge
from pytest_ckptguard.checkpoints.engine.loads import Loads
from pytest_ckptguard.checkpoints.engine.outcome import CONTROL, Outcome
from pytest_ckptguard.checkpoints.engine.outputs import (
    APPROXIMATION,
    MOST_ROUNDING,
    Nudge,
    as_output,
    control_output,
    in_percent,
    measure_rounding,
)
from pytest_ckptguard.checkpoints.engine.runner import JudgedCase
from pytest_ckptguard.checkpoints.faults.case import Case, MustMatch
from pytest_ckptguard.checkpoints.faults.tensors import is_quantised
from pytest_ckptguard.checkpoints.model.outputs import Inputs, distance
from pytest_ckptguard.checkpoints.model.structure import ModelStructure
from pytest_ckptguard.checkpoints.model.tensor_names import EMBEDDING
from pytest_ckptguard.checkpoints.model.visible_weights import EMBEDDING_FAN_IN, drawn_matrix, is_matrix, shifted_vector
from pytest_ckptguard.checkpoints.parts.candidates import find_candidates
from pytest_ckptguard.checkpoints.parts.part import Kind
from pytest_ckptguard.checkpoints.workspace import CaseWorkspace, Writer
from pytest_ckptguard.formats.content import Entry
from pytest_ckptguard.formats.tensor import Array, Tensor
from pytest_ckptguard.support.scratch import remove_tree

_MOST_REDRAWN = 64_000_000  # values. A larger model is a trained one, in whose weights a difference shows
_SAME = 1e-4  # float32 may sum in another order
_OTHER_PRECISION = 0.15  # a loader may compute in the dtype that a form states


@contextmanager
def with_visible_weights(loads: Loads) -> Iterator[Loads]:
    """Give the loads of a copy of the checkpoint whose weights show a difference, if the loader takes that copy."""
    layout = loads.workspace.layout
    is_fixed = is_quantised(layout.config or {}) or layout.format.holds_graph
    if is_fixed or sum(tensor.size for tensor in layout.format.tensors.values()) > _MOST_REDRAWN:
        yield loads
        return
    folder = Path(tempfile.mkdtemp(dir=loads.scratch))
    try:
        for name in ("redrawn", "cases"):
            (folder / name).mkdir()
        path = _with_weights(loads.workspace, _redrawn)(folder / "redrawn")
        visible = replace(loads, workspace=CaseWorkspace.of(path, folder / "cases", math.inf))
        outcome, _ = visible.control(f"{CONTROL} with other weights", visible.workspace.write)
        yield visible if outcome.returned else loads
    finally:
        loads.workspace.restore()
        remove_tree(folder)


def _redrawn(name: str, values: Array) -> Array:
    if is_matrix(name, values.shape):
        fan_in = math.prod(values.shape[1:]) if "conv" in name else values.shape[-1]
        return drawn_matrix(name, values.shape, EMBEDDING_FAN_IN if EMBEDDING.search(name) else fan_in)
    return shifted_vector(name, values) if values.size > 1 and values.min() == values.max() else values


def _with_weights(workspace: CaseWorkspace, change: Nudge) -> Writer:
    """Write the checkpoint with each weight changed, in its spare copies too. Tied weights stay equal."""

    def changed(name: str, tensor: Tensor) -> Tensor:
        return replace(tensor, content=lambda: change(name, tensor.array()).astype(tensor.dtype).tobytes())

    def changes() -> dict[str, Entry]:
        found: dict[str, Entry] = {}
        for part in find_candidates(workspace.layout):
            if Kind.TENSORS in part.kind:
                structure = ModelStructure(part.layout)
                floats = (name for name in structure.weights if structure.tensors[name].is_float)
                others = {name: changed(structure.ties.get(name, name), structure.tensors[name]) for name in floats}
                found |= part.layout.with_tensors({**structure.tensors, **others})
        return found

    return workspace.writer(changes)


class FormRunner:
    """Runs valid checkpoints that must compute what their control does, but for the loader's rounding."""

    def __init__(self, loads: Loads) -> None:
        self._loads = loads
        self._inputs = Inputs.for_model(loads.workspace.layout).long
        self._main: Writer = loads.workspace.write
        self._controls: dict[tuple[Writer, int], tuple[Outcome, Array | None]] = {}  # by writer and input

    @property
    def has_output(self) -> bool:
        """Whether the test returns an array. Any other result is compared as that of a test without token ids."""
        output = self._control(self._main, 0, CONTROL)[1]
        return output is not None and bool(np.isfinite(output).all())

    def run(self, cases: Sequence[Case]) -> list[JudgedCase]:
        judged = []
        for done, case in enumerate(cases):
            if self._loads.monitor.takes(case.id):
                self._loads.progress = f"case {done + 1} of {len(cases)}"
                outcome = self._compare(case)
                why = self._why_blind(case) if outcome.comparison.is_same else ""
                judged.append(JudgedCase(case, outcome, judge(case, outcome, Evidence(why))))
                self._loads.monitor.judged(case, judged[-1].judgement.verdict)
        return judged

    def _compare(self, case: Case) -> Outcome:
        """Try inputs until one gives the control's output. In the others, rounding may choose another expert."""
        restatement = case.expected.restatement if isinstance(case.expected, MustMatch) else None
        is_cast = restatement is not None and (restatement.of == "dtypes" or restatement.changes_precision)
        least = math.inf
        for number, token_ids in enumerate(self._inputs):
            control, expected = self._control(case.control or self._main, number, f"the control of {case.id}")
            name = f"{case.id}, input {number + 1}"
            outcome = self._loads.once_for(token_ids, name, case.write, case, as_output, partial(_compared, expected))
            if not outcome.returned:
                return outcome
            if expected is None:
                why = control.errors[0].name if control.errors else control.detail or "it gives no output"
                return Outcome(
                    "unbuilt", detail=f"the loader does not take the checkpoint that it is made from ({why})"
                )
            least = min(least, *outcome.comparison.distances)
            if least <= (_OTHER_PRECISION if is_cast else _SAME):
                return outcome._replace(comparison=Comparison(True))
            if least <= APPROXIMATION and least <= MOST_ROUNDING * self._rounding:
                return outcome._replace(comparison=Comparison(True))
        if math.isfinite(least) and least <= MOST_ROUNDING * self._rounding:
            why = "the output differs, and the loader's own rounding is so coarse that it may be the cause"
            return outcome._replace(comparison=Comparison(why_unknown=why))
        said = f"the output is at a distance of {least:.3g} ({in_percent(least)}) from that of the valid checkpoint"
        said = said if math.isfinite(least) else outcome.comparison.difference
        return outcome._replace(comparison=Comparison(False, difference=said))

    def _why_blind(self, case: Case) -> str:
        if case.control and self._is_usual(self._controls[case.control, 0][1]):
            return SHOWS_NOTHING
        return "" if self._shows_weights else "the output stays the same when the tensors change"

    def _is_usual(self, output: Array | None) -> bool:
        usual = self._control(self._main, 0, CONTROL)[1]
        return output is not None and usual is not None and np.array_equal(output, usual)

    def _control(self, write: Writer, number: int, name: str) -> tuple[Outcome, Array | None]:
        if (write, number) not in self._controls:
            name = CONTROL if write == self._main else name
            self._controls[write, number] = control_output(self._loads, name, write, self._inputs[number])
        return self._controls[write, number]

    @cached_property
    def _shows_weights(self) -> bool:
        write = _with_weights(self._loads.workspace, lambda _, values: values.astype(np.float32) / 2)
        other = control_output(self._loads, f"{CONTROL} with halved weights", write, self._inputs[0])[1]
        return not self._is_usual(other)

    @cached_property
    def _rounding(self) -> float:
        found = [self._control(self._main, number, CONTROL)[1] for number in range(len(self._inputs))]
        outputs = [output for output in found if output is not None]
        nudged: Callable[[Nudge], Writer] = partial(_with_weights, self._loads.workspace)
        return measure_rounding(self._loads, nudged, self._inputs, outputs) if len(outputs) == len(found) else math.inf


def _compared(expected: Array | None, output: Array | None) -> Comparison:
    if expected is None or output is None or output.shape != expected.shape:
        shapes = [each.shape if each is not None else "none" for each in (output, expected)]
        said = "the output has the shape {}, and that of the valid checkpoint {}".format(*shapes)
        return Comparison(difference=said, distances=(math.inf,))
    return Comparison(difference="the output is not finite", distances=(distance(output, expected),))
