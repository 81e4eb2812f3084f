"""The types that the catalogue gives the engine."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pytest_ckptguard.checkpoints.faults.groups import GROUPS, Compared
from pytest_ckptguard.checkpoints.model.outputs import Inputs
from pytest_ckptguard.checkpoints.model.siblings import Sibling, Siblings
from pytest_ckptguard.checkpoints.parts.part import Kind, Part
from pytest_ckptguard.checkpoints.workspace import CaseWorkspace, Writer
from pytest_ckptguard.support.patterns import matches_any

# "metadata": a container's own keys differ. "tensors": some are added, left out or padded.
# "heads": there are other counts of attention heads. "convention": the names are a converter's, from which a loader
# may infer more, so that a difference proves nothing.
Restated = Literal["config", "metadata", "names", "dtypes", "tensors", "heads", "convention"]


class Restatement(NamedTuple):
    """What a form states differently. Its result is then compared by its numbers alone (see ``same_model``)."""

    of: Restated
    # The numbers and arrays that only one of the two checkpoints stores. A result may repeat them.
    unshared: Callable[[], Iterable[Any]] = tuple
    changes_precision: bool = False  # a loader may rightly compute this form in another dtype


@dataclass(frozen=True)
class MustRefuse:
    """The checkpoint is malformed, and the loader must raise an error that says how."""

    names: tuple[str, ...] = ()  # a refusal that has one of these names the target
    values: tuple[str, ...] = ()  # a refusal that has one of these shows the wrong value
    os_errors: tuple[type[OSError], ...] = ()  # these count as a refusal too
    needs_evidence: bool = False  # if it loads, it is a gap only where the result differs from the control's
    # The checkpoint without the damaged field. If the loader refuses that, it uses the field, which is evidence too.
    without_target: Writer | None = None
    may_be_used: bool = False  # it may load after all, if the result is not that of its control


class StandIn(NamedTuple):
    """A checkpoint that shows whether a loader has refused a snapshot only for what every snapshot lacks."""

    write: Writer
    why: str  # the case is skipped with this reason


@dataclass(frozen=True)
class MustLoad:
    """The checkpoint is a valid one of another model, so its result is not compared."""

    is_real_size: bool = False  # it may rightly need more time and memory than the limits give
    lacks: tuple[str, ...] = ()  # files that the real model has and this copy has not
    zeroed: StandIn | None = None  # the family's own checkpoint, less what this one lacks. It must load
    # This one with other names for the kinds of tensor that the family lacks, such as scales, so that their values
    # are not looked at. It must be refused in the same way.
    renamed: StandIn | None = None


@dataclass(frozen=True)
class MustMatch:
    """The checkpoint is valid, and must give the result of its control."""

    restatement: Restatement | None = None
    is_repeat: bool = False  # it is the valid checkpoint itself, and must give the result of the very first load
    replaces: float | None = None  # the config's number, in a form that has another: its result must not keep this one


@dataclass(frozen=True, eq=False)
class MustCompute:
    """The checkpoint is a valid one of another model, and must give the output that transformers gives."""

    sibling: Sibling
    siblings: Siblings  # all of the family's
    inputs: Inputs
    write: Callable[[Sibling, Path], Path]  # writes any sibling as the user's checkpoint is written


Expectation = MustRefuse | MustLoad | MustMatch | MustCompute


@dataclass(frozen=True)
class Case:
    """One checkpoint to load, described before it is written."""

    group: str
    fault: str
    target: str  # the tensor, field or file; may be empty
    description: str  # the fault in words, with the wrong and the right value
    write: Writer
    expected: Expectation
    role: str | None = None  # the tensor's role or the config field, in a tensor or config-field case
    tensor: str | None = None  # the one tensor that the case damages or removes
    # The valid checkpoint that this case was made from, where that is not the plan's control. It has other values,
    # such as a RoPE base that is nobody's default, so that a loader cannot pass by luck.
    control: Writer | None = None
    published_by: str = ""  # as in its Fault
    part: str = ""  # the part's name, where the id needs it
    other_ids: tuple[str, ...] = ()  # settings, flags and baselines may name it by these too
    damages: str = ""  # the file or state dict that a malformed case damages, as the report lists it
    view: CaseWorkspace | None = None  # the workspace as that part sees it, for the probes of ``tensor``

    @property
    def id(self) -> str:
        target = "::".join(filter(None, (self.part, "" if self.target == self.part else self.target)))
        return f"{self.group}/{self.fault}:{target}" if target else f"{self.group}/{self.fault}"

    def is_named_by(self, patterns: Collection[str]) -> bool:
        """Tell whether one of the patterns matches the id, in any of its spellings."""
        return any(matches_any(patterns, spelling) for spelling in (self.id, *self.other_ids))

    @property
    def refusal(self) -> MustRefuse | None:
        """What a refusal must be like, or None if the checkpoint is valid."""
        return self.expected if isinstance(self.expected, MustRefuse) else None

    def needing_evidence(self, without_target: Writer | None = None) -> "Case":
        """Return a malformed case that is a gap only if it changes the result. A valid one is returned as it is."""
        if self.refusal is None:
            return self
        without_target = without_target or self.refusal.without_target
        return replace(self, expected=replace(self.refusal, needs_evidence=True, without_target=without_target))

    def with_evidence(self) -> "Case":
        """Return the case as it stands once the loader is known to use what it damages."""
        return replace(self, expected=replace(self.refusal, needs_evidence=False)) if self.refusal else self


@dataclass(frozen=True)
class Plan:
    """The cases of one group for one checkpoint."""

    cases: Sequence[Case]
    control: Writer  # the valid checkpoint, written as the cases are
    why_empty: str = ""
    # Set when the control is in a form that a loader need not support, such as a resharded single file:
    # if it does not load, the group is skipped with this reason.
    why_optional: str = ""
    junk_index: Writer | None = None  # that control with an unreadable index, which shows whether it is read
    index_faults: Collection[str] = ()  # the ids of the cases that mean nothing to a loader which does not read it


class Fault(NamedTuple):
    """A kind of damage or a valid variant: a row of the catalogue. Its section decides what ``how`` holds."""

    name: str
    summary: str
    how: Any = None
    published_by: str = ""  # of a valid form: who writes or publishes checkpoints in it


class Change(NamedTuple):
    """One way to apply a fault to a checkpoint."""

    write: Writer
    target: str = ""
    detail: str = ""  # what the fault's summary leaves open, such as the wrong value
    expected: Expectation | None = None  # by default, the plainest that the group allows
    role: str | None = None
    control: Writer | None = None

    def as_case(self, group: str, fault: Fault) -> Case:
        description = ": ".join(filter(None, (fault.summary, self.detail)))
        expected = self.expected or usual_expectation(group)
        case = Case(group, fault.name, self.target, description, self.write, expected, self.role, control=self.control)
        return replace(case, published_by=fault.published_by)


class Section(NamedTuple):
    """Faults of one group that apply to each part of one kind, in any format."""

    group: str
    kind: Kind
    faults: Sequence[Fault]
    # Gets a part's workspace, and whether to be exhaustive. Without it, each fault's ``how`` gives its changes.
    cases: Callable[[CaseWorkspace, bool], Iterable[Case]] | None = None
    moves_files: bool = False


class Subject(NamedTuple):
    """The checkpoint whose cases are planned, and what is known of it."""

    workspace: CaseWorkspace
    parts: Sequence[Part]  # those that the loader uses
    references: Mapping[str, Path]
    has_token_ids: bool = False  # the test runs the model, and returns its output
    project: Path | None = None  # the folder in which a cache may be kept


class NoCases(Exception):
    """A section has no case for this checkpoint. The message says why."""


class WholeSection(NamedTuple):
    """Faults of one group that apply to the checkpoint as a whole."""

    group: str
    faults: Sequence[Fault]
    cases: Callable[[Subject], Iterable[Case]]


def usual_expectation(group: str) -> Expectation:
    """Return what is expected of a case of this group that says no more."""
    if not GROUPS[group].is_valid:
        return MustRefuse()
    return MustLoad() if GROUPS[group].compared is Compared.NOT_AT_ALL else MustMatch()
