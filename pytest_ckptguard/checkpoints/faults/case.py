"""The types that the catalogue gives the engine."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from pytest_ckptguard.checkpoints.workspace import CaseWorkspace, Writer

# "metadata": a container's own keys differ. "tensors": some are added, left out or padded.
# "heads": there are other counts of attention heads.
Restated = Literal["config", "metadata", "names", "dtypes", "tensors", "heads"]


class Restatement(NamedTuple):
    """What a form states differently. Its result is then compared by its numbers alone (see ``same_model``)."""

    of: Restated
    # The numbers and arrays that only one of the two checkpoints stores. A result may repeat them.
    unshared: Callable[[], Iterable[Any]] = tuple


@dataclass(frozen=True)
class Case:
    """One checkpoint to load, described before it is written."""

    group: str
    fault: str
    target: str  # the tensor, field or file; may be empty
    description: str  # the fault in words, with the wrong and the right value
    write: Writer
    names: tuple[str, ...] = ()  # a refusal that has one of these names the target
    values: tuple[str, ...] = ()  # a refusal that has one of these shows the wrong value
    tensor: str | None = None  # the one tensor that the case damages or removes
    role: str | None = None  # the tensor's role or the config field, in a tensor or config-field case
    os_errors: tuple[type[OSError], ...] = ()  # these count as a refusal too
    part: str = ""  # the part's name, where the id needs it
    damages: str = ""  # the file or state dict that a malformed case damages, as the report lists it
    needs_evidence: bool = False  # if it loads, it is a gap only where the result differs from the control's
    # The checkpoint without the damaged field. If the loader refuses that, it uses the field, which is evidence too.
    without_target: Writer | None = None
    view: CaseWorkspace | None = None  # the workspace as that part sees it, for the probes of ``tensor``
    # The valid checkpoint that this case was made from, where that is not the plan's control. It has other values,
    # such as a RoPE base that is nobody's default, so that a loader cannot pass by luck.
    control: Writer | None = None
    restatement: Restatement | None = None
    may_be_used: bool = False  # a malformed case that may load, if the result is not that of its control
    replaces: float | None = None  # the config's number, in a form that has another: its result must not keep this one

    @property
    def id(self) -> str:
        target = "::".join(filter(None, (self.part, "" if self.target == self.part else self.target)))
        return f"{self.group}/{self.fault}:{target}" if target else f"{self.group}/{self.fault}"


@dataclass(frozen=True)
class Plan:
    """The cases of one group for one checkpoint."""

    cases: Sequence[Case]
    control: Writer  # the valid checkpoint, written as the cases are
    why_empty: str = ""
    # Set when the control is in a form that a loader need not support, such as a resharded single file:
    # if it does not load, the group is skipped with this reason.
    why_optional: str = ""


class Fault(NamedTuple):
    """A kind of damage or a valid variant: a row of the catalogue. Its group decides what ``how`` holds."""

    name: str
    summary: str
    how: Any = None


class Change(NamedTuple):
    """One way to apply a fault to a checkpoint. The fields are those of the case that it becomes."""

    write: Writer
    target: str = ""
    detail: str = ""  # what the fault's summary leaves open, such as the wrong value
    names: tuple[str, ...] = ()
    values: tuple[str, ...] = ()
    role: str | None = None
    control: Writer | None = None
    restatement: Restatement | None = None
    may_be_used: bool = False
    needs_evidence: bool = False
    replaces: float | None = None

    def as_case(self, group: str, fault: Fault) -> Case:
        fields = self._asdict()
        description = ": ".join(filter(None, (fault.summary, fields.pop("detail"))))
        return Case(group, fault.name, description=description, **fields)
