"""Further loads that show what a loader's result depends on."""

from collections.abc import Callable, Collection, Iterable
from enum import Enum
from typing import NamedTuple

from pytest_ckptguard.checkpoints.engine.digest import Digest
from pytest_ckptguard.checkpoints.engine.loads import Loads
from pytest_ckptguard.checkpoints.engine.outcome import Outcome
from pytest_ckptguard.checkpoints.faults.case import Case
from pytest_ckptguard.checkpoints.faults.tensors import replacing
from pytest_ckptguard.checkpoints.parts.probes import changed_tensor
from pytest_ckptguard.checkpoints.workspace import CaseWorkspace, Writer


class ProbeKind(Enum):
    """What a probe does to its target."""

    CHANGE = "a change"
    REMOVAL = "a removal"
    FIELD_REMOVAL = "a removal of the field"


class Probe(NamedTuple):
    """One probe of a checkpoint. It is loaded at most once for a loader."""

    kind: ProbeKind
    part: str
    target: str

    def __str__(self) -> str:
        return f"{self.kind.value} of {self.target} in {self.part}"


class Probes:
    """Asks one loader questions by loading probes. ``outcomes`` has the answers so far, and gains the new ones."""

    def __init__(self, loads: Loads, outcomes: dict[Probe, Outcome], expected: Callable[[], Digest]) -> None:
        self._loads = loads
        self._outcomes = outcomes
        self._expected = expected

    def is_unused(self, view: CaseWorkspace, tensor: str) -> bool:
        """Tell whether the result stays the same when the tensor has other values, and when it is gone."""
        removal = Probe(ProbeKind.REMOVAL, _part_of(view), tensor)
        return bool(
            self._change(view, tensor, [tensor]).comparison.is_same
            and self._load(removal, replacing(view, {tensor: None}), self._expected()).comparison.is_same
        )

    def demands_field(self, case: Case, without_field: Writer) -> bool:
        """Tell whether the loader refuses the checkpoint that lacks the field which the case damages."""
        return bool(self._load(Probe(ProbeKind.FIELD_REMOVAL, case.damages, case.target), without_field, None).errors)

    def why_result_shows_no_tensor(self, views: Iterable[CaseWorkspace]) -> str:
        """Return an empty text if the result changes with the values of some tensor, and else the reason."""
        if any(probe.kind is ProbeKind.CHANGE and _differs(outcome) for probe, outcome in self._outcomes.items()):
            return ""
        views = [view for view in views if view.layout.format.tensors]
        for view in views:
            names = list(view.layout.format.tensors)
            everything = self._change(view, "every tensor", names)
            # A loader that refuses this checks some values, so then the tensors are tried one by one.
            singly = (self._change(view, name, [name]) for name in names)
            if any(map(_differs, [everything] if everything.returned else singly)):
                return ""
        if views:
            return "the result stays the same when the tensors change; return what was loaded"
        return "no tensor of this checkpoint can be read, so nothing shows that the result depends on the weights"

    def _change(self, view: CaseWorkspace, target: str, names: Collection[str]) -> Outcome:
        """Load a valid checkpoint in which these tensors, and those tied to them, have other finite values."""
        ties, tensors = view.structure.ties, view.layout.format.tensors
        chosen = {ties.get(name, name) for name in names}
        changed = {name: changed_tensor(tensors[name]) for name in tensors if ties.get(name, name) in chosen}
        return self._load(Probe(ProbeKind.CHANGE, _part_of(view), target), replacing(view, changed), self._expected())

    def _load(self, probe: Probe, write: Writer, expected: Digest | None) -> Outcome:
        if probe not in self._outcomes:
            self._outcomes[probe] = self._loads.once(str(probe), write, None, expected)
        return self._outcomes[probe]


def _differs(outcome: Outcome) -> bool:
    return outcome.comparison.is_same is False


def _part_of(view: CaseWorkspace) -> str:
    stored = view.layout.format
    return "::".join(filter(None, (view.layout.name_of(stored.file.name), stored.key)))
