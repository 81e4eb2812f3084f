"""Choose which of a group's cases run, and tell which other ids a setting or a baseline may rightly name."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from pytest_ckptguard.checkpoints.engine.runner import RESHARDED
from pytest_ckptguard.checkpoints.faults import catalogue
from pytest_ckptguard.checkpoints.faults.case import Case, Plan
from pytest_ckptguard.checkpoints.faults.groups import GROUPS, REFERENCES_GROUP
from pytest_ckptguard.checkpoints.faults.own import plan_own
from pytest_ckptguard.checkpoints.parts.discovery import Discovery
from pytest_ckptguard.checkpoints.parts.part import Part
from pytest_ckptguard.checkpoints.workspace import CaseWorkspace
from pytest_ckptguard.formats.checkpoint import Checkpoint
from pytest_ckptguard.settings.values import Settings
from pytest_ckptguard.support.patterns import matches, matches_any, may_match_in


@dataclass
class CaseSelection:
    """The cases of one group for one family, less those that `ignore` and the marker's `cases` leave out."""

    workspace: CaseWorkspace
    discovery: Discovery
    settings: Settings
    family: str
    group: str
    exhaustive: bool = False
    only: Sequence[str] = ()  # the marker's `cases`
    fixture_value: Path | Checkpoint | None = None  # where the group is one of the project's fault fixtures
    is_fixture: bool = False
    has_token_ids: bool = False
    project: Path | None = None  # the folder in which a cache may be kept

    @cached_property
    def plan(self) -> Plan:
        if self.is_fixture:
            return plan_own(self.workspace, self.group, self.fixture_value)  # type: ignore[arg-type]
        return self._plan(self.exhaustive, self.discovery.parts)

    def cases(self, patterns: Sequence[str] = ()) -> tuple[Sequence[Case], str]:
        """Return the cases to run, and the reason if there is none. ``patterns`` are those of --ckptguard-case."""
        cases = self.plan.cases
        if not cases:
            return (), self.plan.why_empty
        if self.only:
            # A pattern may name a tensor that only an exhaustive run would damage.
            named = {
                case.id: case for case in self._exhaustive if not set(self.only).isdisjoint((case.id, *case.other_ids))
            }
            cases = list(({case.id: case for case in cases if case.is_named_by(self.only)} | named).values())
            if not cases:
                return (), "no case matches the marker's `cases`"
        ignored = self.settings.ignore_for(self.family)
        cases = [case for case in cases if not case.is_named_by(ignored)]
        if not cases:
            return (), "`ignore` takes out every case"
        if patterns and not (self.plan.why_optional and matches_any(patterns, f"{self.group}/{RESHARDED}")):
            cases = [case for case in cases if case.is_named_by(patterns)]
        return cases, "" if cases else "no case matches --ckptguard-case"

    def current_ids(self, stored: Sequence[str]) -> dict[str, str]:
        """Give the present id of each stored one that names its case in another spelling."""
        unknown = {case for case in stored if case not in self._planned_ids and case not in self._exhaustive_ids}
        cases = self._exhaustive if unknown else ()
        return {other: case.id for case in cases for other in case.other_ids if other in unknown}

    def is_untested(self, case_id: str) -> bool:
        """Tell whether a stored id is not stale, though this run has no such case."""
        return case_id not in self._planned_ids and (self._varies or case_id in self._exhaustive_ids)

    def untried_tensors(self) -> int:
        """Count the tensors that only an exhaustive run damages."""
        views = {case.view for case in self.plan.cases if case.view and case.tensor and not self.exhaustive}
        return sum(len(view.structure.targets(True)) - len(view.structure.targets(False)) for view in views)

    def has_match(self, pattern: str) -> bool:
        """Tell whether a pattern of `ignore` names a case of this group, tested or not."""
        if not may_match_in(pattern, self.group):
            return False
        if self.plan.why_optional and matches(pattern, f"{self.group}/{RESHARDED}"):
            return True
        if self._varies and pattern.startswith(f"{self.group}/"):
            return True
        return any(case.is_named_by([pattern]) for case in self.plan.cases) or any(
            case.is_named_by([pattern]) for case in self._exhaustive
        )

    @property
    def _varies(self) -> bool:
        return not self.is_fixture and GROUPS[self.group].varies

    @cached_property
    def _planned_ids(self) -> set[str]:
        return {case.id for case in self.plan.cases}

    @cached_property
    def _exhaustive_ids(self) -> set[str]:
        return {case.id for case in self._exhaustive}

    @cached_property
    def _exhaustive(self) -> Sequence[Case]:
        if self.exhaustive or self.is_fixture or not self.group.startswith(("tensor-", "file")):
            return self.plan.cases
        return self._plan(True, self.discovery.parts).cases

    def _plan(self, exhaustive: bool, parts: Sequence[Part]) -> Plan:
        if self.group == REFERENCES_GROUP:
            references = self.settings.references_for(self.family)
            return catalogue.plan(self.workspace, self.group, exhaustive, references, parts)
        if not parts and not GROUPS[self.group].is_valid:
            why = "; ".join(f"{name}: {reason}" for name, reason in self.discovery.reasons.items())
            return Plan((), self.workspace.write, why_empty=f"no part of the checkpoint is left to damage ({why})")
        return catalogue.plan(self.workspace, self.group, exhaustive, None, parts, self.has_token_ids, self.project)
