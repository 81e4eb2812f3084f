"""The types that the catalogue gives the engine."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from pytest_ckptguard.workspace import Writer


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

    @property
    def id(self) -> str:
        return f"{self.group}/{self.fault}:{self.target}" if self.target else f"{self.group}/{self.fault}"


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
